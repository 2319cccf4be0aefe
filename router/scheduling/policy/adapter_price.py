"""The price of a request's adapter on each target."""

from collections import Counter
from collections.abc import Sequence

from router.fleet.load.adapter_slots import BASE_MODEL, AdapterSlots
from router.fleet.load.speed import STEP_SECONDS, prefill_work
from router.fleet.worker import Target
from router.scheduling.policy.context import RoutingContext
from router.scheduling.policy.simple import busyness

_LOAD_SECONDS = 0.05
_HOT_REQUESTS = 2  # An adapter with this many open requests is worth loading on another worker.
_LEAST_LEFT = 0.25  # A request that has outlasted a typical one still has this share to go.
# An idle adapter is expected back for this many typical requests' time, and for at least so long.
_RETURN_REQUESTS, _RETURN_SECONDS = 2.0, 2.0
_CROWDED_REQUESTS = 8  # A hot adapter with this many at each home takes any idle adapter's slot.


def adapter_prices(context: RoutingContext, targets: Sequence[Target]) -> list[float]:
    """For each target, the seconds that this request and others would lose to its adapter."""
    if context.adapter is None:
        return [0.0] * len(targets)
    return list(map(_AdapterPricer(context, context.adapter, targets).price, targets))


class _AdapterPricer:
    """What is the same for every target. A *home* is a target where an adapter is resident."""

    def __init__(self, context: RoutingContext, adapter: str, targets: Sequence[Target]) -> None:
        traffic = context.traffic
        self._adapter, self._now = adapter, context.now
        self._request_seconds = (
            prefill_work(0, traffic.uncached_tokens) * traffic.pace.prefill
            + traffic.output_tokens * STEP_SECONDS * traffic.pace.decode
        )
        self._homes: Counter[str] = Counter()
        demand, crowds = 0.0, []
        for target in targets:
            load = target.load
            self._homes.update(residents := load.adapters.residents())
            if adapter in residents:
                crowds.append(busyness(target, self._now)[0])
            if use := load.adapters.active.get(adapter):
                demand += use.requests + use.has_outside_requests * load.outside_running
        self._crowd = min(crowds, default=0.0) if demand >= _HOT_REQUESTS else 0.0
        """If the adapter is hot, the requests in flight at the least busy of its homes."""

    def price(self, target: Target) -> float:
        slots, adapter = target.load.adapters, self._adapter
        if not slots.needs_slot(adapter) or adapter in slots.idle:
            return 0.0
        if adapter in slots.active:
            return self._wait(slots) if slots.must_wait(adapter) else self._delay_to_others(slots)
        is_spreading = busyness(target, self._now)[0] < self._crowd
        loading = 0.0 if is_spreading or adapter == BASE_MODEL else _LOAD_SECONDS
        if slots.must_wait(adapter):
            takes_last_home = all(self._homes[other] == 1 for other in slots.residents())
            return loading + self._wait(slots) + takes_last_home * self._request_seconds
        return loading + self._unloading(slots)

    def _wait(self, slots: AdapterSlots) -> float:
        """Until a slot is free, after the adapters that came earlier have had theirs."""
        names, seconds = list(slots.active), self._request_seconds
        place = names.index(self._adapter) if self._adapter in slots.active else len(names)
        rounds, nth = divmod(place - slots.count, slots.count)
        starts = sorted(slots.active[name].latest_start for name in names[: slots.count])
        return rounds * seconds + max(starts[nth] + seconds - self._now, _LEAST_LEFT * seconds)

    def _delay_to_others(self, slots: AdapterSlots) -> float:
        """Engines let a running adapter's requests pass those that wait, which could starve."""
        waiting = list(slots.active.values())[slots.count :]
        delays = (
            max(1, use.requests) * self._request_seconds + self._now - use.since for use in waiting
        )
        return sum(delays) / slots.count

    def _unloading(self, slots: AdapterSlots) -> float:
        """An idle adapter that loses its last home will have to wait, if it comes back soon."""
        if len(slots.idle) + len(slots.active) < slots.count:
            return 0.0
        other, used_at = next(iter(slots.idle.items()))
        if self._homes[other] > 1:
            return 0.0
        seconds = self._request_seconds
        chance = 1 - (self._now - used_at) / max(_RETURN_SECONDS, _RETURN_REQUESTS * seconds)
        return max(0.0, chance - self._crowd / _CROWDED_REQUESTS) * seconds
