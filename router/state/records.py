"""What operators have registered, kept in step with the stores. The later stamp wins."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
from msgspec import UNSET, Struct, UnsetType

from router.errors import Unavailable

FORMAT = 1
Kind = Literal["worker", "prefix"]
_TOMBSTONE_MICROSECONDS = 24 * 3600 * 10**6
_MAX_TOMBSTONES = 10_000
_ATTEMPTS = 5


class StoreDown(Exception):
    pass


class Record(Struct, frozen=True):
    kind: Kind
    id: str
    stamp: int
    """Microseconds since the epoch."""
    created: int
    fields: dict[str, Any] | None
    """None once deleted, so that a replica with an older copy cannot bring it back."""
    overlay: bool = False
    """Whether it only amends a worker that the settings or discovery provide."""
    format: int = FORMAT
    renewed: bool | UnsetType = UNSET
    """Whether an overlay's `created` is part of the worker's identity, as a full record's is."""

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.id}"


def decode_record(stored: bytes) -> Record:
    record = msgspec.json.decode(stored, type=Record)
    if record.format != FORMAT:
        raise ValueError(f"its format is {record.format}; this release reads {FORMAT}")
    return record


class Change(NamedTuple):
    fields: dict[str, Any] | None
    overlay: bool = False
    renews: bool = False
    """Whether the record counts as created anew, so that nothing stored for it before applies."""


def _changed(kind: Kind, id: str, old: Record | None, change: Change) -> Record:
    stamp = max(microseconds(), old.stamp + 1 if old else 0)
    if old and old.fields is not None and not change.renews:
        created, renewed = old.created, old.renewed
    else:
        created, renewed = stamp, change.renews
    is_marked = renewed and change.overlay
    return Record(
        kind, id, stamp, created, change.fields, change.overlay, FORMAT, is_marked or UNSET
    )


class RecordStore(Protocol):
    async def changes(self) -> list[Record] | None:
        """Every record, or None if nobody else can have changed any since the last call."""

    async def put(self, record: Record, replaces: int) -> bool:
        """Store it durably, unless the store's own is later than the stamp `replaces`."""

    async def drop(self, record: Record) -> None: ...


def microseconds() -> int:
    return time.time_ns() // 1000


class Records:
    """Owns the registrations: it stores each before it counts, and restores what a store lost."""

    def __init__(self, stores: Sequence[RecordStore]) -> None:
        """A store that replicas share comes first: it settles races between them."""
        self._stores = stores
        self._by_key: dict[str, Record] = {}
        self._missing: list[set[str]] = [set() for _ in stores]
        self._lock = asyncio.Lock()  # writes wait for the disk, and must not pass each other
        self._failure: StoreDown | None = None
        self.has_loaded = False
        """Whether every store has been read, so that what is not known here is not registered."""
        self.listeners: dict[Kind, Callable[[str], None]] = {}
        self.on_written: Callable[[], None] = lambda: None

    def get(self, kind: Kind, id: str) -> Record | None:
        return self._by_key.get(f"{kind}/{id}")

    async def write(self, kind: Kind, id: str, change: Callable[[], Change]) -> None:
        """Store what `change` gives, unless it raises. It runs again after a race."""
        earlier = self._failure
        async with self._lock:
            try:
                self._share_failure(earlier)
                for _ in range(_ATTEMPTS):
                    await self._pull()
                    old = self.get(kind, id)
                    record = _changed(kind, id, old, change())
                    if not self._stores or await self._stores[0].put(
                        record, old.stamp if old else 0
                    ):
                        break
                else:
                    raise StoreDown("other replicas keep changing it")
            except StoreDown as error:
                raise Unavailable(
                    "store_unavailable", f"The change cannot be stored: {error}. Try again."
                ) from None
            self._adopt(record, source=0)
            await self._backfill_stores()
        self.on_written()

    async def sync(self) -> None:
        """Take what others wrote, and give back what a store has lost. Raises `StoreDown`."""
        earlier = self._failure
        async with self._lock:
            self._share_failure(earlier)
            try:
                await self._pull()
            finally:
                await self._backfill_stores()
            await self._drop_tombstones()

    async def refresh(self) -> None:
        """Sync if the stores allow. One that is down reports that itself."""
        with suppress(StoreDown):
            await self.sync()

    def _share_failure(self, earlier: StoreDown | None) -> None:
        """Fail with whoever held the lock, or each waiter would sit out a timeout in turn."""
        if self._failure and self._failure is not earlier:
            raise StoreDown(str(self._failure))

    async def _pull(self) -> None:
        failure = None
        for number, store in enumerate(self._stores):
            try:
                stored = await store.changes()
            except StoreDown as error:
                failure = error
                continue
            if stored is None:
                continue
            stamps = {record.key: record.stamp for record in stored}
            for record in sorted(stored, key=lambda record: record.created):
                known = self._by_key.get(record.key)
                if known is None or known.stamp < record.stamp:
                    self._adopt(record, source=number)
            self._missing[number] = {
                k for k, r in self._by_key.items() if stamps.get(k, 0) < r.stamp
            }
        self._failure = failure
        if failure:
            raise failure
        self.has_loaded = True

    def _adopt(self, record: Record, source: int) -> None:
        self._by_key[record.key] = record
        for number, missing in enumerate(self._missing):
            if number != source:
                missing.add(record.key)
        self.listeners[record.kind](record.id)

    async def _backfill_stores(self) -> None:
        for store, missing in zip(self._stores, self._missing, strict=True):
            try:
                for key in list(missing):
                    if record := self._by_key.get(key):
                        await store.put(record, record.stamp)
                    missing.discard(key)
            except StoreDown:
                continue  # the next sync tries again, and the store reports its own failure

    async def _drop_tombstones(self) -> None:
        dead = sorted(
            (r for r in self._by_key.values() if r.fields is None), key=lambda r: -r.stamp
        )
        oldest_kept = microseconds() - _TOMBSTONE_MICROSECONDS
        for number, record in enumerate(dead):
            if number >= _MAX_TOMBSTONES or record.stamp < oldest_kept:
                for store in self._stores:
                    await store.drop(record)
                del self._by_key[record.key]
