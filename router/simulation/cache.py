"""An engine's prefix cache: finite, least recently used first, leaves before their parents."""

from collections import OrderedDict
from collections.abc import Sequence


class PrefixCache:
    def __init__(self, capacity_blocks: int) -> None:
        self.capacity = capacity_blocks
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._users: dict[int, int] = {}  # blocks that running requests have pinned
        self._private = 0  # their blocks that have no name yet

    def __contains__(self, block: int) -> bool:
        return block in self._users or block in self._idle

    @property
    def used_blocks(self) -> int:
        return len(self._users) + self._private

    def hit_blocks(self, blocks: Sequence[int]) -> int:
        users, idle = self._users, self._idle
        for at, block in enumerate(blocks):
            if block not in users and block not in idle:
                return at
        return len(blocks)

    def fits(self, hits: Sequence[int], fresh: int) -> bool:
        return self.used_blocks + sum(map(self._idle.__contains__, hits)) + fresh <= self.capacity

    def admit(self, hits: Sequence[int], fresh: int) -> list[int]:
        """Pin a request's hits and make room for its other blocks. Return what was evicted."""
        self._pin(hits)
        self._private += fresh
        excess = min(len(self._idle), self.used_blocks + len(self._idle) - self.capacity)
        return [self._idle.popitem(last=False)[0] for _ in range(excess)]

    def name(self, blocks: Sequence[int]) -> int:
        """Turn computed blocks into cached ones. Return how many of the first were known."""
        known = self.hit_blocks(blocks)
        self._pin(blocks)
        self._private -= len(blocks)
        return known

    def release(self, named: Sequence[int], private: int) -> None:
        self._private -= private
        users, idle = self._users, self._idle
        for block in reversed(named):
            if (count := users.pop(block)) > 1:
                users[block] = count - 1
            else:
                idle[block] = None

    def _pin(self, blocks: Sequence[int]) -> None:
        users, idle = self._users, self._idle
        for block in blocks:
            if block in users:
                users[block] += 1
            else:
                idle.pop(block, None)
                users[block] = 1
