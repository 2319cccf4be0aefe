"""Sees a prefill end in its worker's events, for a request that shows no first token."""

from collections.abc import Callable
from functools import partial

from indexer import ANY_TIER, NO_MATCH
from indexer.kernel import hashes_in
from router.fleet.worker import Target
from router.scheduling.decision import Decision
from router.scheduling.reservation import Reservation


def last_new_key(leg: Decision, now: float) -> int | None:
    """The key of the prompt's last full block, if its worker will announce that block."""
    target, context = leg.target, leg.context
    if not context.prompt.exact or not target.worker.hears_events(target, now):
        return None
    shape = target.index.shape
    held = context.matches.get(target.index.id, NO_MATCH)[ANY_TIER]
    if context.prompt.reusable - held < shape.block_size:
        return None
    return hashes_in(context.prompt.keys(shape))[-1]


class PrefillWatch:
    """Owns the keys that each rank is expected to announce."""

    def __init__(self, on_end: Callable[[Reservation, float], None]) -> None:
        self._on_end = on_end
        self._awaited: dict[Target, dict[int, dict[Reservation, None]]] = {}

    def add(self, reservation: Reservation, key: int) -> None:
        target = reservation.target
        if target not in self._awaited:
            self._awaited[target] = {}
            target.index.on_computed = partial(self._on_computed, target)
        self._awaited[target].setdefault(key, {})[reservation] = None

    def remove(self, reservation: Reservation, key: int) -> None:
        target = reservation.target
        by_key = self._awaited[target]
        del by_key[key][reservation]
        if not by_key[key]:
            del by_key[key]
        if not by_key:
            del self._awaited[target]
            target.index.on_computed = None

    def _on_computed(self, target: Target, keys: bytes, now: float) -> None:
        by_key = self._awaited[target]
        for key in by_key.keys() & hashes_in(keys):
            for reservation in list(by_key.get(key, ())):
                self._on_end(reservation, now)
