"""What operators have registered, kept in step with the stores. The later stamp wins."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, Protocol

from msgspec import Struct

from router.core.errors import Unavailable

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

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.id}"


class RecordStore(Protocol):
    async def changes(self) -> list[Record] | None:
        """Every record, or None if nobody else can have changed any since the last call."""

    async def put(self, record: Record, replaces: int) -> bool:
        """Store it durably, unless the store's own is later than the stamp `replaces`."""

    async def drop(self, record: Record) -> None: ...


def microseconds() -> int:
    return time.time_ns() // 1000


class Records:
    def __init__(self, stores: Sequence[RecordStore]) -> None:
        """A store that replicas share comes first: it settles races between them."""
        self._stores = stores
        self._by_key: dict[str, Record] = {}
        self._owed: list[set[str]] = [set() for _ in stores]
        self._turn = asyncio.Lock()  # writes wait for the disk, and must not pass each other
        self._failure: StoreDown | None = None
        self.listeners: dict[Kind, Callable[[str], None]] = {}
        self.on_written: Callable[[], None] = lambda: None

    def get(self, kind: Kind, id: str) -> Record | None:
        return self._by_key.get(f"{kind}/{id}")

    async def write(
        self, kind: Kind, id: str, change: Callable[[], tuple[dict[str, Any] | None, bool]]
    ) -> None:
        """`change` gives the new fields and `overlay`, or raises. It runs again after a race."""
        earlier = self._failure
        async with self._turn:
            try:
                self._share_failure(earlier)
                for _ in range(_ATTEMPTS):
                    await self._pull()
                    old, (fields, overlay) = self.get(kind, id), change()
                    stamp = max(microseconds(), old.stamp + 1 if old else 0)
                    created = old.created if old and old.fields is not None else stamp
                    record = Record(kind, id, stamp, created, fields, overlay)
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
            await self._pay_debts()
        self.on_written()

    async def sync(self) -> None:
        """Take what others wrote, and give back what a store has lost. Raises `StoreDown`."""
        earlier = self._failure
        async with self._turn:
            self._share_failure(earlier)
            try:
                await self._pull()
            finally:
                await self._pay_debts()
            await self._bury()

    async def refresh(self) -> None:
        """A store that is down is no reason to fail a read; it reports that itself."""
        with suppress(StoreDown):
            await self.sync()

    def _share_failure(self, earlier: StoreDown | None) -> None:
        """Or everyone in the queue would wait out a stalled store's timeout in turn."""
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
            self._owed[number] = {k for k, r in self._by_key.items() if stamps.get(k, 0) < r.stamp}
        self._failure = failure
        if failure:
            raise failure

    def _adopt(self, record: Record, source: int) -> None:
        self._by_key[record.key] = record
        for number, owed in enumerate(self._owed):
            if number != source:
                owed.add(record.key)
        self.listeners[record.kind](record.id)

    async def _pay_debts(self) -> None:
        for store, owed in zip(self._stores, self._owed, strict=True):
            try:
                for key in list(owed):
                    if record := self._by_key.get(key):
                        await store.put(record, record.stamp)
                    owed.discard(key)
            except StoreDown:
                continue  # still owed, and the store reports its own failure

    async def _bury(self) -> None:
        dead = sorted(
            (r for r in self._by_key.values() if r.fields is None), key=lambda r: -r.stamp
        )
        oldest_kept = microseconds() - _TOMBSTONE_MICROSECONDS
        for number, record in enumerate(dead):
            if number >= _MAX_TOMBSTONES or record.stamp < oldest_kept:
                for store in self._stores:
                    await store.drop(record)
                del self._by_key[record.key]
