"""Reads the workers' model lists again for a request that names an adapter loaded a moment ago."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from router.engines.client import CallFailed
from router.engines.probe import list_models
from router.fleet.worker import Worker

_SHORTEST_PAUSE_SECONDS = 0.25
_CALLS_PER_SECOND = 100
_LONGEST_WAIT_SECONDS = 1.0


class ModelLists:
    """Owns the rate at which unknown names make the router ask its workers what they serve."""

    def __init__(self, workers: Mapping[str, Worker]) -> None:
        self._workers = workers
        self._lock = asyncio.Lock()
        self._current_as_of = 0.0
        self._next_at = 0.0

    async def refresh(self) -> None:
        """Return once lists asked for after this call are in, unless that would take too long."""
        asked_at = time.monotonic()
        if self._next_at - asked_at > _LONGEST_WAIT_SECONDS:
            return
        async with self._lock:
            pause = self._next_at - time.monotonic()
            if self._current_as_of >= asked_at or pause > _LONGEST_WAIT_SECONDS:
                return
            workers = [w for w in self._workers.values() if w.client and w.health.up]
            if not workers:
                return
            await asyncio.sleep(pause)
            began_at = time.monotonic()
            self._next_at = began_at + max(
                _SHORTEST_PAUSE_SECONDS, len(workers) / _CALLS_PER_SECOND
            )
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                    await asyncio.gather(*map(_read_adapters, workers))
            self._current_as_of = began_at


async def _read_adapters(worker: Worker) -> None:
    assert worker.client is not None
    with suppress(CallFailed):  # The worker's monitor reports what is wrong with it.
        listed = await list_models(worker.client)
        if worker.facts and not worker.removed:
            worker.facts = replace(worker.facts, adapters=listed.adapters, cards=listed.cards)
