"""Learns a worker's speed from the timings of the requests that it serves."""

from router.load.speed import STEP_SECONDS
from router.scheduling.reservation import Reservation

_MOSTLY_DECODE_TOKENS = 16


def learn_from_first_token(reservation: Reservation, now: float) -> None:
    target = reservation.target
    load = target.load
    traffic = reservation.traffic
    opened_at = reservation.opened_at
    if traffic is None or not reservation.work:
        return
    if reservation.watched and load.unwatched_until > opened_at:
        return  # The time would include prefills that nobody reports.
    was_alone = (
        load.awaiting == 1
        if reservation.watched
        else load.unwatched_until <= max(now, reservation.due_at)
    )
    target.speed.note_prefill(
        traffic.pace,
        now - max(opened_at, load.prefill_since),
        reservation.work,
        was_idle=load.prefill_since <= opened_at,
        was_alone=was_alone,
    )


def learn_from_reply(reservation: Reservation, tokens: int, now: float) -> None:
    traffic = reservation.traffic
    if traffic is None:
        return
    target = reservation.target
    load = target.load
    pace = traffic.pace
    traffic.note_output(tokens)
    # Other requests' prefills stall decoding, and are not the worker's slowness.
    stalled = load.prefilled_seconds - reservation.prefilled_mark
    if reservation.first_token_at is not None:
        if tokens > 1:
            kv_tokens = (reservation.kv_tokens_mark + load.tokens) / 2
            seconds = now - reservation.first_token_at
            target.speed.note_decode(
                pace, max(seconds - stalled, 0.3 * seconds), tokens - 1, kv_tokens
            )
        return
    # Without a stream there is only the total. It teaches whichever phase took most of it.
    seconds = now - reservation.opened_at
    if reservation.lease:
        if reservation.lease.first_token_at is None:
            return  # Two workers took this time, in unknown shares.
        seconds = now - reservation.lease.first_token_at
    decoding = (tokens - 1) * STEP_SECONDS * pace.decode * target.speed.decode
    if tokens < _MOSTLY_DECODE_TOKENS or decoding < reservation.seconds:
        if reservation.work:
            own = min(seconds, now - load.prefill_since) - min(decoding, 0.5 * seconds)
            was_idle = load.prefill_since <= reservation.opened_at
            target.speed.note_prefill(
                pace,
                own,
                reservation.work,
                was_idle=was_idle,
                was_alone=was_idle and load.requests == 1,
            )
            if not load.awaiting:
                load.prefill_since = now
    else:
        rest = seconds - stalled - max(0.0, reservation.due_at - reservation.opened_at)
        target.speed.note_decode(pace, max(rest, 0.3 * seconds), tokens - 1, load.tokens)
