"""Records and snapshots in Redis."""

import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable

import msgspec

from indexer import DECODE_ERRORS
from router.state.records import Record, StoreDown, decode_record
from router.state.replicas.link import EVEN_WHEN_FULL, Link

log = logging.getLogger(__name__)
_UNFINISHED_SECONDS = 300
# The version is a random mark, not a count: an emptied Redis must not repeat one.
_PUT = """
local old = redis.call('HGET', KEYS[1], ARGV[1])
local stamp = old and tonumber(string.match(old, '"stamp":(%d+)'))
if stamp and stamp > tonumber(ARGV[3]) then return false end
local count = redis.call('HLEN', KEYS[1])
local added = redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
return {redis.call('GETSET', KEYS[2], ARGV[4]) or '', count, added}
"""
_VERSION = "return {redis.call('GET', KEYS[2]) or '', redis.call('HLEN', KEYS[1])}"
_KEEP_UNREADABLE = f"{EVEN_WHEN_FULL} redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])"
_RECORD_KEYS = ["records", "records:version"]
_DROP = """
if redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2] then redis.call('HDEL', KEYS[1], ARGV[1]) end
"""
_PUBLISH_SNAPSHOT = """
if redis.call('LLEN', KEYS[1]) ~= tonumber(ARGV[2]) then return 0 end
redis.call('RENAME', KEYS[1], KEYS[2])
redis.call('PERSIST', KEYS[2])
redis.call('HSET', KEYS[3], ARGV[1], ARGV[3])
return 1
"""
# A snapshot whose list Redis has evicted is struck from the hash of versions.
_SNAPSHOT_VERSIONS = """
local listed, found = redis.call('HGETALL', KEYS[1]), {}
for at = 1, #listed, 2 do
  if redis.call('EXISTS', KEYS[2] .. listed[at]) == 1 then
    found[#found + 1] = {listed[at], listed[at + 1]}
  else
    redis.pcall('HDEL', KEYS[1], listed[at])
  end
end
return found
"""
_DELETE_SNAPSHOT = "redis.call('HDEL', KEYS[1], ARGV[1]) redis.call('UNLINK', KEYS[2])"


class RedisStore:
    """Owns the Redis keys of records and snapshots, and notices when Redis has lost some."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._redis = link.redis
        # The count is part of the version, because Redis may evict the records and keep the mark.
        self._version: tuple[bytes, int] | None = None
        self._snapshot_versions: dict[str, bytes] = {}
        self.set_aside_notes: list[str] = []

    async def changes(self) -> list[Record] | None:
        link = self._link
        version = tuple(await link.script(_VERSION, _RECORD_KEYS))
        if version == self._version:
            return None
        records = []
        for key, raw in (await link.run(self._redis.hgetall(link.key("records")))).items():
            try:
                records.append(decode_record(raw))
            except (ValueError, *DECODE_ERRORS) as error:
                await self._keep_unreadable(key, raw, str(error))
        self._version = version
        return records

    async def put(self, record: Record, replaces: int) -> bool:
        mark = secrets.token_hex(8).encode()
        # Operators must be able to drain and delete while Redis is full. Prefixes can be large.
        is_small = record.kind == "worker" or record.fields is None
        answer = await self._link.script_with_deadline(
            EVEN_WHEN_FULL + _PUT if is_small else _PUT,
            _RECORD_KEYS,
            *(record.key, msgspec.json.encode(record), replaces, mark),
        )
        if answer is None:
            self._version = None
            return False
        old_mark, count, added = answer
        self._version = (mark, count + added) if (old_mark, count) == self._version else None
        return True

    async def drop(self, record: Record) -> None:
        await self._link.script(_DROP, ["records"], record.key, msgspec.json.encode(record))

    async def may_write_snapshots(self) -> bool:
        return await self._link.try_to_lead()

    async def snapshot_names(self) -> set[str]:
        return set(await self._list_snapshots())

    async def lost_snapshots(self) -> list[str]:
        """Name, once each, the snapshots that are no longer as this replica wrote or read them."""
        before = dict(self._snapshot_versions)
        stored = await self._list_snapshots()
        known = self._snapshot_versions
        lost = [name for name in before if known.get(name) == before[name] != stored.get(name)]
        for name in lost:
            del known[name]
        return lost

    async def read_snapshot(self, name: str) -> AsyncIterator[bytes]:
        """Read one version whole before yielding it, since the leader may replace it meanwhile."""
        link = self._link
        key = link.key(f"snapshot:{name}")
        for _ in range(3):
            version = await link.run(self._redis.hget(link.key("snapshots"), name))
            chunks: list[bytes] = []
            while more := await link.run(self._redis.lrange(key, len(chunks), len(chunks) + 3)):
                chunks += more
            if version and version == await link.run(self._redis.hget(link.key("snapshots"), name)):
                self._snapshot_versions[name] = version
                for chunk in chunks:
                    yield chunk
                return
        raise StoreDown("the snapshot kept changing")

    async def write_snapshot(self, name: str, chunks: Iterable[bytes]) -> int:
        version = secrets.token_hex(8)
        part = f"snapshot-part:{version}"
        sizes = await self._link.write_list(part, chunks, _UNFINISHED_SECONDS)
        self._snapshot_versions.pop(name, None)
        keys = [part, f"snapshot:{name}", "snapshots"]
        if not await self._link.script(_PUBLISH_SNAPSHOT, keys, name, len(sizes), version):
            raise StoreDown("Redis lost part of a snapshot")
        self._snapshot_versions[name] = version.encode()
        return sum(sizes)

    async def set_snapshot_aside(self, name: str) -> str:
        key = self._link.key(f"snapshot:{name}")
        aside = f"{key}:{time.time_ns()}:bad"
        if await self._link.run(self._redis.exists(key)):  # another replica may have been first
            await self._link.run(self._redis.rename(key, aside))
        await self._link.run(self._redis.hdel(self._link.key("snapshots"), name))
        return f"the Redis key {aside}"

    async def delete_snapshot(self, name: str) -> None:
        self._snapshot_versions.pop(name, None)
        await self._link.script(_DELETE_SNAPSHOT, ["snapshots", f"snapshot:{name}"], name)

    async def _list_snapshots(self) -> dict[str, bytes]:
        found = await self._link.script(_SNAPSHOT_VERSIONS, ["snapshots", "snapshot:"])
        return {name.decode(errors="replace"): version for name, version in found}

    async def _keep_unreadable(self, key: bytes, raw: bytes, why: str) -> None:
        """Leave the record for a newer release, and keep a copy that no registration replaces."""
        await self._link.script(_KEEP_UNREADABLE, ["records:bad"], key, raw)
        aside = self._link.key("records:bad")
        note = f"The registration {key!r} cannot be read ({why}). A copy is in the hash {aside}."
        if note not in self.set_aside_notes and len(self.set_aside_notes) < 100:
            self.set_aside_notes.append(note)
            log.error("%s", note)
