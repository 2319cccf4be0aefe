"""Saves each rank's index while it changes, and restores it when its worker is next seen."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from indexer.ingest.snapshot import BadSnapshot, Reader, Snapshot, capture
from indexer.ingest.stream import Stream, TooManyRanks
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.state.records import StoreDown

log = logging.getLogger(__name__)
_UNCLAIMED_SECONDS = 3600.0
_LISTING_SECONDS = 1.0
_Mark = tuple[int, int | None, tuple[int, int]]


class SnapshotStore(Protocol):
    async def may_write_snapshots(self) -> bool: ...
    async def snapshot_names(self) -> set[str]: ...
    def read_snapshot(self, name: str) -> AsyncIterator[bytes]: ...
    async def write_snapshot(self, name: str, chunks: Iterable[bytes]) -> int: ...
    async def set_snapshot_aside(self, name: str) -> str: ...
    async def delete_snapshot(self, name: str) -> None: ...


def _mark(stream: Stream) -> _Mark:
    return stream.rank.revision, stream.last_seq, stream.position


class Snapshots:
    def __init__(self, fleet: Fleet, stores: Sequence[SnapshotStore]) -> None:
        self._fleet, self._stores = fleet, stores
        self.outcomes: Counter[str] = Counter()
        self._restored: set[str] = set()  # others must not be saved: they are still half empty
        self._retired: set[str] = set()
        self._saved: dict[SnapshotStore, dict[str, _Mark]] = {store: {} for store in stores}
        self._unclaimed_since: dict[SnapshotStore, dict[str, float]] = {s: {} for s in stores}
        self._listings: dict[SnapshotStore, tuple[float, set[str]]] = {}
        self._one_at_a_time = asyncio.Lock()  # a snapshot is held whole until it has proved good
        self.due = asyncio.Event()
        """Set it to start the next round of saves early."""

    def retire(self, worker: Worker) -> None:
        if self._stores:
            self._restored.discard(worker.identity)
            self._retired.add(worker.identity)

    async def restore(self, worker: Worker) -> None:
        if not self._stores:
            return
        self._retired.discard(worker.identity)
        async with self._one_at_a_time:
            for store in self._stores:
                try:
                    if await self._restore_from(store, worker):
                        break
                except StoreDown:
                    self.outcomes["restore_failed"] += 1
        self._restored.add(worker.identity)

    async def save_when_due(self, seconds: float, bytes_per_second: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.due.wait()
        self.due.clear()
        await self.save(bytes_per_second)

    async def save(self, bytes_per_second: float | None) -> None:
        retired, self._retired = self._retired, set()
        for store in self._stores:
            try:
                if await store.may_write_snapshots():
                    names = await store.snapshot_names()
                    await self._save_to(store, names, bytes_per_second)
                    await self._prune(store, names, retired)
            except StoreDown:
                self.outcomes["save_failed"] += 1

    async def _recent_names(self, store: SnapshotStore) -> set[str]:
        listed_at, names = self._listings.get(store, (-_LISTING_SECONDS, set()))
        if time.monotonic() - listed_at >= _LISTING_SECONDS:
            try:
                names = await store.snapshot_names()
            except StoreDown:
                self._listings[store] = (time.monotonic(), set())  # so it is waited for once
                raise
            self._listings[store] = (time.monotonic(), names)
        return names

    async def _restore_from(self, store: SnapshotStore, worker: Worker) -> bool:
        found = False
        for name in await self._recent_names(store):
            identity, _, rank = name.partition("-")
            if identity != worker.identity or not rank.isdecimal():
                continue
            try:
                snapshot = await _read(store, name)
                await self._load(snapshot, worker, worker.streams.get(int(rank)))
                self._saved[store][name] = _mark(worker.streams.get(int(rank)))
                found = True
            except TooManyRanks as error:
                worker.notices["snapshot_unused"] = str(error)
            except BadSnapshot as error:
                note = (
                    f"Rank {rank}'s snapshot was not loaded, because {error}. It is kept as "
                    f"{await store.set_snapshot_aside(name)}; the index is rebuilt from events."
                )
                worker.notices["snapshot_unused"] = note
                self.outcomes["set_aside"] += 1
                log.error("Worker %s: %s", worker.id, note)
        return found

    async def _load(self, snapshot: Snapshot, worker: Worker, stream: Stream) -> None:
        for _ in snapshot.load_into(stream):
            await asyncio.sleep(0)
        self._fleet.index.recount(stream.rank, time.monotonic())
        # The first health check then sees whether the engine has restarted since the oldest rank.
        starts = (worker.gauges.started_at, snapshot.header.engine_started_at)
        worker.gauges.started_at = min((at for at in starts if at is not None), default=None)
        self.outcomes["restored"] += 1

    async def _save_to(self, store: SnapshotStore, names: set[str], rate: float | None) -> None:
        saved = self._saved[store] = {n: m for n, m in self._saved[store].items() if n in names}
        for worker in list(self._fleet.workers.values()):
            for rank, stream in list(worker.streams.by_rank.items()):
                name, mark = f"{worker.identity}-{rank}", _mark(stream)
                if worker.removed or worker.identity not in self._restored:
                    break
                if saved.get(name) == mark or not (stream.rank.revision or name in names):
                    continue
                if not await store.may_write_snapshots() or worker.removed:
                    return
                mark, chunks = _mark(stream), capture(stream, worker.gauges.started_at)
                size = await store.write_snapshot(name, chunks)
                saved[name] = mark
                self.outcomes["saved"] += 1
                await asyncio.sleep(size / rate if rate else 0)

    async def _prune(self, store: SnapshotStore, names: set[str], retired: set[str]) -> None:
        """A worker that is merely not listed now may be back soon, so its snapshot waits."""
        now, before = time.monotonic(), self._unclaimed_since[store]
        present = {worker.identity for worker in self._fleet.workers.values()}
        unclaimed = {n: before.get(n, now) for n in names if n.partition("-")[0] not in present}
        self._unclaimed_since[store] = unclaimed
        for name, since in unclaimed.items():
            if name.partition("-")[0] in retired or now - since > _UNCLAIMED_SECONDS:
                await store.delete_snapshot(name)


async def _read(store: SnapshotStore, name: str) -> Snapshot:
    reader = Reader()
    async for chunk in store.read_snapshot(name):
        reader.feed(chunk)
    return reader.finish()
