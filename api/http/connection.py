"""uvicorn's HTTP connection, with limits on what an unfinished request may take.

It also declines upgrades. Java's HTTP client and `curl --http2` offer HTTP/2 with an ordinary
request. The parser then skips the body, so the request is parsed again without the offer.
"""

import asyncio
import time
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from api.http.asgi import error_body
from api.http.direct import DirectConnection
from api.http.watchdog import Watchdog
from router.core.errors import BadInput

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
_ORDINARY_HEAD_BYTES = 8 << 10
_BYTES_PER_HEADER = 160
_MAX_PIPELINED = 32
_MAX_PIECES_PER_READ = 4096
_SLOWEST_BYTES_PER_SECOND = 1024
_LINGER_SECONDS = 1.0
_READER_PATIENCE = 3  # A reply may go unread for this many times the timeout.


def _refusal(status: int, code: str, message: str) -> bytes:
    body = error_body(message, BadInput.type, code)
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
        f"connection: close\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


_REFUSALS = {
    "bad_http": _refusal(
        400,
        "bad_http",
        "This is not a valid HTTP/1.1 request. "
        "Use http://, not https://, and percent-encode the URL.",
    ),
    "headers_too_large": _refusal(
        431,
        "headers_too_large",
        f"The URL and headers may take {MAX_HEAD_BYTES} bytes, in {MAX_HEADERS} lines.",
    ),
    "tiny_chunks": _refusal(400, "tiny_chunks", "Send the body in larger chunks."),
    "request_timeout": _refusal(
        408,
        "request_timeout",
        "The request stopped arriving. Check its Content-Length, or raise client_timeout_seconds.",
    ),
}


class _StopParsing(Exception):
    """Raised in a callback, as the parser has no other way to stop."""


