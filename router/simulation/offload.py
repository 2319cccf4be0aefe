"""An engine's CPU tier: a second LRU, which gets a copy of every prompt that is served."""

from collections import OrderedDict
from collections.abc import Sequence

from indexer import Event, Removed, Stored
from indexer.kernel import pack_hashes
from router.telemetry.trace import TRACE_BLOCK


class CpuTier:
    """Owns the blocks that one engine has offloaded."""

    def __init__(self, capacity_blocks: int) -> None:
        self._capacity = capacity_blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def reach(self, blocks: Sequence[int], start: int) -> int:
        """How many leading blocks are found, if the GPU has the first `start`."""
        while start < len(blocks) and blocks[start] in self._blocks:
            start += 1
        return start

    def keep(self, blocks: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return those that are new, and the blocks that were evicted for them."""
        blocks = blocks[: self._capacity]
        new = [block for block in blocks if block not in self._blocks]
        for block in reversed(blocks):  # Leaves are evicted before their parents.
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        excess = len(self._blocks) - self._capacity
        return new, [self._blocks.popitem(last=False)[0] for _ in range(excess)]

    def store(self, blocks: Sequence[int]) -> list[Event]:
        new, evicted = map(pack_hashes, self.keep(blocks))
        events: list[Event] = []
        if new:
            events.append(Stored(new, block_size=TRACE_BLOCK, dense=True, medium="CPU", keys=new))
        if evicted:
            events.append(Removed(evicted, medium="CPU"))
        return events
