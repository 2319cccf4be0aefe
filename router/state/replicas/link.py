"""The connection to Redis, and which replica leads."""

import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from redis import RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError

from router.errors import CannotStart
from router.state.records import StoreDown

log = logging.getLogger(__name__)
REDIS_ERRORS = (RedisError, OSError, TimeoutError)
Argument = bytes | str | int
_TIMEOUT_SECONDS = 2.0
_LEAD_SECONDS = 4.0
_CLOCK_SECONDS = 1.0
_FULL_SECONDS = 5.0
_DENIED_SECONDS = 10.0  # Longer than the pause before a denied command is tried again.
# Errors are told by their words, because Redis 6 hides the code of one raised in a script.
_FULL_WORDS = "command not allowed when used memory"
_DEMOTED_WORDS = ("against a read only replica", "Link with MASTER is down")
_DENIED_WORDS = ("user executing the script", "ACL failure", "unknown command", "Unknown Redis com")

EVEN_WHEN_FULL = "redis.call('DEL', KEYS[1] .. ':nothing')\n"
"""Opens a script that writes little. A full Redis lets a script finish once it has deleted."""
_LEAD = f"""{EVEN_WHEN_FULL}
local leader = redis.call('GET', KEYS[1])
if leader and leader ~= ARGV[1] then return 0 end
if ARGV[2] == '0' then redis.call('DEL', KEYS[1]) return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
local asked = redis.call('DEL', KEYS[2]) == 1
return (leader and not asked) and 1 or 2
"""
_LEADS_AND_MUST_SAVE = 2
_ASK_FOR_SAVES = f"{EVEN_WHEN_FULL} redis.call('SET', KEYS[1], '', 'EX', 60)"
_APPEND_CHUNK = "redis.call('RPUSH', KEYS[1], ARGV[1]) redis.call('EXPIRE', KEYS[1], ARGV[2])"
_UNLESS_LATE = """
local now = redis.call('TIME')
if now[1] + now[2] / 1e6 > tonumber(ARGV[#ARGV]) then
  return redis.error_reply('it took the command too late')
end
"""


def _new_pool(url: str) -> BlockingConnectionPool:
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=32,
            timeout=_TIMEOUT_SECONDS,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        pool.make_connection()  # type: ignore[no-untyped-call]  # rejects unknown options
    except (ValueError, TypeError, RedisError):
        # The library's own message can quote the password.
        raise CannotStart(
            "--redis-url cannot be read. Write redis://[:PASSWORD@]HOST:PORT[/DB], or "
            "rediss:// for TLS, and percent-encode the password."
        ) from None
    return pool


def _is_denial(error: BaseException) -> bool:
    """Whether Redis works, but keeps a command, key or channel from this user."""
    is_worded_so = any(words in str(error) for words in _DENIED_WORDS)
    return isinstance(error, NoPermissionError) or is_worded_so


