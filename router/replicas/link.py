"""The connection to Redis, and which replica leads."""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from router.core.errors import CannotStart
from router.state.records import StoreDown

log = logging.getLogger(__name__)
REDIS_ERRORS = (RedisError, OSError, TimeoutError)
_TIMEOUT_SECONDS = 2.0
_LEAD_SECONDS = 4.0
_CLOCK_SECONDS = 1.0
_LEAD = """
local leader = redis.call('GET', KEYS[1])
if leader and leader ~= ARGV[1] then return 0 end
if ARGV[2] == '0' then redis.call('DEL', KEYS[1]) return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return leader and 1 or 2
"""
_NEWLY_WON = 2
_UNLESS_LATE = """
local now = redis.call('TIME')
if now[1] + now[2] / 1e6 > tonumber(ARGV[#ARGV]) then
  return redis.error_reply('it took the command too late')
end
"""


class Link:
    def __init__(self, url: str, prefix: str, replica: str) -> None:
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
        self.redis: Redis = Redis.from_pool(pool)
        self.replica, self._prefix = replica, prefix
        self.error: str | None = None
        self.failures = 0
        self.failed_at = -math.inf
        self.on_lead_won: Callable[[], None] = lambda: None
        self._leads_until = 0.0
        self._clock_offset, self._clock_read_at = 0.0, -math.inf

    def key(self, name: str) -> str:
        return f"{self._prefix}:{name}"

    @property
    def leads(self) -> bool:
        return time.monotonic() < self._leads_until

    async def run(self, command: Awaitable[Any] | Any) -> Any:
        try:
            result = await command
        except REDIS_ERRORS as error:
            raise self.failed(error) from None
        if self.error:
            log.info("Redis is back")
            self.error = None
        return result

    async def script(self, source: str, keys: list[str], *arguments: bytes | str | int) -> Any:
        return await self.run(self.redis.eval(source, len(keys), *map(self.key, keys), *arguments))

    async def prompt_script(
        self, source: str, keys: list[str], *arguments: bytes | str | int
    ) -> Any:
        """A stalled Redis runs what it was sent once it wakes. This it drops, if we gave up."""
        if self.error or time.monotonic() - self._clock_read_at > _CLOCK_SECONDS:
            seconds, microseconds = await self.run(self.redis.time())
            self._clock_read_at = time.monotonic()
            self._clock_offset = seconds + microseconds / 1e6 - self._clock_read_at
        deadline = time.monotonic() + self._clock_offset + _TIMEOUT_SECONDS
        return await self.script(_UNLESS_LATE + source, keys, *arguments, f"{deadline:.3f}")

    async def together(self, *commands: tuple[str | bytes | int, ...]) -> None:
        transaction = self.redis.pipeline()
        for command in commands:
            transaction.execute_command(*command)
        await self.run(transaction.execute())

    def failed(self, error: BaseException) -> StoreDown:
        why = f"Redis failed ({str(error).rstrip('.') or type(error).__name__})"
        if self.error is None:
            log.warning("%s. Routing goes on from memory", why)
        self.error, self.failures = why, self.failures + 1
        self.failed_at = time.monotonic()
        return StoreDown(why)

    async def try_to_lead(self) -> bool:
        asked_at = time.monotonic()
        won = await self.script(_LEAD, ["leader"], self.replica, int(1000 * _LEAD_SECONDS))
        self._leads_until = asked_at + _LEAD_SECONDS if won else 0.0
        if won == _NEWLY_WON:
            self.on_lead_won()
        return bool(won)

    async def resign(self) -> None:
        self._leads_until = 0.0
        await self.script(_LEAD, ["leader"], self.replica, 0)
