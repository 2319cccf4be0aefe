"""What falls due with time rather than with a request or an event."""

import asyncio
import time

from indexer.kernel import release_free_memory
from router.fleet.fleet import Fleet
from router.membership.warmer import Warmer
from router.prompts.reader import PromptReader
from router.scheduling.policy.conversations import Conversations

TICK_SECONDS = 0.1
_SLOW_SECONDS = 0.5
_TRIM_AFTER_BLOCKS = 30_000


class Housekeeping:
    """Owns the periodic work that is not the scheduler's: notices, timeouts and freeing memory."""

    def __init__(
        self, fleet: Fleet, reader: PromptReader, warmer: Warmer, conversations: Conversations
    ) -> None:
        self._fleet = fleet
        self._index = fleet.index
        self._reader = reader
        self._warmer = warmer
        self._conversations = conversations
        self._slow_at = time.monotonic()
        self._trimmed_at_blocks = 0

    async def tick(self) -> None:
        now = time.monotonic()
        if now - self._slow_at >= _SLOW_SECONDS:
            self._slow_at = now
            self._reader.refresh_notices(now)
            self._conversations.tick(now)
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
