"""Takes traffic from a worker, but never from so many that the rest must fall over."""

from collections.abc import Sequence

from router.fleet.fleet import Fleet
from router.fleet.worker import Target, Worker

_AVOID_SECONDS = 1.0


def peers_of(fleet: Fleet, worker: Worker) -> list[Worker]:
    """The other workers that are meant to do the same job, whether or not they are up."""
    if worker.removed or not worker.model:
        return []
    prefills = worker.role == "prefill"
    return [
        other
        for other in fleet.model(worker.model).workers
        if other is not worker
        and (other.role == "prefill") == prefills
        and other.state not in ("draining", "sleeping", "paused")
    ]


def ready_peers_of(fleet: Fleet, worker: Worker) -> list[Worker]:
    return [other for other in peers_of(fleet, worker) if other.state == "ready"]


def avoid(fleet: Fleet, worker: Worker, now: float) -> None:
    worker.health.avoided_until = fleet.avoids_until = now + _AVOID_SECONDS


def strike(fleet: Fleet, worker: Worker, why: str, now: float) -> None:
    """Count a failure that was the worker's own. At least half of a model's workers stay."""
    may_eject = 2 * len(ready_peers_of(fleet, worker)) > len(peers_of(fleet, worker))
    worker.health.strike(why, now, may_eject=may_eject)
    if worker.health.up and worker.health.is_broken:
        avoid(fleet, worker, now)


def most_promising(targets: Sequence[Target], now: float, is_retry: bool) -> Sequence[Target]:
    """Leave out avoided workers, and for a retry those that failed last, while any remains."""
    kept = [target for target in targets if target.worker.health.avoided_until <= now] or targets
    if is_retry:
        kept = [target for target in kept if not target.worker.health.failures_in_row] or kept
    return targets if len(kept) == len(targets) else kept
