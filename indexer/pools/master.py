"""Confirms chunks with Mooncake's master, by the query that takes no lease on them."""

import asyncio
import time
from collections import Counter
from itertools import islice

import aiohttp
import msgspec

from indexer.blocks.index import Index
from indexer.blocks.rank import EngineTraits
from indexer.events.decode import DECODE_ERRORS
from indexer.keys.prompt import Prompt
from indexer.pools.layout import MAX_KEYS_PER_PROMPT, PoolLayout
from indexer.pools.pool import Chunk, Pool

WAIT_SECONDS = 0.05
_QUERY_TIMEOUT = aiohttp.ClientTimeout(total=2.0)
_PAUSE_AFTER_FAILURE_SECONDS = 2.0
_KEYS_PER_QUERY = 128
_MAX_LOOKUPS = 16


class _KeyStatus(msgspec.Struct):
    ok: bool = False


class _QueryReply(msgspec.Struct):
    data: dict[str, _KeyStatus]


class PoolMaster(Pool):
    """A pool that keeps itself informed: it owns the lookups in flight to its master."""

    def __init__(
        self, layout: PoolLayout, http: aiohttp.ClientSession, outcomes: Counter[str]
    ) -> None:
        super().__init__(layout)
        self._http = http
        self.error: str | None = None
        self.outcomes = outcomes
        self._lookups: dict[Chunk, asyncio.Task[None]] = {}
        self._paused_until = 0.0

    async def confirm(self, prompt: Prompt) -> None:
        """Wait only briefly. A lookup that takes longer goes on, and serves later requests."""
        now = time.monotonic()
        unconfirmed = [self._unconfirmed(chunks, now) for chunks in self.chunks_of(prompt)]
        last = next((chunks[-1] for chunks in unconfirmed if chunks), None)
        if last is None:
            return
        if last not in self._lookups:
            if now < self._paused_until or len(self._lookups) >= _MAX_LOOKUPS:
                self.outcomes["skipped"] += 1
                return
            self._lookups[last] = asyncio.create_task(self._look_up(unconfirmed))
            self._lookups[last].add_done_callback(lambda _: self._lookups.pop(last))
        _, late = await asyncio.wait([self._lookups[last]], timeout=WAIT_SECONDS)
        self.outcomes["late" if late else "in_time"] += 1

    def close(self) -> None:
        for lookup in self._lookups.values():
            lookup.cancel()

    def _unconfirmed(self, chunks: list[Chunk], now: float) -> list[Chunk]:
        unconfirmed = []
        for chunk in chunks:
            held = self.holds(chunk, now)
            if held is None:
                unconfirmed.append(chunk)
            elif not held and self._needs_prefix(chunk):
                break
        return unconfirmed

    def _needs_prefix(self, chunk: Chunk) -> bool:
        return self.layout.groups[chunk.group].kind == "attention"

    async def _look_up(self, by_group: list[list[Chunk]]) -> None:
        try:
            for chunks in filter(None, by_group):
                await self._look_up_group(chunks)
            self.error = None
        except (aiohttp.ClientError, TimeoutError, *DECODE_ERRORS) as error:
            self.outcomes["failed"] += 1
            # A response error would print the whole query.
            status = getattr(error, "status", 0)
            self.error = f"status {status}" if status else f"{type(error).__name__}: {error}"[:200]
            self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE_SECONDS

    async def _look_up_group(self, chunks: list[Chunk]) -> None:
        layout = self.layout
        needs_prefix = self._needs_prefix(chunks[0])
        keys_per_chunk = len(layout.keys_of(*chunks[0]))
        # A state is needed only at the boundary, so the longest is asked first.
        ordered = chunks if needs_prefix else reversed(chunks)
        remaining = islice(ordered, MAX_KEYS_PER_PROMPT // keys_per_chunk)
        while batch := list(islice(remaining, max(1, _KEYS_PER_QUERY // keys_per_chunk))):
            keys = {chunk: layout.keys_of(*chunk) for chunk in batch}
            present = await self._query([key for own in keys.values() for key in own])
            now = time.monotonic()
            for chunk, own in keys.items():
                self.record(chunk, present.issuperset(own), now)
            if needs_prefix and not all(self.holds(chunk, now) for chunk in batch):
                return

    async def _query(self, keys: list[str]) -> set[str]:
        present: set[str] = set()
        url = self.layout.master.rstrip("/") + "/batch_query_keys"
        for at in range(0, len(keys), _KEYS_PER_QUERY):
            query = {"keys": ",".join(keys[at : at + _KEYS_PER_QUERY])}
            async with self._http.get(
                url,
                params=query,
                timeout=_QUERY_TIMEOUT,
                raise_for_status=True,
                allow_redirects=False,
            ) as response:
                reply = msgspec.json.decode(await response.read(), type=_QueryReply)
            present.update(key for key, entry in reply.data.items() if entry.ok)
        return present


class Pools:
    """Owns every shared pool, for as long as an engine is attached to it."""

    def __init__(self, index: Index, http: aiohttp.ClientSession) -> None:
        self._index = index
        self._http = http
        self._by_layout: dict[PoolLayout, PoolMaster] = {}
        self.outcomes: Counter[str] = Counter()

    def attach(self, engine: EngineTraits, layout: PoolLayout) -> None:
        if layout not in self._by_layout:
            self._by_layout[layout] = PoolMaster(layout, self._http, self.outcomes)
        engine.pool = self._by_layout[layout]
        self._index.note_relayout()

    def drop_unused(self) -> None:
        used = {rank.traits.pool for rank in self._index.ranks.values()}
        for layout, pool in list(self._by_layout.items()):
            if pool not in used:
                self._by_layout.pop(layout).close()

    def close(self) -> None:
        for pool in self._by_layout.values():
            pool.close()
