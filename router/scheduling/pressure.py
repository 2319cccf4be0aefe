"""How hard each model's traffic presses on its workers, for people and for autoscalers."""

from typing import NamedTuple

from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.scheduling.admission import IN_FLIGHT_SHARE, cache_tokens
from router.scheduling.scheduler import Scheduler

_FULL_LATELY_SECONDS = 10.0
_SATURATED_PREFILL_SECONDS = 10.0  # A worker with this much prefill ahead of it counts as full.


class Pressure(NamedTuple):
    """One base model's state under the admission rule."""

    model: str
    is_admission_on: bool
    returning_share: float
    cold_requests: int
    longest_wait_seconds: float
    """Of the cold requests that wait now, counted from their first try."""
    is_oversubscribed: bool
    saturation: float
    unsized_workers: int
    """The size of their caches is unknown, so the rule sets them no limit."""


def pressures(fleet: Fleet, scheduler: Scheduler, now: float) -> list[Pressure]:
    names = dict.fromkeys(worker.model for worker in fleet.workers.values() if worker.model)
    return [_pressure_on(fleet.model(name), scheduler, now) for name in names]


def _pressure_on(model: Model, scheduler: Scheduler, now: float) -> Pressure:
    traffic = model.traffic
    is_on = scheduler.is_ruled(traffic, now)
    cold = list(scheduler.queue.by_model.get(model.base, ())) if is_on else []
    unsized = {t.worker for t in [*model.servers, *model.prefillers] if not cache_tokens(t)}
    return Pressure(
        model.name,
        is_on,
        traffic.returns.share,
        len(cold),
        now - min((held.first_held_at for held in cold), default=now),
        is_on and now - traffic.cache_full_at < _FULL_LATELY_SECONDS,
        _saturation(model, scheduler, now),
        len(unsized),
    )


def _saturation(model: Model, scheduler: Scheduler, now: float) -> float:
    """What requests ask of cache memory or of prefill time, whichever is more, over the supply."""
    waiting = list(scheduler.queue.by_model.get(model.base, ()))
    # A replica sees all the load in flight, but only its own share of the held requests.
    replicas = scheduler.replicas
    computing = model.prefillers or model.servers
    seconds = sum(target.load.backlog(now) for target in computing)
    seconds += replicas * sum(held.seconds for held in waiting)
    of_prefill = seconds / (_SATURATED_PREFILL_SECONDS * max(1, len(computing)))

    sizes = [size for target in model.servers if (size := cache_tokens(target))]
    if not sizes:
        return of_prefill
    room = sum(sizes) * len(model.servers) / len(sizes)
    if model.traffic.returns.are_common:
        room *= IN_FLIGHT_SHARE
    tokens = sum(target.load.distinct_tokens for target in model.servers)
    tokens += replicas * sum(held.uncached_tokens for held in waiting)
    return max(of_prefill, tokens / room)
