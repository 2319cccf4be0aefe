"""The order in which one tenant's held requests are offered workers."""

import bisect
from collections.abc import Iterator

from router.scheduling.held import HeldRequest

# A request lets later ones pass for this many times its own prefill.
_PATIENCE = 3.0
_COLD_PATIENCE = 10.0


def patience(prefill_seconds: float, max_wait_seconds: float, *, is_cold: bool) -> float:
    """How long a request gives way to shorter ones that arrive after it."""
    if is_cold:
        return min(_COLD_PATIENCE * prefill_seconds, max_wait_seconds)
    return min(_PATIENCE * prefill_seconds, max_wait_seconds / 3)


class ServiceOrder:
    """Owns one tenant's held requests for a model, by urgency and then arrival plus patience."""

    def __init__(self) -> None:
        self._waiting: list[HeldRequest] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[HeldRequest]:
        """Requests may be removed during the walk."""
        return iter(self._waiting.copy())

    @property
    def last(self) -> HeldRequest:
        return self._waiting[-1]

    def add(self, held: HeldRequest) -> None:
        bisect.insort(self._waiting, held)

    def remove(self, held: HeldRequest) -> None:
        del self._waiting[bisect.bisect_left(self._waiting, held)]
