"""The proxy's HTTP/1.1 client: keeps connections to workers, and sends requests on them.

aiohttp wakes a task for every chunk of a stream. Here a chunk goes to the client in the same call
that read it from the worker.
"""

import asyncio
import ssl
from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from typing import NamedTuple
from urllib.parse import urlsplit

from api.proxy.reply import BadReply, Reply, WorkerConnection
from api.server.head import RequestHead
from router.engines.client import CONNECT_SECONDS, IDLE_SECONDS, describe
from router.tasks import let_others_catch_up

_STALE_SECONDS = 1.0  # A connection that fails later than this had carried the request.


class NotConnected(OSError):
    """No connection was made, so nothing was sent."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class ConnectTimeout(NotConnected):
    """The worker did not accept the connection in time."""


def why_failed(error: OSError) -> str:
    if isinstance(error, BadReply):
        return str(error)
    return describe(error.cause if isinstance(error, NotConnected) else error)


class _Origin(NamedTuple):
    host: str
    port: int
    is_tls: bool
    host_line: bytes
    path_prefix: bytes


@lru_cache(maxsize=4096)
def _origin_of(url: str) -> _Origin:
    parts = urlsplit(url)
    is_tls = parts.scheme == "https"
    port = parts.port or (443 if is_tls else 80)
    host_line = f"host: {parts.netloc}".encode()
    return _Origin(parts.hostname or "", port, is_tls, host_line, parts.path.encode())


class Upstream:
    """Owns the idle connections to workers. A failure is an `OSError`, timeouts included."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle: dict[str, dict[WorkerConnection, float]] = {}
        """By worker URL: each connection, with the time at which it became idle."""
        self._sweep_timer: asyncio.TimerHandle | None = None

    async def request(
        self, url: str, asked: RequestHead, headers: Mapping[bytes, bytes], body: bytes
    ) -> Reply:
        """Send the method and path of `asked` to a worker, and wait for the reply's head."""
        origin = _origin_of(url)
        target = asked.path.encode() + b"?" + asked.query if asked.query else asked.path.encode()
        lines = (
            b"%b %b%b HTTP/1.1" % (asked.method.encode(), origin.path_prefix, target),
            origin.host_line,
            *map(b": ".join, headers.items()),
            b"content-length: %d" % len(body),
            b"\r\n",
        )
        head = b"\r\n".join(lines)
        if not head.count(b"\n") == head.count(b"\r") == len(lines):
            raise ValueError("A header or path holds a line break.")
        await let_others_catch_up()
        if connection := self._take_idle(url):
            sent_at = self._loop.time()
            reply = connection.send(head, body)
            try:
                return await reply.with_head()
            except ConnectionError as error:
                if reply.has_bytes or self._loop.time() - sent_at > _STALE_SECONDS:
                    raise
                # The worker closed this idle connection just as it was reused.
                try:
                    connection = await self._connect(url, origin)
                except NotConnected:
                    raise error from None  # It has died instead, perhaps of this request.
        else:
            connection = await self._connect(url, origin)
        return await connection.send(head, body).with_head()

    def close(self) -> None:
        if self._sweep_timer:
            self._sweep_timer.cancel()
        self._close_idle(since=float("inf"))

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _take_idle(self, url: str) -> WorkerConnection | None:
        idle = self._idle.get(url)
        while idle:
            connection, idle_at = idle.popitem()
            if connection.is_open and self._loop.time() - idle_at < IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def _connect(self, url: str, origin: _Origin) -> WorkerConnection:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, connection = await self._loop.create_connection(
                    partial(WorkerConnection, partial(self._keep, url)),
                    origin.host,
                    origin.port,
                    ssl=self._tls_context if origin.is_tls else None,
                )
        except TimeoutError as error:
            raise ConnectTimeout(error) from None
        except OSError as error:
            raise NotConnected(error) from None
        return connection

    def _keep(self, url: str, connection: WorkerConnection) -> None:
        self._idle.setdefault(url, {})[connection] = self._loop.time()
        if self._sweep_timer is None:
            self._sweep_timer = self._loop.call_later(IDLE_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._close_idle(since=self._loop.time() - IDLE_SECONDS)
        self._sweep_timer = self._loop.call_later(1.0, self._sweep) if self._idle else None

    def _close_idle(self, since: float) -> None:
        for url, idle in list(self._idle.items()):
            for connection in [c for c, idle_at in idle.items() if idle_at <= since]:
                del idle[connection]
                connection.close()
            if not idle:
                del self._idle[url]
