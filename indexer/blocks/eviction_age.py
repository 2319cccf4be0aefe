"""How old the block is that a rank will evict next."""

import math
from collections import deque

_MARK_SECONDS = 0.5
_MAX_MARKS = 4096


class EvictionAge:
    """Estimates when a rank's next eviction victim was last used.

    Events show no hits, so its age is taken as the time in which the cache was last refilled.
    """

    __slots__ = ("_marks", "_stored", "oldest_at")

    def __init__(self) -> None:
        self.oldest_at = -math.inf  # until the cache is full, nothing has to go
        self._stored = 0
        self._marks: deque[tuple[float, int]] = deque(maxlen=_MAX_MARKS)

    def note_stored(self, blocks: int, now: float) -> None:
        if not self._marks or now - self._marks[-1][0] >= _MARK_SECONDS:
            self._marks.append((now, self._stored))
        self._stored += blocks

    def note_evicted(self, resident_blocks: int, now: float) -> None:
        marks = self._marks
        while len(marks) > 1 and marks[1][1] <= self._stored - resident_blocks:
            marks.popleft()
        self.oldest_at = marks[0][0] if marks else now
