"""Pushed batches in Redis: a stream for each worker, whose entry ids are stamps in microseconds."""

from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from router.state.replicas.link import EVEN_WHEN_FULL, Link

_KEPT_BATCHES = 10_000
_KEPT_SECONDS = 24 * 3600
_BATCHES_PER_READ = 32
_BATCHES_PER_TRIM = 64
_APPEND = """
local head = redis.call('HGET', KEYS[2], ARGV[1])
for _, stamp in ipairs(head and {head} or redis.call('HVALS', KEYS[3])) do
  if tonumber(stamp) > tonumber(ARGV[2]) then return stamp end
end
redis.call('XADD', KEYS[1], 'MAXLEN', '~', ARGV[5], ARGV[3] .. '-0', 'batch', ARGV[4])
redis.call('HSET', KEYS[2], ARGV[1], ARGV[3])
redis.call('HSET', KEYS[3], ARGV[7], ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[6])
redis.call('EXPIRE', KEYS[3], ARGV[6])
return false
"""
_RAISE_HEAD = f"""{EVEN_WHEN_FULL}
local head = redis.call('HGET', KEYS[1], ARGV[1])
if not head or tonumber(head) < tonumber(ARGV[2]) then
  redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
end
"""
# The entries are counted, because XTRIM takes an id only from Redis 6.2 on.
_TRIM = """
local count = #redis.call('XRANGE', KEYS[1], '-', ARGV[1], 'COUNT', ARGV[2])
if count > 0 then redis.call('XTRIM', KEYS[1], 'MAXLEN', redis.call('XLEN', KEYS[1]) - count) end
return count
"""
_DELETE = "redis.call('HDEL', KEYS[2], ARGV[1]) redis.call('UNLINK', KEYS[1], KEYS[3])"


class LoggedBatch(Struct):
    rank: int
    seq: int | None
    epoch: str | None
    previous: int
    """The stamp of this rank's batch before, by which a reader sees that it has missed some."""
    events: list[Raw]
    """Each is an encoded `Event`, so that a large batch can be read and written in slices."""


class LogPage(NamedTuple):
    entries: list[tuple[int, bytes]]
    """Stamps, each with its encoded `LoggedBatch`."""
    last_by_rank: dict[int, int]
    """Each rank's last stamp, which outlasts the trimming of its entry."""
    is_last: bool


def _keys(identity: str) -> list[str]:
    return [f"events:{identity}", "events", f"ranks:{identity}"]


class PushLog:
    """Owns the Redis keys of pushed batches. Workers are named by their identity."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def append(self, identity: str, batch: LoggedBatch, stamp: int, after: int) -> int | None:
        """Append only if no entry is later than `after`. Otherwise return a later one's stamp."""
        later = await self._link.script_with_deadline(
            _APPEND,
            _keys(identity),
            *(identity, after, stamp, msgspec.msgpack.encode(batch)),
            *(_KEPT_BATCHES, _KEPT_SECONDS, batch.rank),
        )
        return None if later is None else int(later)

    async def read(self, identity: str, after: int) -> LogPage:
        stream, _, ranks = map(self._link.key, _keys(identity))
        pipeline = self._link.redis.pipeline(transaction=False)
        pipeline.hgetall(ranks)
        pipeline.xrange(stream, f"{after + 1}-0", count=_BATCHES_PER_READ)
        last_by_rank, entries = await self._link.run(pipeline.execute())
        return LogPage(
            [(int(id.partition(b"-")[0]), fields.get(b"batch", b"")) for id, fields in entries],
            {int(rank): int(stamp) for rank, stamp in last_by_rank.items()},
            len(entries) < _BATCHES_PER_READ,
        )

    async def heads(self) -> dict[str, int]:
        """Each worker's last stamp."""
        heads = await self._link.run(self._link.redis.hgetall(self._link.key("events")))
        return {identity.decode(): int(stamp) for identity, stamp in heads.items()}

    async def raise_head(self, identity: str, stamp: int) -> None:
        await self._link.script(_RAISE_HEAD, ["events"], identity, stamp)

    async def trim(self, identity: str, through: int) -> int:
        """Delete the entries up to a stamp, in steps that do not stall Redis. Return how many."""
        total, count = 0, _BATCHES_PER_TRIM
        while count == _BATCHES_PER_TRIM:
            count = await self._link.script(_TRIM, _keys(identity), through, _BATCHES_PER_TRIM)
            total += count
        return total

    async def delete(self, identity: str) -> None:
        await self._link.script(_DELETE, _keys(identity), identity)
