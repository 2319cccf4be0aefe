"""Whether a worker that has work is getting on with it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

Abandon = Callable[[str], None]
"""Ends one open request, and is told why."""


class RequestKind(NamedTuple):
    """What a trial request copies from real ones, so that it takes the same path in the engine."""

    api: str = "completions"
    streams: bool = False


@dataclass(slots=True, eq=False)
class Progress:
    """Owns one worker's open requests, and how long it has owed output without giving any."""

    open: dict[object, Abandon] = field(default_factory=dict)
    outputs: int = 0
    """Counts the chunks of its replies. Only a change matters."""
    counters: float | None = None
    """The sum of the engine's own figures that move with every step, if it has any."""
    is_owed: bool = False
    """True where a client gave up waiting, and nothing has come from the worker since."""
    kind: RequestKind = field(default_factory=RequestKind)
    quiet_since: float | None = None
    _seen: int = 0
    _oldest: Abandon | None = None

    def note_counters(self, counters: float | None) -> None:
        self.outputs += None not in (counters, self.counters) and counters != self.counters
        self.counters = counters

    def observe(self, now: float, has_other_work: bool) -> bool:
        """Return whether there has been output since the last call."""
        has_moved = self.outputs != self._seen
        self._seen = self.outputs
        self.is_owed &= not has_moved
        owes_anyway = self.is_owed or has_other_work
        # A busy worker may always have a request open, and yet keep none of them waiting.
        oldest = next(iter(self.open.values()), None)
        is_same_wait = owes_anyway or oldest is self._oldest
        self._oldest = oldest
        if not (oldest or owes_anyway):
            self.quiet_since = None
        elif has_moved or self.quiet_since is None or not is_same_wait:
            self.quiet_since = now
        return has_moved

    def quiet_seconds(self, now: float) -> float:
        return 0.0 if self.quiet_since is None else now - self.quiet_since

    def abandon_all(self, why: str) -> None:
        abandoned, self.open = self.open, {}
        for abandon in abandoned.values():
            abandon(why)
