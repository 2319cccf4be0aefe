"""Opens tables in the shared radix, and frees closed ones without stalling the event loop."""

from collections import deque
from typing import Final

from indexer.events.model import Tier
from indexer.kernel import BlockTable, Radix

Match = tuple[int, int, int, int]
"""A prompt's cached tokens on one rank. A plain tuple, since the kernel makes one for each rank."""

ON_GPU: Final = 0
WITH_CPU: Final = 1
"""On the GPU or in the CPU tier."""
ANY_TIER: Final = 2
EXPECTED: Final = 3
"""On the GPU, counting blocks that are only predicted or inferred."""
NO_MATCH: Match = (0, 0, 0, 0)

_VIEWS = {Tier.GPU: 0b1111, Tier.CPU: 0b0110, Tier.DISK: 0b0100, None: 0b1000}
SWEEP_STEP = 20_000  # a millisecond or two
_FREED_AT_ONCE = 1_000  # little, since a worker's ranks and tiers may all close in one step


class RadixTables:
    def __init__(self) -> None:
        self.radix = Radix()
        self._closed: deque[BlockTable] = deque()

    def open(self, owner: int, tier: Tier | None) -> BlockTable:
        """A tier's table, or with no tier one for blocks that no event has confirmed."""
        return BlockTable(self.radix, owner, _VIEWS[tier])

    def open_hidden(self, owner: int) -> BlockTable:
        """A table that no walk sees. The radix keeps the salts of its keys."""
        return BlockTable(self.radix, owner, 0)

    def close(self, table: BlockTable) -> None:
        if len(table) > _FREED_AT_ONCE:
            table.close()
            self._closed.append(table)
        else:
            table.sweep(_FREED_AT_ONCE + 1)

    def sweep(self, blocks: int = SWEEP_STEP) -> bool:
        """Free some more. Return whether any is left."""
        while self._closed and blocks > 0:
            entries = self.radix.entries
            if self._closed[0].sweep(blocks):
                self._closed.popleft()
            blocks -= entries - self.radix.entries
        return bool(self._closed)
