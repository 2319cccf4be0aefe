"""Applies pushed batches in the order of Redis's log, so that every replica has the same index."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import msgspec

from indexer import (
    DECODE_ERRORS,
    BadSnapshot,
    Batch,
    Event,
    Outcome,
    Stream,
    TooManyRanks,
    as_keys_in_slices,
    lacks_known_keys,
)
from router.fleet.worker import Worker
from router.state.records import StoreDown
from router.state.replicas import handover
from router.state.replicas.link import Link
from router.state.replicas.messages import Message, Offered, Overlooked, Wanted
from router.state.replicas.push_log import LoggedBatch, PushLog

_ATTEMPTS = 20
_ASKS = 5
_WARNINGS = 3
_REMEMBERED_STAMPS = 64
_OFFER_SECONDS = 0.5
_LEFT_UNREAD = "pushed batches left Redis before this replica read them"
_logged_batches = msgspec.msgpack.Decoder(LoggedBatch)
_logged_events = msgspec.msgpack.Decoder(list[Event])
_EVENTS_PER_SLICE = 4096


@dataclass(slots=True)
class _Cursor:
    """How far this replica has read one worker's log, and the state of any repair."""

    stamp: int = 0
    has_reached_end: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    announced: int = 0
    applied: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_STAMPS))
    overlooked: int = 0
    """A batch that another replica says we may lack, until that has been checked."""
    known_lost: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_STAMPS))
    warnings: list[Overlooked] = field(default_factory=list)
    """Repeats still to send. What empties Redis often breaks the others' subscriptions too."""
    asks_left: int = 0
    """Above 0 while batches are missing that another replica may yet make up for."""
    offer: Offered | None = None
    has_offer: asyncio.Event = field(default_factory=asyncio.Event)

    def has_missed(self, stamp: int) -> bool:
        is_forgotten = len(self.applied) == _REMEMBERED_STAMPS and stamp < self.applied[0]
        return bool(stamp) and stamp not in self.applied and not is_forgotten

    def lose(self, streams: Iterable[Stream], why: str) -> None:
        """Drop these ranks, and start asking the other replicas for their copy."""
        for stream in streams:
            stream.lose(why, time.monotonic())
        self.asks_left = _ASKS


