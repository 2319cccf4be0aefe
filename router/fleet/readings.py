"""Applies one reading of an engine's gauges to its ranks' load and to its speed."""

from router.engines.gauges import EngineTimings, Gauges
from router.fleet.fleet import Fleet
from router.fleet.load.learning import learn_from_engine
from router.fleet.worker import Worker


def note_reading(fleet: Fleet, worker: Worker, before: Gauges, now: float) -> None:
    """`worker.gauges` is the new reading, and `before` the last one."""
    gauges, targets = worker.gauges, worker.targets
    elapsed = now - targets[0].load.gauges_at
    for target in targets:
        # A lone rank is the whole server, whatever number its gauges give it.
        ranks = {*gauges.running, *gauges.waiting} if len(targets) == 1 else {target.rank}
        queues = [gauges.waiting[rank] for rank in ranks if rank in gauges.waiting]
        running = sum(gauges.running.get(rank, 0) for rank in ranks)
        target.load.note_gauges(running, sum(queues) if queues else None, now)
        # vLLM lists adapters without their rank.
        has_others = len(targets) == 1 and target.load.outside_running + target.load.outside_waiting
        target.load.adapters.note_reading(gauges.adapters if has_others else (), now)
    if gauges.timings and before.timings and worker.model and not worker.removed:
        since = EngineTimings(
            **{name: total - before.timings.get(name, 0) for name, total in gauges.timings.items()}
        )
        pace = fleet.model(worker.model).traffic.pace
        kv_tokens = sum(target.load.tokens for target in targets) / len(targets)
        learn_from_engine(worker.speed, pace, since, elapsed * len(targets), kv_tokens, now)
