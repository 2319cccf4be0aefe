"""Which adapters one rank runs, which wait for a slot, and which it still has loaded."""

from collections.abc import Collection
from dataclasses import dataclass

BASE_MODEL = ""
"""Stands for the base model, on an engine where that needs a slot too."""


@dataclass(slots=True)
class AdapterUse:
    """An adapter's open requests on one rank."""

    since: float
    """When the first of them was sent."""
    latest_start: float
    requests: int = 0
    has_outside_requests: bool = False


class AdapterSlots:
    """Owns the record of one rank's adapters. An engine gives out its slots in order of arrival."""

    __slots__ = ("_read_at", "active", "count", "idle", "includes_base")

    def __init__(self) -> None:
        self.count = 0
        """How many adapters it runs at once, or 0 if that is not known."""
        self.includes_base = False
        self.active: dict[str, AdapterUse] = {}
        """The first `count` of them run, and the others wait."""
        self.idle: dict[str, float] = {}
        """Those that are still loaded, with the time of their last use. The first goes next."""
        self._read_at = 0.0

    def needs_slot(self, adapter: str) -> bool:
        return self.count > 0 and (adapter != BASE_MODEL or self.includes_base)

    def must_wait(self, adapter: str) -> bool:
        if not self.needs_slot(adapter) or len(self.active) < self.count:
            return False
        return adapter not in list(self.active)[: self.count]

    def residents(self) -> list[str]:
        """The adapters that will be loaded once those that wait have had their turn."""
        return [*self.idle, *self.active][-self.count :] if self.count else []

    def add(self, adapter: str, now: float) -> None:
        if self.needs_slot(adapter):
            self._use(adapter, now).requests += 1

    def remove(self, adapter: str, now: float) -> None:
        if (use := self.active.get(adapter)) and use.requests:
            use.requests -= 1
            self._retire_if_unused(adapter, now)

    def note_outside(self, adapter: str, now: float) -> None:
        """A request whose end the router will not see. It counts until the next reading."""
        if self.needs_slot(adapter):
            self._use(adapter, now).has_outside_requests = True

    def note_reading(self, listed: Collection[str], now: float) -> None:
        """`listed` are the adapters that the engine names while it has others' requests."""
        for adapter, use in list(self.active.items()):
            use.has_outside_requests = not use.requests and adapter in listed
            self._retire_if_unused(adapter, now)
        for adapter in listed:
            # The page may have been written before one of the router's own requests ended.
            if adapter not in self.active and self.idle.get(adapter, 0.0) <= self._read_at:
                self.note_outside(adapter, now)
        self._read_at = now

    def _use(self, adapter: str, now: float) -> AdapterUse:
        use = self.active.setdefault(adapter, AdapterUse(now, now))
        use.latest_start = now
        self.idle.pop(adapter, None)
        self._unload()
        return use

    def _retire_if_unused(self, adapter: str, now: float) -> None:
        if self.active[adapter].requests or self.active[adapter].has_outside_requests:
            return
        if len(self.active) > self.count and not self.must_wait(adapter):
            list(self.active.values())[self.count].latest_start = now
        del self.active[adapter]
        self.idle[adapter] = now
        self._unload()

    def _unload(self) -> None:
        while self.idle and len(self.idle) + len(self.active) > self.count:
            del self.idle[next(iter(self.idle))]
