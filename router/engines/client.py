"""The router's own calls to one worker."""

import errno
import os
import socket
import ssl
from typing import Any, TypeVar

import aiohttp
import msgspec

from indexer import DECODE_ERRORS
from router.limits import is_own_limit

T = TypeVar("T")
CALL_SECONDS = 5.0
CONNECT_SECONDS = 4.0
IDLE_SECONDS = 4.0  # Engines close an idle connection at 5 s, and reusing it then would race.
_MAX_REPLY_BYTES = 64 << 20
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)


def new_http_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding", "User-Agent"],
    )


class CallFailed(Exception):
    def __init__(
        self, message: str, status: int | None = None, error: BaseException | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.is_silence = isinstance(error, TimeoutError) or getattr(error, "errno", 0) in _NO_ROUTE
        """Whether nothing at all came back, not even a refusal."""
        self.is_own_limit = error is not None and is_own_limit(error)

    @property
    def is_refusal(self) -> bool:
        return self.status in (401, 403)

    @property
    def is_passing(self) -> bool:
        """The server is busy or failing, so the same call may succeed later."""
        return self.status in (None, 429) or (not self.is_absent and (self.status or 0) >= 500)

    @property
    def is_absent(self) -> bool:
        """The server is well, and does not offer this route."""
        return self.status in (401, 403, 404, 405, 501)


def describe(error: BaseException) -> str:
    """A connection's failure in plain words, without the URL or the body."""
    cause = getattr(error, "os_error", error)
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed ({cause.reason}); check whether it speaks https"
    if isinstance(error, aiohttp.ClientConnectorDNSError | socket.gaierror):
        return "its host name is not found"
    if isinstance(cause, OSError) and cause.errno and cause.errno > 0:
        return os.strerror(cause.errno).lower()
    if isinstance(error, aiohttp.ClientResponseError):
        return "its answer is not HTTP; check the port"
    return "the connection closed early"


class WorkerClient:
    def __init__(self, http: aiohttp.ClientSession, url: str, key: str | None) -> None:
        self._http, self.url, self.key = http, url, key

    async def call(
        self, path: str, body: Any = None, seconds: float = CALL_SECONDS, **headers: str
    ) -> bytes:
        """GET, or with a body POST. Anything but 200 raises `CallFailed`."""
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        if body is not None:
            headers["Content-Type"] = "application/json"
        try:
            async with self._http.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=None if body is None else msgspec.json.encode(body),
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=CONNECT_SECONDS),
            ) as response:
                reply = bytearray()
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > _MAX_REPLY_BYTES:
                        raise CallFailed(f"{path} answered with too large a body", response.status)
        except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
            raise CallFailed(f"{path}: {describe(error)}", error=error) from None
        if response.status != 200:
            raise CallFailed(f"{path} answered {response.status}", response.status)
        return bytes(reply)

    async def json(
        self,
        path: str,
        shape: type[T],
        body: Any = None,
        seconds: float = CALL_SECONDS,
        **headers: str,
    ) -> T:
        reply = await self.call(path, body, seconds, **headers)
        try:
            return msgspec.json.decode(reply, type=shape)
        except DECODE_ERRORS:
            raise CallFailed(f"{path} did not answer as an LLM server does", 200) from None
