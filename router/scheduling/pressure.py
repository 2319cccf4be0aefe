"""How hard each model's traffic presses on its workers, for people and for autoscalers."""

from typing import NamedTuple

from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.scheduling.gate import IN_FLIGHT_SHARE, cache_tokens, has_evicted, session_tokens
from router.scheduling.scheduler import Scheduler

_FULL_LATELY_SECONDS = 10.0
_LOST_LATELY_SECONDS = 60.0
_COLLAPSED_SHARE = 0.5  # Some sessions are always lost, such as those that return after an hour.
_TIER_HEADROOM = 1.25  # Sessions grow, and are never spread evenly.
_SATURATED_PREFILL_SECONDS = 10.0  # A worker with this much prefill ahead of it counts as full.
_UNSERVED_SATURATION = 2.0  # Demand over no supply is infinite, which an autoscaler cannot use.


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
    return [_pressure_on(model, scheduler, now) for model in fleet.base_models()]


def _pressure_on(model: Model, scheduler: Scheduler, now: float) -> Pressure:
    traffic = model.traffic
    is_on = traffic.is_admission_on(now)
    cold = list(scheduler.queue.by_model.get(model.base, ())) if is_on else []
    unsized = {t.worker for t in [*model.servers, *model.prefillers] if not cache_tokens(t)}
    if _may_admit(scheduler):
        is_oversubscribed = is_on and now - traffic.cache_full_at < _FULL_LATELY_SECONDS
    else:
        is_oversubscribed = _loses_most_sessions(model, now)
    return Pressure(
        model.name,
        is_on,
        traffic.returns.share,
        len(cold),
        now - min((held.first_held_at for held in cold), default=now),
        is_oversubscribed,
        _saturation(model, scheduler, now),
        len(unsized),
    )


def tier_tokens_needed(model: Model, now: float) -> int:
    """The CPU tier that each rank would need, to hold its share of the recent sessions."""
    tokens = sum(tokens for _, tokens, _ in model.traffic.returns.sessions.recent(now))
    return int(_TIER_HEADROOM * tokens / max(1, len(model.prefillers or model.servers)))


def _may_admit(scheduler: Scheduler) -> bool:
    return scheduler.options.hold and scheduler.options.admission


def _loses_most_sessions(model: Model, now: float) -> bool:
    """Without the admission rule nobody waits for room, so sessions evict each other."""
    returns = model.traffic.returns
    return (
        returns.are_common
        and returns.lost_share >= _COLLAPSED_SHARE
        and now - model.traffic.session_lost_at < _LOST_LATELY_SECONDS
        and any(has_evicted(target) for target in model.targets)
    )


def _saturation(model: Model, scheduler: Scheduler, now: float) -> float:
    """What requests ask of cache memory or of prefill time, whichever is more, over the supply."""
    waiting = list(scheduler.queue.by_model.get(model.base, ()))
    if waiting and not any(target.worker.state == "ready" for target in model.servers):
        return _UNSERVED_SATURATION
    # A replica sees all the load in flight, but only its own share of the held requests.
    replicas = scheduler.replicas
    computing = model.prefillers or model.servers
    seconds = sum(target.load.backlog.seconds(now) for target in computing)
    seconds += replicas * sum(held.seconds for held in waiting)
    of_prefill = seconds / (_SATURATED_PREFILL_SECONDS * max(1, len(computing)))

    sizes = [size for target in model.servers if (size := cache_tokens(target))]
    if not sizes:
        return of_prefill
    room: float = sum(sizes)
    if model.traffic.returns.are_common and _may_admit(scheduler):
        room = min(room, IN_FLIGHT_SHARE * sum(session_tokens(t) or 0 for t in model.servers))
    room *= len(model.servers) / len(sizes)
    tokens = sum(target.load.distinct_tokens for target in model.servers)
    tokens += replicas * sum(held.uncached_tokens for held in waiting)
    return max(of_prefill, tokens / room)
