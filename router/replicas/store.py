"""Records and snapshots in Redis."""

import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable

import msgspec

from indexer.events.decode import DECODE_ERRORS
from router.replicas.link import Link
from router.state.records import FORMAT, Record, StoreDown

log = logging.getLogger(__name__)
_UNFINISHED_SECONDS = 300
# The version is a random mark, not a count: an emptied Redis must not repeat one.
_PUT = """
local old = redis.call('HGET', KEYS[1], ARGV[1])
local stamp = old and tonumber(string.match(old, '"stamp":(%d+)'))
if stamp and stamp > tonumber(ARGV[3]) then return false end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
return redis.call('GETSET', KEYS[2], ARGV[4]) or ''
"""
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


class RedisStore:
    def __init__(self, link: Link) -> None:
        self._link, self._redis = link, link.redis
        self._version: bytes | None = None
        self.set_aside_notes: list[str] = []

    async def changes(self) -> list[Record] | None:
        link = self._link
        version = await link.run(self._redis.get(link.key("records:version"))) or b""
        if version == self._version:
            return None
        records = []
        for key, raw in (await link.run(self._redis.hgetall(link.key("records")))).items():
            try:
                record = msgspec.json.decode(raw, type=Record)
                if record.format != FORMAT:
                    raise ValueError(f"its format is {record.format}; this release reads {FORMAT}")
                records.append(record)
            except (ValueError, *DECODE_ERRORS) as error:
                await self._keep_unreadable(key, raw, str(error))
        self._version = version
        return records

    async def put(self, record: Record, replaces: int) -> bool:
        version, encoded = secrets.token_hex(8).encode(), msgspec.json.encode(record)
        before = await self._link.prompt_script(
            _PUT, ["records", "records:version"], record.key, encoded, replaces, version
        )
        self._version = version if before is not None and before == self._version else None
        return before is not None

    async def drop(self, record: Record) -> None:
        await self._link.script(_DROP, ["records"], record.key, msgspec.json.encode(record))

    async def may_write_snapshots(self) -> bool:
        return await self._link.try_to_lead()

    async def snapshot_names(self) -> set[str]:
        names = await self._link.run(self._redis.hkeys(self._link.key("snapshots")))
        return {name.decode(errors="replace") for name in names}

    async def read_snapshot(self, name: str) -> AsyncIterator[bytes]:
        """Starts from one version and holds it whole, since the leader may replace it meanwhile."""
        link, key = self._link, self._link.key(f"snapshot:{name}")
        for _ in range(3):
            version = await link.run(self._redis.hget(link.key("snapshots"), name))
            chunks: list[bytes] = []
            while more := await link.run(self._redis.lrange(key, len(chunks), len(chunks) + 3)):
                chunks += more
            if version and version == await link.run(self._redis.hget(link.key("snapshots"), name)):
                for chunk in chunks:
                    yield chunk
                return
        raise StoreDown("the snapshot kept changing")

    async def write_snapshot(self, name: str, chunks: Iterable[bytes]) -> int:
        link, version, sizes = self._link, secrets.token_hex(8), []
        part = f"snapshot-part:{version}"
        for chunk in chunks:
            key = link.key(part)
            await link.together(("RPUSH", key, chunk), ("EXPIRE", key, _UNFINISHED_SECONDS))
            sizes.append(len(chunk))
        keys = [part, f"snapshot:{name}", "snapshots"]
        if not await link.script(_PUBLISH_SNAPSHOT, keys, name, len(sizes), version):
            raise StoreDown("Redis lost part of a snapshot")
        return sum(sizes)

    async def set_snapshot_aside(self, name: str) -> str:
        key = self._link.key(f"snapshot:{name}")
        aside = f"{key}:{time.time_ns()}:bad"
        if await self._link.run(self._redis.exists(key)):  # another replica may have been first
            await self._link.run(self._redis.rename(key, aside))
        await self._link.run(self._redis.hdel(self._link.key("snapshots"), name))
        return f"the Redis key {aside}"

    async def delete_snapshot(self, name: str) -> None:
        key = self._link.key
        await self._link.together(
            ("HDEL", key("snapshots"), name), ("UNLINK", key(f"snapshot:{name}"))
        )

    async def _keep_unreadable(self, key: bytes, raw: bytes, why: str) -> None:
        """It stays where it is, for a newer release; the copy survives a later registration."""
        aside = self._link.key("records:bad")
        await self._link.run(self._redis.hset(aside, key, raw))
        note = f"The registration {key!r} cannot be read ({why}). A copy is in the hash {aside}."
        if note not in self.set_aside_notes and len(self.set_aside_notes) < 100:
            self.set_aside_notes.append(note)
            log.error("%s", note)
