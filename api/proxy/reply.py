"""One connection to a worker, and the reply that is being read from it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Self, cast

import httptools

_MAX_FRAMING_BYTES = 128 << 10
_MAX_UNREAD_BYTES = 256 << 10
Sink = Callable[[bytes], bool]
"""Takes a chunk, and returns whether there is room for another."""


class BadReply(OSError):
    """The worker's bytes cannot be relayed. The message says why."""


class Reply:
    """Owns one reply, from its head to its end. It is the HTTP parser's set of callbacks.

    Use it in a `with` block. Leaving early closes the connection, which is what stops the engine.
    """

    def __init__(self, connection: "WorkerConnection") -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.has_bytes = False
        self.is_whole = False
        """Whether all of the body has arrived, read or not."""
        self._connection = connection
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._framing_bytes = 0
        self._is_reusable = False
        self._error: Exception | None = None
        self._sink: Sink | None = None
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def with_head(self) -> Self:
        """Wait for the status and the headers."""
        try:
            while not self.status:
                await self.progress()
        except BaseException:
            self.close()
            raise
        return self

    async def read(self, limit: int) -> bytes:
        body = bytearray()
        while True:
            body += self.take()
            if len(body) > limit:
                raise BadReply(f"it answered {self.status} at great length")
            if self.is_whole:
                return bytes(body)
            await self.progress()

    async def stream(self, sink: Sink, drain: Callable[[], Awaitable[None]]) -> bytes:
        """Give each chunk to `sink` as it arrives, but for the last, which is returned.

        When the sink is full, the worker's socket is left unread until `drain` returns.
        """
        while not self.is_whole:
            if self._chunks and not sink(self.take()):
                await drain()
                continue
            self._sink = sink
            await self.progress()
            if not self.is_whole:
                await drain()
        return self.take()

    def take(self) -> bytes:
        """The body that has arrived, and has not been taken yet."""
        body = b"".join(self._chunks)
        self._chunks.clear()
        return body

    def progress(self) -> Awaitable[None]:
        """Wait until there is something new for the request's task."""
        if self._error:
            raise self._error
        self._connection.resume()
        self._waiter = self._connection.loop.create_future()
        return self._waiter

    def fail(self, error: Exception) -> None:
        """Have whoever awaits this reply raise `error`, unless the reply is whole."""
        if not (self.is_whole or self._error):
            self._error = error
            self._connection.close()
            self._wake()

    def close(self) -> None:
        # The parser refers back to this reply, and would keep its chunks until a collection.
        if self._parser:
            self._parser = self._sink = None
            self._connection.finish(self.is_whole and self._is_reusable)

    def feed(self, data: bytes) -> None:
        if self._parser is None or self._error:
            return
        if self.is_whole:
            self._is_reusable = False
            return
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._is_reusable = False
            self.fail(BadReply("its answer is not HTTP; check the port"))
        if self._framing_bytes > _MAX_FRAMING_BYTES:
            self.fail(BadReply("its headers are too long"))
        if self._sink is None or self.is_whole:
            if not self.is_whole and sum(map(len, self._chunks)) > _MAX_UNREAD_BYTES:
                self._connection.pause()
            self._wake()
        elif chunks := self._chunks:
            try:
                if not self._sink(chunks.pop() if len(chunks) == 1 else self.take()):
                    self._connection.pause()
                    self._wake()
            except Exception as error:  # noqa: BLE001  (It is raised again in the request's task.)
                self.fail(error)

    def feed_eof(self, error: Exception | None) -> None:
        has_framing = any(
            name == b"content-length" or (name == b"transfer-encoding" and b"chunked" in v.lower())
            for name, v in self.headers
        )
        if self.status and not (has_framing or error or self._error):
            self.is_whole = True  # Such a body ends with its connection.
            self._wake()
        self.fail(error if isinstance(error, OSError) else ConnectionError())

    def on_message_begin(self) -> None:
        self.has_bytes = True
        if self.is_whole:
            raise BadReply("a second reply followed the first")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Later ones are trailers.
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if not 100 <= status < 600:
            raise BadReply("its status is unknown")
        if status < 200:  # An interim reply, such as 100 Continue, precedes the real one.
            self.headers = []
        else:
            self.status = status
            self._is_reusable = self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        self.is_whole = bool(self.status)

    def _wake(self) -> None:
        self._sink = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class WorkerConnection(asyncio.Protocol):
    """Owns one socket to a worker, which carries one request at a time."""

    _transport: asyncio.Transport

    def __init__(self, on_idle: Callable[["WorkerConnection"], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self._on_idle = on_idle
        self._reply: Reply | None = None
        self._is_paused = False
        self.is_open = True

    def send(self, head: bytes, body: bytes) -> Reply:
        reply = self._reply = Reply(self)
        if self.is_open:
            self._transport.writelines((head, body))
        else:
            reply.feed_eof(None)
        return reply

    def finish(self, is_reusable: bool) -> None:
        self._reply = None
        # A worker may answer before it has read the whole request.
        if is_reusable and self.is_open and not self._transport.get_write_buffer_size():
            self.resume()
            self._on_idle(self)
        else:
            self.close()

    def pause(self) -> None:
        if self.is_open and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()

    def resume(self) -> None:
        if self.is_open and self._is_paused:
            self._is_paused = False
            self._transport.resume_reading()

    def close(self) -> None:
        """Unsent bytes are dropped, since a frozen worker would never take them."""
        if self.is_open:
            self.is_open = False
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._reply:
            self._reply.feed(data)
        else:
            self.close()

    def eof_received(self) -> None:
        if self._reply:
            self._reply.feed_eof(None)
        self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False
        if self._reply:
            self._reply.feed_eof(error)