class Connection(DirectConnection):
    """Owns one client's socket, and bounds the bytes and time of the request that is arriving."""

    def __init__(self, watchdog: Watchdog, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._watchdog = watchdog
        self.active_at = time.monotonic()
        self.head_cost = 0
        """The memory in the latest headers, if that is more than usual."""
        self._due_at: float | None = self.active_at + watchdog.timeout_seconds
        self._in_body = False
        self._unparsed_bytes = 0
        """Bytes since the parser last finished something. It buffers a header until its end."""
        self._other_bytes_in_read = 0
        self._pieces_in_read = 0
        self._stopped_by: str | None = None
        self._unsent_bytes = 0
        self._sent_at = self.active_at

    @property
    def is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def is_idle(self) -> bool:
        return not (self.is_serving or self.transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watchdog.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.remove(self)
        self._unset_keepalive_if_required()  # Its timer would keep all of this in memory.
        super().connection_lost(exc)
        if self.cycle is not None:
            self.cycle.body = bytearray()

    def data_received(self, data: bytes) -> None:
        if self._stopped_by:
            return
        self._unset_keepalive_if_required()
        self.active_at = now = time.monotonic()
        self._pieces_in_read = 0
        self._other_bytes_in_read = len(data)
        self._unparsed_bytes += len(data)
        if self._due_at is None:
            self._due_at = now + self._watchdog.timeout_seconds
        elif self._in_body:
            earned = len(data) / _SLOWEST_BYTES_PER_SECOND
            self._due_at = min(self._due_at + earned, now + self._watchdog.timeout_seconds)
        self._parse(data)
        if self._due_at is not None:
            self._measure_unfinished()
        if self._stopped_by:
            self._refuse(self._stopped_by)

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= _MAX_PIPELINED:
            self._stop("pipeline_full")
        if self._due_at is None:
            self._due_at = self.active_at + self._watchdog.timeout_seconds
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_body:  # Trailers are ignored, so that none can pass for a header.
            return
        if len(self.headers) >= MAX_HEADERS:
            self._stop("headers_too_large")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._measure_head()
        self._unparsed_bytes = 0
        if not self.parser.should_upgrade():
            self._in_body = True
            self._due_at = self.active_at + self._watchdog.timeout_seconds
            self.begin_request()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        self._other_bytes_in_read -= len(body)
        self._pieces_in_read += 1
        if self._pieces_in_read > _MAX_PIECES_PER_READ:
            self._stop("tiny_chunks")
        self.add_to_request(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = False
            self._due_at = None
            self._unparsed_bytes = 0
            self.end_request()
            if self.timeout_keep_alive_task is None and not self.is_serving:
                self.on_response_complete()  # It was answered early, and is only now idle.

    def on_response_complete(self) -> None:
        if self.cycle is not None and self.cycle.response_complete and self.cycle.body:
            self.cycle.body = bytearray()  # A refused request's body is never read.
        super().on_response_complete()

    begin_request = HttpToolsProtocol.on_headers_complete
    add_to_request = HttpToolsProtocol.on_body
    end_request = HttpToolsProtocol.on_message_complete

    def overdue(self, now: float) -> str | None:
        """Name the deadline that the client has missed, if any."""
        timeout = self._watchdog.timeout_seconds
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent_bytes:
            self._unsent_bytes = unsent
            self._sent_at = now
        elif now - self._sent_at > _READER_PATIENCE * timeout:
            return "reply_unread"
        if self._due_at is None:
            return None
        if self.flow.read_paused or self.pipeline or (self.is_serving and not self._in_body):
            self._due_at = now + timeout  # The client is waiting for us.
        return "request_timeout" if now > self._due_at else None

    def drop(self, cause: str) -> None:
        if cause in _REFUSALS and self._may_answer() and self.scope is not None:
            self.transport.write(_REFUSALS[cause])
            self.transport.close()
        if self.transport.get_write_buffer_size() or not self.transport.is_closing():
            self.transport.abort()

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                break
            except httptools.HttpParserUpgrade as offer:
                if self.parser.get_method() == b"CONNECT":
                    break
                data = self._head_without_offer() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's
        self._stopped_by = self._stopped_by or "bad_http"

    def _stop(self, cause: str) -> None:
        self._stopped_by = cause
        raise _StopParsing

    def _measure_head(self) -> None:
        size = len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers])
        if size > MAX_HEAD_BYTES:
            self._stop("headers_too_large")
        cost = size + len(self.headers) * _BYTES_PER_HEADER
        self.head_cost = cost if cost > _ORDINARY_HEAD_BYTES else 0
        if self.head_cost:
            self._watchdog.note_growth(cost)

    def _measure_unfinished(self) -> None:
        if self._unparsed_bytes > MAX_HEAD_BYTES:
            self._stopped_by = self._stopped_by or "headers_too_large"
        cost = max(self._unparsed_bytes, self._other_bytes_in_read)
        cost += len(self.headers or ()) * _BYTES_PER_HEADER
        if cost > max(_ORDINARY_HEAD_BYTES, self.head_cost):
            self.head_cost = cost
            self._watchdog.note_growth(cost)

    def _refuse(self, cause: str) -> None:
        closed = self._watchdog.closed
        closed[cause] += 1
        if cause == "bad_http" and closed[cause].bit_count() == 1:  # ever more rarely
            self.logger.warning("A request was not valid HTTP/1.1. Is a client using https://?")
        self._due_at = None
        if self.is_serving and not self._in_body:
            self.cycle.keep_alive = False  # The requests before it get their replies.
            return
        if self._may_answer():
            self.transport.write(_REFUSALS[cause])
        if self.is_serving or self.transport.is_closing() or not self.transport.can_write_eof():
            self.transport.close()
        else:  # Closing with bytes unread would reset the connection, and lose the refusal.
            self.transport.write_eof()
            self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def _may_answer(self) -> bool:
        """A refusal must not follow, or cut into, another reply to the same request."""
        if self.transport.is_closing() or self.pipeline:
            return False
        if self.cycle is not None and self.cycle.scope is self.scope and self._in_body:
            return not self.cycle.response_started
        return not self.is_serving

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])
