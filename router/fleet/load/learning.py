"""Learns a worker's speed from timings that were seen. A reply's total time is never split."""

from router.engines.gauges import EngineTimings
from router.fleet.load.backlog import Backlog, Work
from router.fleet.load.speed import Pace, Speed, decode_work, prefill_work

_OWN_TIMINGS_SECONDS = 10.0


def learn_from_prefill(
    speed: Speed, pace: Pace, backlog: Backlog, work: Work, guessed_seconds: float, now: float
) -> None:
    """Call as a prefill is seen to end, before the backlog is told."""
    if backlog.unwatched_until > max(work.sent_at, 0.0 if work.is_watched else work.due_at):
        return  # The time would include prefills that nobody reports.
    speed.prefill_timed_at = now
    speed.note_prefill(
        pace,
        now - max(work.sent_at, backlog.ended_at),
        guessed_seconds,
        was_idle=backlog.ended_at <= work.sent_at,
        was_alone=len(backlog.watched) <= (work in backlog.watched),
    )


def learn_from_engine(
    speed: Speed, pace: Pace, since: EngineTimings, elapsed: float, kv_tokens: float, now: float
) -> None:
    """`since` is the totals' growth in the `elapsed` seconds of all the worker's ranks together.

    They teach only the model's pace: they rise with load, so a busy worker would pass for slow.
    """
    count = since.requests
    # Requests end in clumps, so the time between their ends is kept for the next reading.
    speed.unspent_seconds = min(speed.unspent_seconds, _OWN_TIMINGS_SECONDS) + elapsed
    if count < 1 or min(since) < 0:
        return
    if since.prefill_tokens and now - speed.prefill_timed_at > _OWN_TIMINGS_SECONDS:
        # Prompts that share a step each report all of it, but the engine had only so much time.
        available = max(speed.unspent_seconds, since.prefill_seconds / count)
        seconds = min(since.prefill_seconds, available)
        speed.unspent_seconds = max(0.0, speed.unspent_seconds - seconds)
        seconds -= min(count * pace.overhead_seconds / 2, 0.9 * seconds)
        work = count * prefill_work(0, since.prefill_tokens / count)
        pace.note_prefill(seconds, work)
    steps = int(since.output_tokens - count)
    if steps > 0 and since.decode_seconds and now - speed.decode_timed_at > _OWN_TIMINGS_SECONDS:
        pace.note_decode(since.decode_seconds, decode_work(steps, kv_tokens))