class Link:
    """Owns the connections to Redis, what is wrong with it, and this replica's lease as leader."""

    def __init__(self, url: str, prefix: str, replica: str) -> None:
        self.redis: Redis = Redis.from_pool(_new_pool(url))
        self.replica = replica
        self._prefix = prefix
        self.error: str | None = None
        self.failures = 0
        self.failed_at = -math.inf
        self.full_at = -math.inf
        self.reconnects = 0
        self.on_saves_due: Callable[[], None] = lambda: None
        """Called on a replica that has just become the leader, or has been asked for snapshots."""
        self._denial = ""
        self._denied_at = -math.inf
        self._refuses_writes = False
        self._leads_until = 0.0
        self._clock_offset = 0.0
        self._clock_read_at = -math.inf

    def key(self, name: str) -> str:
        return f"{self._prefix}:{name}"

    @property
    def leads(self) -> bool:
        return time.monotonic() < self._leads_until

    @property
    def is_full(self) -> bool:
        return time.monotonic() - self.full_at < _FULL_SECONDS

    @property
    def denial(self) -> str | None:
        """What Redis has lately forbidden. It outlasts the successes of other commands."""
        return self._denial if time.monotonic() - self._denied_at < _DENIED_SECONDS else None

    async def run(self, command: Awaitable[Any] | Any) -> Any:
        """Await a command. Any failure of Redis is noted, and raised as `StoreDown`."""
        try:
            result = await command
        except REDIS_ERRORS as error:
            if any(words in str(error) for words in _DEMOTED_WORDS):
                await self._reconnect()
            raise self.failed(error) from None
        if self.error and not self._refuses_writes:
            log.info("Redis is back")
            self.error = None
        return result

    async def script(self, source: str, keys: list[str], *arguments: Argument) -> Any:
        return await self.run(self.redis.eval(source, len(keys), *map(self.key, keys), *arguments))

    async def script_with_deadline(self, source: str, keys: list[str], *arguments: Argument) -> Any:
        """Run a script that Redis rejects if it starts after our timeout, as after a stall."""
        deadline = await self.clock() + _TIMEOUT_SECONDS
        return await self.script(_UNLESS_LATE + source, keys, *arguments, f"{deadline:.3f}")

    async def clock(self) -> float:
        """Redis's time in seconds. It lags by as long as the last reading took to arrive."""
        if self.error or time.monotonic() - self._clock_read_at > _CLOCK_SECONDS:
            await self.read_clock()
        return time.monotonic() + self._clock_offset

    async def read_clock(self) -> float:
        """Redis's own time, on which replicas agree even if their own clocks do not."""
        seconds, microseconds = await self.run(self.redis.time())
        self._clock_read_at = time.monotonic()
        now: float = seconds + microseconds / 1e6
        self._clock_offset = now - self._clock_read_at
        return now

    async def write_list(self, name: str, chunks: Iterable[bytes], seconds: int) -> list[int]:
        """Write a list that expires, and return its chunks' sizes."""
        sizes = []
        try:
            for chunk in chunks:
                await self.script(_APPEND_CHUNK, [name], chunk, seconds)
                sizes.append(len(chunk))
        except StoreDown:
            if self.is_full:  # the part that fitted would keep Redis full until it expired
                await self.run(self.redis.delete(self.key(name)))
            raise
        return sizes

    async def check_writable(self) -> None:
        """Try what a write needs, since a Redis that would refuse one still answers reads."""

        async def write() -> None:
            self._refuses_writes = False
            try:
                await self.redis.set(self.key("writable"), "", ex=5)
            except ResponseError as error:
                self._refuses_writes = not (_FULL_WORDS in str(error) or _is_denial(error))
                raise

        with suppress(StoreDown):
            await self.run(write())
            await self.clock()

    def failed(self, error: BaseException) -> StoreDown:
        self.failures += 1
        if _FULL_WORDS in str(error):
            if not self.is_full:
                log.warning("Redis is full. Pushed batches that were applied are trimmed from it")
            self.full_at = time.monotonic()
            return StoreDown("Redis is full (it has reached its maxmemory)")
        if _is_denial(error):
            why = f"Redis denies this user something that it needs ({str(error).rstrip('.')})"
            if not self.denial:
                log.warning("%s. Routing goes on from memory", why)
            self._denial, self._denied_at = why, time.monotonic()
            return StoreDown(why)
        why = f"Redis failed ({str(error).rstrip('.') or type(error).__name__})"
        if self.error is None:
            log.warning("%s. Routing goes on from memory", why)
        self.error = why
        self.failed_at = time.monotonic()
        return StoreDown(why)

    async def try_to_lead(self) -> bool:
        asked_at = time.monotonic()
        answer = await self._lease(_LEAD_SECONDS)
        self._leads_until = asked_at + _LEAD_SECONDS if answer else 0.0
        if answer == _LEADS_AND_MUST_SAVE:
            self.on_saves_due()
        return bool(answer)

    async def resign(self) -> None:
        self._leads_until = 0.0
        await self._lease(0)

    async def ask_leader_to_save(self) -> None:
        await self.script(_ASK_FOR_SAVES, ["saves-due"])

    async def _lease(self, seconds: float) -> int:
        keys = ["leader", "saves-due"]
        return int(await self.script(_LEAD, keys, self.replica, int(1000 * seconds)))

    async def _reconnect(self) -> None:
        """Dial the address anew: after a failover, open connections still reach the old primary."""
        self.reconnects += 1
        pool = self.redis.connection_pool
        await pool.update_active_connections_for_reconnect()  # type: ignore[no-untyped-call]
        with suppress(*REDIS_ERRORS):
            await pool.disconnect(inuse_connections=False)
