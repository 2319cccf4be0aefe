"""Pushed events, as a Redis Stream a worker, so that every replica applies them in one order."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct

from indexer.events.decode import DECODE_ERRORS
from indexer.events.model import Batch, Event, Outcome
from indexer.ingest.keyed import as_keys
from indexer.ingest.snapshot import BadSnapshot
from indexer.ingest.stream import TooManyRanks
from router.fleet.worker import Worker
from router.replicas import handover
from router.replicas.link import Link
from router.replicas.messages import Message, Overlooked, Wanted
from router.state.records import StoreDown, microseconds

_KEPT_BATCHES = 10_000
_KEPT_SECONDS = 24 * 3600
_BATCHES_PER_READ = 32
_ATTEMPTS = 20
_ASKS = 5
_REMEMBERED_STAMPS = 64
_OFFER_SECONDS = 0.5
_APPEND = """
local head = redis.call('HGET', KEYS[2], ARGV[1])
if head and tonumber(head) > tonumber(ARGV[2]) then return head end
redis.call('XADD', KEYS[1], 'MAXLEN', '~', ARGV[5], ARGV[3] .. '-0', 'batch', ARGV[4])
redis.call('EXPIRE', KEYS[1], ARGV[6])
redis.call('HSET', KEYS[2], ARGV[1], ARGV[3])
return false
"""
_RAISE_HEAD = """
local head = redis.call('HGET', KEYS[1], ARGV[1])
if not head or tonumber(head) < tonumber(ARGV[2]) then
  redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
end
"""


class _Entry(Struct):
    rank: int
    seq: int | None
    epoch: str | None
    previous: int
    """The stamp of this rank's batch before, by which a reader sees that it has missed some."""
    events: list[Event]


@dataclass(slots=True)
class _Place:
    stamp: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    announced: int = 0
    applied: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_STAMPS))
    overlooked: int = 0
    asks_left: int = 0
    """Above 0 while batches are missing that another replica may yet make up for."""
    offer: dict[int, str] = field(default_factory=dict)
    has_offer: asyncio.Event = field(default_factory=asyncio.Event)


_entries = msgspec.msgpack.Decoder(_Entry)