class SharedPushes:
    """Owns this replica's place in each worker's push log, and notices every batch it misses."""

    def __init__(self, link: Link, log: PushLog, send: Callable[[Message], None]) -> None:
        self._link = link
        self._log = log
        self._send = send
        self._cursors: WeakKeyDictionary[Worker, _Cursor] = WeakKeyDictionary()
        self._wants: set[tuple[Worker, str]] = set()
        self._has_wants = asyncio.Event()
        self.on_repaired: Callable[[], None] = lambda: None

    async def push(
        self, worker: Worker, batch: Batch, seq: int | None, epoch: str | None
    ) -> Outcome:
        """Append the batch to the log, and then apply it. Raises `StoreDown`."""
        cursor = self._cursor(worker)
        rank = batch.rank or 0
        asked_at = time.monotonic()
        async with cursor.lock:
            # Pushes queued behind a failure share it, or each would wait out the timeout in turn.
            if self._link.error and self._link.failed_at > asked_at:
                raise StoreDown(self._link.error)
            if cursor.stamp < cursor.announced or cursor.overlooked:
                await self._read(worker, cursor, cursor.announced)
            for _ in range(_ATTEMPTS):
                # If Redis has lost its log, only the stamps order the replicas' batches.
                clock = int(1e6 * await self._link.read_clock())
                if worker.removed:
                    break
                stream = worker.streams.get(rank)
                # A repeat goes in empty: a reader that missed the original would take it for new.
                entry = LoggedBatch(rank, None, None, worker.log_positions[rank], [])
                if not (is_repeat := stream.has_applied(seq, epoch, time.monotonic())):
                    entry.seq, entry.epoch = seq, epoch
                    entry.events = await _encoded(batch, worker, stream)
                    if worker.removed:
                        break
                stamp = max(clock, cursor.stamp + 1, entry.previous + 1)
                # Keys need their parents, so the append fails unless we have seen all before it.
                later = await self._log.append(worker.identity, entry, stamp, after=cursor.stamp)
                if later is not None:
                    await self._read(worker, cursor, later)
                elif not worker.removed:
                    cursor.stamp = worker.log_positions[rank] = stamp
                    cursor.applied.append(stamp)
                    if is_repeat:
                        return stream.note_repeat()
                    return await stream.apply_in_slices(batch, seq, epoch)
        raise StoreDown("the worker was changed, or other replicas kept appending first")

    def read_through(self, worker: Worker) -> int:
        """The stamp up to which this replica has read the worker's log."""
        return self._cursor(worker).stamp

    def is_out_of_step(self, worker: Worker, head: int) -> bool:
        cursor = self._cursor(worker)
        is_busy = cursor.overlooked or cursor.asks_left or cursor.offer or cursor.lock.locked()
        return cursor.stamp != head or not cursor.has_reached_end or bool(is_busy)

    def repeat_warnings(self) -> None:
        for cursor in self._cursors.values():
            if cursor.warnings:
                self._send(cursor.warnings.pop())

    async def catch_up(self, worker: Worker, head: int) -> None:
        cursor = self._cursor(worker)
        async with cursor.lock:
            await self._read(worker, cursor, head)
        if head < cursor.stamp and not worker.removed:
            # If Redis has lost the head, a replica that is behind would have no way to tell.
            await self._log.raise_head(worker.identity, cursor.stamp)

    def note_head(self, worker: Worker, stamp: int) -> None:
        cursor = self._cursor(worker)
        cursor.announced = max(cursor.announced, stamp)

    def note_overlooked(self, worker: Worker, stamp: int) -> None:
        cursor = self._cursor(worker)
        if stamp not in cursor.applied and stamp not in cursor.known_lost:
            cursor.overlooked = stamp

    def note_want(self, worker: Worker, replica: str) -> None:
        self._wants.add((worker, replica))
        self._has_wants.set()

    def note_offer(self, worker: Worker, offer: Offered) -> None:
        cursor = self._cursor(worker)
        cursor.offer = offer if offer.names else None
        cursor.has_offer.set()

    async def serve_wants(self) -> None:
        await self._has_wants.wait()
        self._has_wants.clear()
        while self._wants:
            worker, replica = self._wants.pop()
            cursor = self._cursor(worker)
            if cursor.stamp and not (cursor.overlooked or cursor.asks_left or worker.followers):
                with suppress(StoreDown):
                    await handover.offer(self._link, worker, replica, self._send)

    def _cursor(self, worker: Worker) -> _Cursor:
        if worker not in self._cursors:
            self._cursors[worker] = _Cursor()
        return self._cursors[worker]

    async def _read(self, worker: Worker, cursor: _Cursor, head: int) -> None:
        """Apply the log up to `head`, and try to repair whatever turns out to be missing."""
        await self._read_log(worker, cursor, head)
        overlooked, cursor.overlooked = cursor.overlooked, 0
        if overlooked and overlooked not in cursor.applied:
            cursor.known_lost.append(overlooked)
            cursor.lose(worker.streams.by_rank.values(), _LEFT_UNREAD)
        if worker.followers:  # no index can be loaded while a socket's events are applied to it
            cursor.asks_left = 0
            cursor.offer = None
        if cursor.asks_left and not cursor.offer:
            cursor.has_offer.clear()
            if cursor.warnings:  # A replica that missed the warning would offer its gap as whole.
                self._send(cursor.warnings[-1])
            self._send(Wanted(worker.id, worker.identity))
            with suppress(TimeoutError):
                async with asyncio.timeout(_OFFER_SECONDS):
                    await cursor.has_offer.wait()
            cursor.asks_left -= 1
        if offer := cursor.offer:
            cursor.offer = None
            await self._take_offer(worker, cursor, offer)

    async def _take_offer(self, worker: Worker, cursor: _Cursor, offer: Offered) -> None:
        head, asks_left = cursor.stamp, cursor.asks_left
        cursor.asks_left = _ASKS  # a half-loaded index must not be offered on
        try:
            positions = await handover.take(self._link, worker, offer)
        except BadSnapshot:  # Redis lost this too, so ask again
            return
        except TooManyRanks:
            why = "it has more ranks than this replica has room for"
            cursor.lose(worker.streams.by_rank.values(), why)
            positions = []
        cursor.applied.extend(positions)
        cursor.stamp = min([head, *positions])
        cursor.asks_left = 0
        await self._read_log(worker, cursor, head)
        # If the offer lacked the same batches, only the remaining asks are made.
        cursor.asks_left = min(cursor.asks_left, asks_left)
        self.on_repaired()

    async def _read_log(self, worker: Worker, cursor: _Cursor, head: int) -> None:
        start = cursor.stamp
        last_by_rank: dict[int, int] = {}
        # The first read goes to the log's end whatever `head` says, since Redis may have lost that.
        while (cursor.stamp < head or not cursor.has_reached_end) and not worker.removed:
            page = await self._log.read(worker.identity, after=cursor.stamp)
            last_by_rank = page.last_by_rank
            if not cursor.has_reached_end:
                head = max([head, *last_by_rank.values()])
                cursor.has_reached_end = page.is_last
            for stamp, payload in page.entries:
                logged = await _decoded(payload)
                cursor.stamp = stamp
                if not worker.removed:
                    await self._apply(worker, cursor, logged)
                await asyncio.sleep(0)
            if not page.entries and cursor.stamp < head:
                cursor.stamp = head
                if worker.log_head < head and head not in last_by_rank.values():
                    cursor.lose(worker.streams.by_rank.values(), _LEFT_UNREAD)
        # No later entry shows that a rank's last batches were trimmed or evicted unread.
        for rank, last in last_by_rank.items():
            if max(start, worker.log_positions[rank]) < last <= cursor.stamp and not worker.removed:
                with suppress(TooManyRanks):
                    cursor.lose([worker.streams.get(rank)], _LEFT_UNREAD)

    async def _apply(
        self, worker: Worker, cursor: _Cursor, logged: tuple[LoggedBatch, list[Event]] | None
    ) -> None:
        now = time.monotonic()
        stream = None
        if logged:
            entry, events = logged
            with suppress(TooManyRanks):
                stream = worker.streams.get(entry.rank)
        if stream is None:
            for each in worker.streams.by_rank.values():
                each.lose("a batch in Redis could not be used", now)
            return
        position = worker.log_positions[entry.rank]
        if cursor.stamp <= position:  # the snapshot already has it
            return
        if entry.previous < position:  # its writer had not seen our last batch
            warning = Overlooked(worker.id, worker.identity, position)
            self._send(warning)
            cursor.warnings = [warning] * _WARNINGS
        if entry.previous > position or (
            entry.previous < position and cursor.has_missed(entry.previous)
        ):
            cursor.lose([stream], _LEFT_UNREAD)
            if entry.seq is not None:
                stream.last_seq = None
        elif lacks_known_keys(events, stream.rank):
            stream.note_gap("blocks were pushed to a replica that lacked their parent", now)
        if not cursor.applied and position:
            cursor.applied.append(position)  # it came from a snapshot
        cursor.applied.append(cursor.stamp)
        worker.log_positions[entry.rank] = cursor.stamp
        await stream.apply_in_slices(Batch(events), entry.seq, entry.epoch)


async def _encoded(batch: Batch, worker: Worker, stream: Stream) -> list[msgspec.Raw]:
    events: list[msgspec.Raw] = []
    for part in as_keys_in_slices(batch.events, stream.rank):
        if events or not part:
            await asyncio.sleep(0)
        if worker.removed:
            break
        events += [msgspec.Raw(msgspec.msgpack.encode(event)) for event in part]
    return events


async def _decoded(payload: bytes) -> tuple[LoggedBatch, list[Event]] | None:
    events: list[Event] = []
    try:
        entry = _logged_batches.decode(payload)
        for start in range(0, len(entry.events), _EVENTS_PER_SLICE):
            if start:
                await asyncio.sleep(0)
            part = entry.events[start : start + _EVENTS_PER_SLICE]
            events += _logged_events.decode(msgspec.msgpack.encode(part))
    except DECODE_ERRORS:
        return None
    return entry, events
