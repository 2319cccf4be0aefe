"""Pushed events, as a Redis Stream a worker, so that every replica applies them in one order."""

import asyncio
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct

from indexer.events.decode import DECODE_ERRORS
from indexer.events.model import Batch, Event, Outcome
from indexer.keyed import as_keys
from indexer.stream import TooManyRanks
from router.fleet.worker import Worker
from router.replicas.link import Link
from router.state.records import StoreDown, microseconds

_KEPT_BATCHES = 10_000
_KEPT_SECONDS = 24 * 3600
_BATCHES_PER_READ = 32
_ATTEMPTS = 20
_APPEND = """
local head = redis.call('HGET', KEYS[2], ARGV[1])
if head and tonumber(head) > tonumber(ARGV[2]) then return head end
redis.call('XADD', KEYS[1], 'MAXLEN', '~', ARGV[5], ARGV[3] .. '-0', 'batch', ARGV[4])
redis.call('EXPIRE', KEYS[1], ARGV[6])
redis.call('HSET', KEYS[2], ARGV[1], ARGV[3])
return false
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


_entries = msgspec.msgpack.Decoder(_Entry)


class SharedPushes:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._places: WeakKeyDictionary[Worker, _Place] = WeakKeyDictionary()

    async def push(
        self, worker: Worker, batch: Batch, seq: int | None, epoch: str | None
    ) -> Outcome:
        place, rank = self._places.setdefault(worker, _Place()), batch.rank or 0
        async with place.turn:
            for _ in range(_ATTEMPTS):
                if worker.removed:
                    break
                stream = worker.streams.get(rank)
                # Keys need their parents, so the append fails unless we have seen all before it.
                entry = _Entry(
                    rank, seq, epoch, stream.position[0], as_keys(batch.events, stream.rank)
                )
                stamp = max(microseconds(), place.stamp + 1, stream.position[0] + 1)
                head = await self._link.script(
                    _APPEND,
                    [f"events:{worker.identity}", "events"],
                    *(worker.identity, place.stamp, stamp, msgspec.msgpack.encode(entry)),
                    *(_KEPT_BATCHES, _KEPT_SECONDS),
                )
                if head is not None:
                    await self._read(worker, place, int(head))
                elif not worker.removed:
                    place.stamp, stream.position = stamp, (stamp, 0)
                    return stream.push(batch, seq, epoch, time.monotonic())
        raise StoreDown("the worker was changed, or other replicas kept appending first")

    async def heads(self) -> dict[str, int]:
        """Each worker's last stamp, by identity."""
        heads = await self._link.run(self._link.redis.hgetall(self._link.key("events")))
        return {identity.decode(): int(stamp) for identity, stamp in heads.items()}

    async def catch_up(self, worker: Worker, head: int) -> None:
        place = self._places.setdefault(worker, _Place())
        if place.stamp < head:
            async with place.turn:
                await self._read(worker, place, head)

    async def forget(self, identity: str) -> None:
        key = self._link.key
        await self._link.together(
            ("HDEL", key("events"), identity), ("UNLINK", key(f"events:{identity}"))
        )

    async def _read(self, worker: Worker, place: _Place, head: int) -> None:
        key = self._link.key(f"events:{worker.identity}")
        while place.stamp < head and not worker.removed:
            read = self._link.redis.xrange(key, f"{place.stamp + 1}-0", count=_BATCHES_PER_READ)
            entries = await self._link.run(read)
            for id, fields in entries:
                place.stamp = int(id.partition(b"-")[0])
                if not worker.removed:
                    _apply(worker, place.stamp, fields.get(b"batch", b""))
                await asyncio.sleep(0)
            if not entries:
                place.stamp = head
                if all(stream.position[0] < head for stream in worker.streams.by_rank.values()):
                    _lose_all(worker, "Redis no longer has its pushed batches")


def _lose_all(worker: Worker, why: str) -> None:
    for stream in worker.streams.by_rank.values():
        stream.lose(why, time.monotonic())


def _apply(worker: Worker, stamp: int, payload: bytes) -> None:
    try:
        entry = _entries.decode(payload)
        stream = worker.streams.get(entry.rank)
    except (TooManyRanks, *DECODE_ERRORS):
        _lose_all(worker, "a batch in Redis could not be used")
        return
    if stamp <= stream.position[0]:  # the snapshot already has it
        return
    now = time.monotonic()
    if entry.previous > stream.position[0]:
        stream.lose("some pushed batches left Redis before this replica read them", now)
        stream.last_seq = None
    stream.position = (stamp, 0)
    stream.push(Batch(entry.events), entry.seq, entry.epoch, now)