class SharedPushes:
    def __init__(self, link: Link, send: Callable[[Message], None]) -> None:
        self._link, self._send = link, send
        self._places: WeakKeyDictionary[Worker, _Place] = WeakKeyDictionary()
        self._wants: set[tuple[Worker, str]] = set()
        self._has_wants = asyncio.Event()
        self.on_mended: Callable[[], None] = lambda: None

    async def push(
        self, worker: Worker, batch: Batch, seq: int | None, epoch: str | None
    ) -> Outcome:
        link, place, rank = self._link, self._place(worker), batch.rank or 0
        asked_at = time.monotonic()
        async with place.turn:
            if link.error and link.failed_at > asked_at:  # or each waits out the timeout in turn
                raise StoreDown(link.error)
            if place.stamp < place.announced or place.overlooked:  # Redis may have forgotten
                await self._read(worker, place, place.announced)
            for _ in range(_ATTEMPTS):
                if worker.removed:
                    break
                stream = worker.streams.get(rank)
                # A repeat goes in empty: a reader that missed the original would take it for new.
                entry = _Entry(rank, None, None, stream.position[0], [])
                if not (is_repeat := stream.has_applied(seq, epoch, time.monotonic())):
                    entry.seq, entry.epoch = seq, epoch
                    entry.events = as_keys(batch.events, stream.rank)
                stamp = max(microseconds(), place.stamp + 1, stream.position[0] + 1)
                # Keys need their parents, so the append fails unless we have seen all before it.
                head = await link.prompt_script(
                    _APPEND,
                    [f"events:{worker.identity}", "events"],
                    *(worker.identity, place.stamp, stamp, msgspec.msgpack.encode(entry)),
                    *(_KEPT_BATCHES, _KEPT_SECONDS),
                )
                if head is not None:
                    await self._read(worker, place, int(head))
                elif not worker.removed:
                    place.stamp, stream.position = stamp, (stamp, 0)
                    place.applied.append(stamp)
                    if is_repeat:
                        return stream.note_repeat()
                    return stream.push(batch, seq, epoch, time.monotonic())
        raise StoreDown("the worker was changed, or other replicas kept appending first")

    async def heads(self) -> dict[str, int]:
        """Each worker's last stamp, by identity."""
        heads = await self._link.run(self._link.redis.hgetall(self._link.key("events")))
        return {identity.decode(): int(stamp) for identity, stamp in heads.items()}

    def is_out_of_step(self, worker: Worker, head: int) -> bool:
        place = self._place(worker)
        is_mending = place.overlooked or place.asks_left or place.offer or place.turn.locked()
        return place.stamp != head or bool(is_mending)

    async def catch_up(self, worker: Worker, head: int) -> None:
        link, place = self._link, self._place(worker)
        async with place.turn:
            await self._read(worker, place, head)
        if head < place.stamp and not worker.removed:
            # If Redis has lost it, a replica that is behind would have no way to tell.
            await link.script(_RAISE_HEAD, ["events"], worker.identity, place.stamp)

    async def forget(self, identity: str) -> None:
        key = self._link.key
        await self._link.together(
            ("HDEL", key("events"), identity), ("UNLINK", key(f"events:{identity}"))
        )

    def note_head(self, worker: Worker, stamp: int) -> None:
        place = self._place(worker)
        place.announced = max(place.announced, stamp)

    def note_overlooked(self, worker: Worker, stamp: int) -> None:
        place = self._place(worker)
        if stamp not in place.applied:
            place.overlooked = stamp

    def note_want(self, worker: Worker, replica: str) -> None:
        self._wants.add((worker, replica))
        self._has_wants.set()

    def note_offer(self, worker: Worker, names: dict[int, str]) -> None:
        place = self._place(worker)
        place.offer = names
        place.has_offer.set()

    async def serve_wants(self) -> None:
        await self._has_wants.wait()
        self._has_wants.clear()
        while self._wants:
            worker, replica = self._wants.pop()
            place = self._place(worker)
            if place.stamp and not (place.overlooked or place.asks_left or worker.followers):
                with suppress(StoreDown):
                    await handover.offer(self._link, worker, replica, self._send)

    def _place(self, worker: Worker) -> _Place:
        if worker not in self._places:
            self._places[worker] = _Place()
        return self._places[worker]

    async def _read(self, worker: Worker, place: _Place, head: int) -> None:
        await self._read_stream(worker, place, head)
        overlooked, place.overlooked = place.overlooked, 0
        if overlooked and overlooked not in place.applied:
            _lose_all(worker, "a pushed batch left Redis before this replica read it")
            place.asks_left = _ASKS
        if worker.followers:  # no index can be loaded while a socket's events are applied to it
            place.asks_left, place.offer = 0, {}
        if place.asks_left and not place.offer:
            place.has_offer.clear()
            self._send(Wanted(worker.id, worker.identity))
            with suppress(TimeoutError):
                async with asyncio.timeout(_OFFER_SECONDS):
                    await place.has_offer.wait()
            place.asks_left -= 1
        if place.offer:
            await self._take_offer(worker, place)

    async def _take_offer(self, worker: Worker, place: _Place) -> None:
        names, place.offer, place.asks_left = place.offer, {}, _ASKS
        head = place.stamp
        try:
            for rank, name in names.items():
                snapshot = await handover.collect(self._link, name)
                if worker.removed or worker.followers:
                    break
                stream = worker.streams.get(rank)
                for _ in snapshot.load_into(stream):
                    await asyncio.sleep(0)
                if stream.position != snapshot.header.position:  # dropped or shed meanwhile
                    break
                place.applied.append(stream.position[0])
                stream.lost, place.stamp = None, min(place.stamp, stream.position[0])
        except BadSnapshot:  # Redis lost this too, so ask again
            return
        except TooManyRanks:
            _lose_all(worker, "it has more ranks than this replica has room for")
        place.asks_left = 0
        await self._read_stream(worker, place, head)
        self.on_mended()

    async def _read_stream(self, worker: Worker, place: _Place, head: int) -> None:
        key = self._link.key(f"events:{worker.identity}")
        while place.stamp < head and not worker.removed:
            read = self._link.redis.xrange(key, f"{place.stamp + 1}-0", count=_BATCHES_PER_READ)
            entries = await self._link.run(read)
            for id, fields in entries:
                place.stamp = int(id.partition(b"-")[0])
                if not worker.removed:
                    self._apply(worker, place, fields.get(b"batch", b""))
                await asyncio.sleep(0)
            if not entries:
                place.stamp = head
                if all(stream.position[0] < head for stream in worker.streams.by_rank.values()):
                    _lose_all(worker, "Redis no longer has its pushed batches")
                    place.asks_left = _ASKS

    def _apply(self, worker: Worker, place: _Place, payload: bytes) -> None:
        try:
            entry = _entries.decode(payload)
            stream = worker.streams.get(entry.rank)
        except (TooManyRanks, *DECODE_ERRORS):
            _lose_all(worker, "a batch in Redis could not be used")
            return
        if place.stamp <= stream.position[0]:  # the snapshot already has it
            return
        now = time.monotonic()
        if entry.previous > stream.position[0]:
            stream.lose("some pushed batches left Redis before this replica read them", now)
            place.asks_left = _ASKS
            if entry.seq is not None:
                stream.last_seq = None
        elif entry.previous < stream.position[0]:
            self._send(Overlooked(worker.id, worker.identity, stream.position[0]))
        place.applied.append(place.stamp)
        stream.position = (place.stamp, 0)
        stream.apply_pushed(Batch(entry.events), entry.seq, entry.epoch, now)


def _lose_all(worker: Worker, why: str) -> None:
    for stream in worker.streams.by_rank.values():
        stream.lose(why, time.monotonic())
