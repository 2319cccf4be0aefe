"""Follows each pull to its end: learns its price, and avoids a pair of workers that failed.

An engine whose pull fails computes the prompt itself, so no request depends on any of this.
"""

from collections import Counter

from indexer import Prompt
from indexer.kernel import HASH_BYTES
from router.fleet.load.speed import Pace, prefill_work
from router.fleet.peering import Avoidance, Pull
from router.fleet.worker import Target, Worker

_FIRST_AVOID_SECONDS, _LONGEST_AVOID_SECONDS = 30.0, 600.0
# A pull is slow if it is stuck for this long, and twice the time to compute its tokens besides.
_SLOW_SECONDS = 5.0
_UNSENT_SECONDS = 60.0  # By then a plain question's caller is taken not to have sent its request.


def begin_pull(pull: Pull, prompt: Prompt, now: float) -> None:
    puller, shape = pull.puller, pull.puller.index.shape
    end = pull.end // shape.block_size * HASH_BYTES
    pull.last_key = prompt.keys(shape)[end - HASH_BYTES : end]
    pull.sent_at = now
    pull.prefilled_mark = puller.load.backlog.prefilled_seconds
    serving = pull.source.worker.peering.serving
    earlier = serving.get((puller, pull.last_key))
    # Requests that need the same blocks on the same rank share one transfer.
    if earlier is None or earlier.work is None:
        serving[puller, pull.last_key] = pull
    puller.worker.peering.pulls += 1
    puller.worker.peering.pulled_tokens += pull.tokens


def end_pull(pull: Pull, pace: Pace, now: float, *, was_seen: bool) -> None:
    """Call before the backlog is told. If `was_seen`, its request's prefill has just ended."""
    serving = pull.source.worker.peering.serving
    if serving.get((pull.puller, pull.last_key)) is pull:
        del serving[pull.puller, pull.last_key]
    if was_seen and pull.work and not pull.was_queued:
        pace.note_pull(_network_seconds(pull, pace, now), pull.tokens)


def check_pull(pull: Pull, cached_tokens: int, now: float) -> None:
    """Compare a pull with the cached tokens that its reply reported."""
    if cached_tokens < pull.start + pull.tokens / 2:
        _note_failure(pull, "missed", now)
    elif not pull.has_failed:
        pull.puller.worker.peering.avoided.pop(pull.source.worker.id, None)


def review_pulls(worker: Worker, pace: Pace, now: float, elapsed: float) -> None:
    """Look at the pulls from a worker, so that a stuck one is noticed before more join it."""
    peering = worker.peering
    peering.sessions.forget_ended(now)
    for id in [id for id, x in peering.avoided.items() if now > x.until + _LONGEST_AVOID_SECONDS]:
        del peering.avoided[id]
    pulling = Counter(pull.puller for pull in peering.serving.values())
    for pull in list(peering.serving.values()):
        if pull.work is None and (_has_arrived(pull) or now - pull.sent_at > _UNSENT_SECONDS):
            end_pull(pull, pace, now, was_seen=False)
        elif _has_other_queue(pull.puller, pulling[pull.puller]):
            pull.was_queued = True
        elif _waits_for_source(pull, pulling[pull.puller]):
            pull.stuck_seconds += min(elapsed, now - pull.sent_at)
            if _is_slow(pull, pace):
                _note_failure(pull, "slow", now)


def _has_arrived(pull: Pull) -> bool:
    puller = pull.puller
    return not puller.worker.removed and any(
        tier.leading(pull.last_key) for tier in puller.index.main_group.tiers.values()
    )


def _has_other_queue(puller: Target, pulls: int) -> bool:
    """An engine counts a request that is pulling as waiting, so only more than those is a queue."""
    load = puller.load
    return (load.waiting or 0) > pulls or load.distinct_tokens > load.capacity_tokens


def _waits_for_source(pull: Pull, pulls: int) -> bool:
    """Whether its request is seen not to have begun, on an engine that has no prefill to do."""
    load = pull.puller.load
    if len(load.backlog.watched) > pulls or _has_arrived(pull):
        return False
    return bool(pull.work and pull.work.is_streamed if load.waiting is None else load.waiting)


def _network_seconds(pull: Pull, pace: Pace, now: float) -> float:
    """Its request's time so far, less every prefill that the puller has had meanwhile."""
    backlog = pull.puller.load.backlog
    prefills = backlog.prefilled_seconds - pull.prefilled_mark + backlog.watched_seconds
    return now - pull.sent_at - prefills - pace.overhead_seconds


def _is_slow(pull: Pull, pace: Pace) -> bool:
    computing = prefill_work(pull.start, pull.end) * pace.prefill * pull.puller.speed.prefill
    return pull.stuck_seconds > _SLOW_SECONDS + 2 * computing


def _note_failure(pull: Pull, cause: str, now: float) -> None:
    """A pair is avoided for twice as long each time, until one of its pulls succeeds."""
    if pull.has_failed:
        return
    pull.has_failed = True
    peering, source_id = pull.puller.worker.peering, pull.source.worker.id
    peering.failures[cause] += 1
    last = peering.avoided.get(source_id)
    if last and pull.sent_at < last.until:  # It was under way when the last one failed.
        return
    seconds = min(2 * last.seconds, _LONGEST_AVOID_SECONDS) if last else _FIRST_AVOID_SECONDS
    peering.avoided[source_id] = Avoidance(now + seconds, seconds, cause)
