"""A request in flight, and what its timings teach about its worker."""

from dataclasses import dataclass
from typing import NamedTuple

from router.fleet.worker import Target
from router.load.speed import STEP_SECONDS
from router.policy.decision import Decision

_DEFAULT_AFFINITY_TOKENS = 2_000_000
_MOSTLY_DECODE_TOKENS = 16


class Prediction(NamedTuple):
    keys: bytes
    seconds: float
    lasting: bool

    def enter(self, target: Target, now: float) -> None:
        tokens = target.worker.capacity_tokens if self.lasting else None
        most_blocks = (tokens or _DEFAULT_AFFINITY_TOKENS) // target.index.shape.block_size
        target.index.predictions.add(
            self.keys, now + self.seconds, lasting=self.lasting, most_blocks=most_blocks
        )


@dataclass(slots=True, eq=False)
class Reservation:
    id: str
    target: Target
    tokens: int
    seconds: float
    watched: bool
    """Whether its first token will be reported."""
    opened_at: float
    decision: Decision | None = None
    """None for one that another replica made."""
    prediction: Prediction | None = None
    lease: "Reservation | None" = None
    """The prefill worker's share, held until the decode side has pulled its blocks."""
    due_at: float = 0.0
    first_token_at: float | None = None
    prefilled_mark: float = 0.0
    kv_tokens_mark: int = 0


def learn_from_first_token(reservation: Reservation, decision: Decision, now: float) -> None:
    target, opened_at = reservation.target, reservation.opened_at
    load = target.load
    if not decision.work or (reservation.watched and load.unwatched_until > opened_at):
        return  # the time would include prefills that nobody reports
    was_alone = (
        load.awaiting == 1
        if reservation.watched
        else load.unwatched_until <= max(now, reservation.due_at)
    )
    target.speed.note_prefill(
        decision.context.traffic.pace,
        now - max(opened_at, load.prefill_since),
        decision.work,
        was_idle=load.prefill_since <= opened_at,
        was_alone=was_alone,
    )


def learn_from_reply(reservation: Reservation, decision: Decision, tokens: int, now: float) -> None:
    target, traffic = reservation.target, decision.context.traffic
    load, pace = target.load, traffic.pace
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
            return  # the time is two workers', in unknown shares
        seconds = now - reservation.lease.first_token_at
    decoding = (tokens - 1) * STEP_SECONDS * pace.decode * target.speed.decode
    if tokens < _MOSTLY_DECODE_TOKENS or decoding < reservation.seconds:
        if decision.work:
            own = min(seconds, now - load.prefill_since) - min(decoding, 0.5 * seconds)
            was_idle = load.prefill_since <= reservation.opened_at
            target.speed.note_prefill(
                pace,
                own,
                decision.work,
                was_idle=was_idle,
                was_alone=was_idle and load.requests == 1,
            )
            if not load.awaiting:
                load.prefill_since = now
    else:
        rest = seconds - stalled - max(0.0, reservation.due_at - reservation.opened_at)
        target.speed.note_decode(pace, max(rest, 0.3 * seconds), tokens - 1, load.tokens)
