"""One request and its reply, on a client's socket."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from api.http.channel import JSON_TYPE, ClientLeft
from api.http.flow import ClientFlow
from api.http.head import Headers, RequestHead
from router.core.errors import RouterError
from router.core.memory import IncomingBody

_MAX_UNREAD_BYTES = 64 << 10
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {n: b"HTTP/1.1 %d %b" % (n, _PHRASES.get(n, b"")) for n in range(100, 600)}
_WITHOUT_BODY = (204, 304)
_LENGTH_LINE = b"\r\ncontent-length: "


def head_lines(status: int, headers: Headers, keeps_alive: bool) -> bytes:
    """A reply's head, without its framing and its last line end."""
    lines = b"\r\n".join([_STATUS_LINES[status], *map(b": ".join, headers)])
    if not lines.count(b"\n") == lines.count(b"\r") == len(headers):
        raise ValueError("A header holds a line break.")
    return lines if keeps_alive else lines + b"\r\nconnection: close"


class _ClosedTransport(asyncio.Transport):
    def is_closing(self) -> bool:
        return True


class Exchange:
    """The HTTP `Channel`: owns one request's unread body, and the framing of its reply."""

    __slots__ = (
        "_arrival",
        "_flow",
        "_incoming",
        "_is_chunked",
        "_is_whole",
        "_on_lost",
        "_transport",
        "_unread",
        "has_begun",
        "head",
        "is_complete",
        "keeps_alive",
        "new_relay",
        "promised_bytes",
        "task",
    )

    def __init__(
        self,
        head: RequestHead,
        promised_bytes: int,
        flow: ClientFlow,
        task: asyncio.Task[Any],
        body: bytes,
        is_whole: bool,
    ) -> None:
        """`body` is as much as came with the head."""
        self.head = head
        self.promised_bytes = promised_bytes
        self.task = task
        self.new_relay: Callable[..., Any] | None = None
        self.keeps_alive = head.keeps_alive
        self.has_begun = False
        self.is_complete = False
        self._flow = flow
        self._transport = flow.transport
        self._unread = body
        self._is_whole = is_whole
        self._incoming: IncomingBody | None = None
        self._arrival: asyncio.Future[RouterError | None] | None = None
        self._on_lost: Callable[[], object] | None = None
        self._is_chunked = False
        if len(body) > _MAX_UNREAD_BYTES and not is_whole:
            flow.pause()

    def on_body(self, piece: bytes, is_last: bool) -> None:
        self._is_whole = is_last
        if self._incoming:
            try:
                self._incoming.add(piece)
            except RouterError as error:
                self._end_reading(error.with_traceback(None))
            if is_last:
                self._end_reading()
        elif not self.is_complete:  # A refused request's body is never read.
            self._unread += piece
            if len(self._unread) > _MAX_UNREAD_BYTES and not is_last:
                self._flow.pause()

    def on_lost(self) -> None:
        self._unread = b""
        self._end_reading()
        if self._on_lost:
            self._on_lost()

    def abandon(self) -> None:
        """Treat the client as gone, though its socket stays open for a refusal."""
        self._transport = _ClosedTransport()
        self.on_lost()

    def take_small_body(self, max_bytes: int) -> bytes | None:
        body = self._unread
        is_small = len(body) <= max_bytes and len(body) <= _MAX_UNREAD_BYTES
        if not (self._is_whole and is_small) or self._transport.is_closing():
            return None
        self._unread = b""
        return body

    async def read_body(self, incoming: IncomingBody) -> None:
        if len(self._unread) > _MAX_UNREAD_BYTES:
            self._flow.resume()
        incoming.add(self._unread)
        self._unread = b""
        if not (self._is_whole or self._transport.is_closing()):
            if self._expects_continue:
                self._flow.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._incoming = incoming
            self._arrival = self.task.get_loop().create_future()
            self._flow.resume()
            try:
                if refusal := await self._arrival:
                    raise refusal
            finally:
                self._incoming = self._arrival = refusal = None
        if self._transport.is_closing():
            raise ClientLeft

    def watch(self, on_lost: Callable[[], object]) -> bool:
        self._on_lost = on_lost
        return not self._transport.is_closing()

    def send(self, status: int, body: bytes, headers: Headers = (JSON_TYPE,)) -> int:
        if self.has_begun:  # The reply that has begun is cut instead.
            return status
        if not self._is_whole:
            self._answer_early()
        lines = head_lines(status, headers, self.keeps_alive)
        if _LENGTH_LINE not in lines and status not in _WITHOUT_BODY:
            lines += b"%b%d" % (_LENGTH_LINE, len(body))
        self.has_begun = True
        self._complete(lines + b"\r\n\r\n" + (b"" if self.head.method == "HEAD" else body))
        return status

    def begin(self, status: int, headers: Headers) -> None:
        if not self._is_whole:
            self._answer_early()
        lines = head_lines(status, headers, self.keeps_alive)
        self.has_begun = True
        self._is_chunked = not (
            _LENGTH_LINE in lines or status in _WITHOUT_BODY or self.head.is_http_1_0
        )
        if not self._transport.is_closing():
            framing = b"\r\ntransfer-encoding: chunked" if self._is_chunked else b""
            self._flow.write(lines + framing + b"\r\n\r\n")

    def write(self, chunk: bytes) -> bool:
        if chunk and not self._transport.is_closing():
            self._flow.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if self._is_chunked else chunk)
        return self._flow.has_room

    async def drain(self) -> None:
        await self._flow.drain()

    def end(self, last: bytes = b"") -> None:
        if self._is_chunked:
            last = b"%x\r\n%b\r\n0\r\n\r\n" % (len(last), last) if last else b"0\r\n\r\n"
        self._complete(last)

    @property
    def needs_reset(self) -> bool:
        """A close ends an HTTP/1.0 reply, so it would make one that was cut look whole."""
        return self.head.is_http_1_0 and self.has_begun and not self.is_complete

    @property
    def _expects_continue(self) -> bool:
        expected = self.head.header(b"expect", b"").lower()
        return expected == b"100-continue" and not self.head.is_http_1_0

    def _answer_early(self) -> None:
        # The body may now never come, and the next request would be taken for it.
        if self._expects_continue:
            self.keeps_alive = False

    def _complete(self, data: bytes) -> None:
        self.is_complete = True
        self._unread = b""
        if data and not self._transport.is_closing():
            self._flow.write(data)

    def _end_reading(self, refusal: RouterError | None = None) -> None:
        self._incoming = None
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(refusal)
