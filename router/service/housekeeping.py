"""What falls due with time rather than with a request or an event."""

import asyncio
import time

from indexer.kernel import release_free_memory
from router.prefixes.warmer import Warmer
from router.prompts.reader import PromptReader
from router.scheduling.chooser import Chooser
from router.scheduling.ledger import Ledger
from router.scheduling.queue import HoldingQueue

TICK_SECONDS = 0.1
_SLOW_SECONDS = 0.5
_TRIM_AFTER_BLOCKS = 30_000


class Housekeeping:
    def __init__(
        self,
        chooser: Chooser,
        ledger: Ledger,
        queue: HoldingQueue,
        reader: PromptReader,
        warmer: Warmer,
    ) -> None:
        self._chooser, self._ledger, self._queue = chooser, ledger, queue
        self._reader, self._warmer = reader, warmer
        self._fleet, self._index = chooser.fleet, chooser.fleet.index
        self._slow_at = time.monotonic()
        self._trimmed_at_blocks = 0

    async def tick(self) -> None:
        now = time.monotonic()
        self._ledger.expire(now)
        self._queue.expire(now)
        if now - self._slow_at >= _SLOW_SECONDS:
            elapsed, self._slow_at = now - self._slow_at, now
            self._index.expire(now)
            await asyncio.sleep(0)
            self._chooser.refresh(now, elapsed)
            await asyncio.sleep(0)
            self._reader.refresh_notices(now)
            self._warmer.open_gates(now)
            for worker in self._fleet.workers.values():
                for follower in worker.followers:
                    follower.tick(now)
        while self._index.radix_tables.sweep():
            await asyncio.sleep(0)
        self._give_back_memory()

    def _give_back_memory(self) -> None:
        blocks = self._index.blocks
        # A table that grows frees its old memory too.
        if abs(self._trimmed_at_blocks - blocks) > max(_TRIM_AFTER_BLOCKS, blocks // 8):
            self._trimmed_at_blocks = blocks
            release_free_memory()
