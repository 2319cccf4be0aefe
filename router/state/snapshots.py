"""Saves each rank's index while it changes, and restores it when its worker is next seen."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from indexer import BadSnapshot, Snapshot, SnapshotReader, TooManyRanks, capture
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.state.records import StoreDown

log = logging.getLogger(__name__)
_UNCLAIMED_SECONDS = 3600.0
_LISTING_SECONDS = 1.0
_FIRST_RETRY_SECONDS = 1.0
_LAST_RETRY_SECONDS = 8.0
_Mark = tuple[int, int | None, int]


class SnapshotStore(Protocol):
    async def may_write_snapshots(self) -> bool: ...
    async def snapshot_names(self) -> set[str]: ...
    def read_snapshot(self, name: str) -> AsyncIterator[bytes]: ...
    async def write_snapshot(self, name: str, chunks: Iterable[bytes]) -> int: ...
    async def set_snapshot_aside(self, name: str) -> str: ...
    async def delete_snapshot(self, name: str) -> None: ...


def _mark(worker: Worker, rank: int) -> _Mark:
    """A value that changes whenever the rank's snapshot would."""
    stream = worker.streams.get(rank)
    return stream.rank.revision, stream.last_seq, worker.log_positions[rank]


class Snapshots:
    """Owns the saving, restoring and deleting of every rank's snapshot, in every store."""

    def __init__(self, fleet: Fleet, stores: Sequence[SnapshotStore]) -> None:
        self._fleet = fleet
        self._stores = stores
        self.outcomes: Counter[str] = Counter()
        self._restored: set[str] = set()  # others must not be saved: they are still half empty
        self._retired: set[str] = set()
        self._saved: dict[SnapshotStore, dict[str, _Mark]] = {store: {} for store in stores}
        self._set_aside: dict[Worker, set[tuple[SnapshotStore, str]]] = {}
        self._unclaimed_since: dict[SnapshotStore, dict[str, float]] = {s: {} for s in stores}
        self._listings: dict[SnapshotStore, tuple[float, set[str]]] = {}
        self._one_at_a_time = asyncio.Lock()  # a snapshot is held whole until it has proved good
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.due = asyncio.Event()
        """Set it to start the next round of saves early."""
        self.on_saved: dict[SnapshotStore, Callable[[Worker, int], None]] = {}
        """Each is told up to which position in the push log its store now covers a worker."""

    def save_again(self, store: SnapshotStore, names: Iterable[str]) -> None:
        """Start a round of saves for snapshots that the store has lost."""
        for name in names:
            if self._saved[store].pop(name, None):
                self.due.set()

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
        failures = self.outcomes["save_failed"]
        await self.save(bytes_per_second)
        if self.outcomes["save_failed"] == failures:
            self._retry_seconds = _FIRST_RETRY_SECONDS
            return
        # The pauses grow, or a store without room would be sent one snapshot over and over.
        await asyncio.sleep(min(seconds, self._retry_seconds))
        self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
        self.due.set()

    async def save(self, bytes_per_second: float | None) -> None:
        retired, self._retired = self._retired, set()
        for store in self._stores:
            try:
                if await store.may_write_snapshots():
                    names = await store.snapshot_names()
                    await self._prune(store, names, retired)  # first, since it makes room
                    await self._save_to(store, names, bytes_per_second)
                await self._clear_notices(store)
            except StoreDown:
                self.outcomes["save_failed"] += 1

    async def _clear_notices(self, store: SnapshotStore) -> None:
        """End `snapshot_unused` once any replica has replaced what was set aside."""
        if not self._set_aside:
            return
        names = await store.snapshot_names()
        for worker, missing in list(self._set_aside.items()):
            missing -= {(store, name) for _, name in missing if name in names}
            if not missing or worker.removed:
                del self._set_aside[worker]
                worker.notices.pop("snapshot_unused", None)

    async def _recent_names(self, store: SnapshotStore) -> set[str]:
        listed_at, names = self._listings.get(store, (-_LISTING_SECONDS, set()))
        if time.monotonic() - listed_at >= _LISTING_SECONDS:
            try:
                names = await store.snapshot_names()
            except StoreDown:
                self._listings[store] = (time.monotonic(), set())  # others need not wait too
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
                await self._load(snapshot, worker, int(rank))
                self._saved[store][name] = _mark(worker, int(rank))
                found = True
            except TooManyRanks as error:
                worker.notices["snapshot_unused"] = str(error)
            except BadSnapshot as error:
                note = (
                    f"Rank {rank}'s snapshot was not loaded, because {error}. It is kept as "
                    f"{await store.set_snapshot_aside(name)}; the index is rebuilt from events."
                )
                worker.notices["snapshot_unused"] = note
                self._set_aside.setdefault(worker, set()).add((store, name))
                self.outcomes["set_aside"] += 1
                log.error("Worker %s: %s", worker.id, note)
        return found

    async def _load(self, snapshot: Snapshot, worker: Worker, rank: int) -> None:
        stream = worker.streams.get(rank)
        for _ in snapshot.load_into(stream):
            await asyncio.sleep(0)
        if snapshot.is_loaded:
            worker.log_positions[rank] = snapshot.bookmark
        self._fleet.index.recount(stream.rank, time.monotonic())
        # The first health check then sees whether the engine has restarted since the oldest rank.
        starts = (worker.gauges.started_at, snapshot.header.engine_started_at)
        worker.gauges.started_at = min((at for at in starts if at is not None), default=None)
        self.outcomes["restored"] += 1

    async def _save_to(self, store: SnapshotStore, names: set[str], rate: float | None) -> None:
        self._saved[store] = {n: m for n, m in self._saved[store].items() if n in names}
        for worker in list(self._fleet.workers.values()):
            head = worker.log_head
            is_whole = await self._save_worker(store, worker, names, rate)
            if is_whole and store in self.on_saved:
                self.on_saved[store](worker, head)

    async def _save_worker(
        self, store: SnapshotStore, worker: Worker, names: set[str], rate: float | None
    ) -> bool:
        """Save the ranks that have changed. Return False if that had to stop early."""
        for rank, stream in list(worker.streams.by_rank.items()):
            if rank not in worker.streams.by_rank or worker.identity not in self._restored:
                return False
            name = f"{worker.identity}-{rank}"
            is_saved = self._saved[store].get(name) == _mark(worker, rank)
            if is_saved or not (stream.rank.revision or name in names):
                continue
            may_write = await store.may_write_snapshots()
            await stream.between_batches()
            if not may_write or rank not in worker.streams.by_rank:
                return False
            mark = _mark(worker, rank)
            chunks = capture(stream, worker.gauges.started_at, worker.log_positions[rank])
            size = await store.write_snapshot(name, chunks)
            self._saved[store][name] = mark
            self.outcomes["saved"] += 1
            await asyncio.sleep(size / rate if rate else 0)
        return True

    async def _prune(self, store: SnapshotStore, names: set[str], retired: set[str]) -> None:
        """Delete retired workers' snapshots. Those of workers merely not listed wait an hour."""
        now = time.monotonic()
        before = self._unclaimed_since[store]
        present = {worker.identity for worker in self._fleet.workers.values()}
        unclaimed = {n: before.get(n, now) for n in names if n.partition("-")[0] not in present}
        self._unclaimed_since[store] = unclaimed
        for name, since in unclaimed.items():
            if name.partition("-")[0] in retired or now - since > _UNCLAIMED_SECONDS:
                await store.delete_snapshot(name)


async def _read(store: SnapshotStore, name: str) -> Snapshot:
    reader = SnapshotReader()
    async for chunk in store.read_snapshot(name):
        reader.feed(chunk)
    return reader.finish()
