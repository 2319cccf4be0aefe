"""Opens tables in the shared radix, and frees closed ones without stalling the event loop."""

from collections import deque

from indexer.events.model import Tier
from indexer.kernel import BlockTable, Radix

Match = tuple[int, int, int, int]
"""A prompt's cached tokens on a rank: on the GPU, with the CPU tier too, with the disk tier too,
and on the GPU counting what is only predicted or inferred."""

NO_MATCH: Match = (0, 0, 0, 0)
EXPECTED = 3

_VIEWS = {Tier.GPU: 0b1111, Tier.CPU: 0b0110, Tier.DISK: 0b0100, None: 0b1000}
_SWEEP_STEP = 20_000  # about a millisecond


class Lanes:
    def __init__(self) -> None:
        self.radix = Radix()
        self._closed: deque[BlockTable] = deque()

    def open(self, owner: int, tier: Tier | None) -> BlockTable:
        """A tier's table, or with no tier one for blocks that no event has confirmed."""
        return BlockTable(self.radix, owner, _VIEWS[tier])

    def close(self, table: BlockTable) -> None:
        if not table.sweep(_SWEEP_STEP):
            self._closed.append(table)

    def sweep(self) -> bool:
        """Free some more. Return whether any is left."""
        if self._closed and self._closed[0].sweep(_SWEEP_STEP):
            self._closed.popleft()
        return bool(self._closed)
