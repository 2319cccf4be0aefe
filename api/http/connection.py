"""One client's HTTP/1.1 connection.

An ASGI server's task, timer and messages for each request would cost more than routing it does.
"""

import asyncio
import logging
import time
from collections import deque
from typing import Any, cast

from api.http.application import Application
from api.http.call import error_body
from api.http.channel import JSON_TYPE
from api.http.exchange import Exchange, head_lines
from api.http.flow import ClientFlow, WriteBatch
from api.http.head import RequestHead
from api.http.request_parser import MAX_HEAD_BYTES, MAX_HEADERS, RequestParser, StopParsing
from api.http.watchdog import Watchdog
from router.core.errors import BadInput
from router.core.tasks import Tasks

log = logging.getLogger(__name__)
_MAX_PIPELINED = 32
_SLOWEST_BYTES_PER_SECOND = 1024
_LINGER_SECONDS = 1.0
_READER_PATIENCE = 3  # A reply may go unread for this many times the timeout.
_ANSWER = head_lines(200, [JSON_TYPE], keeps_alive=True) + b"\r\ncontent-length: %d\r\n\r\n%b"


def _refusal(status: int, code: str, message: str) -> bytes:
    body = error_body(message, BadInput.type, code)
    headers = [JSON_TYPE, (b"content-length", b"%d" % len(body))]
    return head_lines(status, headers, keeps_alive=False) + b"\r\n\r\n" + body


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


class Connection(asyncio.Protocol):
    """Owns one client's socket: serves its requests in order, and holds it to its deadlines."""

    _flow: ClientFlow
    _transport: asyncio.Transport

    def __init__(
        self, app: Application, watchdog: Watchdog, tasks: Tasks, batch: WriteBatch
    ) -> None:
        self._app = app
        self._watchdog = watchdog
        self._tasks = tasks
        self._batch = batch
        self._parser = RequestParser(self)
        self._exchanges: deque[Exchange] = deque()
        """The one that is being served, and those that wait behind it."""
        self._arriving: Exchange | None = None
        """The one whose body is not yet whole. It may have been answered already."""
        self._task: asyncio.Task[Any] | None = None
        self._next_request: asyncio.Future[None] | None = None
        self._is_refused = False
        """Whether the client's further bytes are thrown away."""
        self._is_ending = False
        self.active_at = time.monotonic()
        self.head_cost = 0
        self._due_at: float | None = self.active_at + watchdog.timeout_seconds
        self._unsent_bytes = 0
        self._sent_at = self.active_at

    @property
    def is_idle(self) -> bool:
        return not (self._exchanges or self._flow.unsent_bytes())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flow = ClientFlow(self._transport, self._batch)
        self._watchdog.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._watchdog.remove(self)
        self._parser.close()
        del self._parser  # It refers back to this connection.
        self._flow.on_room()
        if self._exchanges:
            self._exchanges[0].on_lost()
        elif self._task:
            self._task.cancel()

    def pause_writing(self) -> None:
        self._flow.on_full()

    def resume_writing(self) -> None:
        self._flow.on_room()

    def data_received(self, data: bytes) -> None:
        self.active_at = now = time.monotonic()
        if self._is_refused:
            return
        parser = self._parser
        try:
            parser.feed(data)
        except StopParsing as stop:
            self._refuse(stop.cause)
        else:
            if parser.is_unfinished:
                self._put_off_deadline(len(data), now)
        if parser.head_cost != self.head_cost:
            self.head_cost = parser.head_cost
            self._watchdog.note_growth(self.head_cost)

    def on_request(
        self, head: RequestHead, promised_bytes: int, body: bytes, is_whole: bool
    ) -> None:
        self._due_at = None
        exchanges = self._exchanges
        if exchanges:
            if len(exchanges) > _MAX_PIPELINED:
                raise StopParsing("pipeline_full")
            self._flow.pause()
        elif (
            is_whole
            and head.keeps_alive
            and self._flow.has_room
            and (answer := self._app.answer_at_once(head, body))
        ):
            self._flow.write(_ANSWER % (len(answer), answer))
            return
        task = self._task = self._task or self._tasks.start(self._serve())
        exchanges.append(Exchange(head, promised_bytes, self._flow, task, body, is_whole))
        if not is_whole:
            self._arriving = exchanges[-1]
        if self._next_request and not self._next_request.done():
            self._next_request.set_result(None)

    def on_more_body(self, body: bytes, is_last: bool) -> None:
        assert self._arriving is not None
        self._arriving.on_body(body, is_last)
        if is_last:
            self._arriving = self._due_at = None

    def close_when_idle(self) -> None:
        if self._exchanges:
            self._exchanges[-1].keeps_alive = False
        else:
            self._flow.close()

    def overdue(self, now: float) -> str | None:
        """Name the deadline that the client has missed, if any."""
        timeout = self._watchdog.timeout_seconds
        unsent = self._flow.unsent_bytes()
        if not unsent or unsent != self._unsent_bytes:
            self._unsent_bytes = unsent
            self._sent_at = now
        elif now - self._sent_at > _READER_PATIENCE * timeout:
            return "reply_unread"
        if self._due_at is None:
            return None
        if self._flow.is_paused or self._has_whole_requests:
            self._due_at = now + timeout  # The client is waiting for us.
        return "request_timeout" if now > self._due_at else None

    def drop(self, cause: str) -> None:
        if cause in _REFUSALS and self._may_refuse and self._parser.is_unfinished:
            self._flow.write(_REFUSALS[cause])
            self._flow.close()
        if self._flow.unsent_bytes():
            self._flow.reset()
        elif not self._transport.is_closing():
            self._transport.abort()

    async def _serve(self) -> None:
        """One task serves all of the connection's requests, which saves making one for each."""
        loop = asyncio.get_running_loop()
        exchanges = self._exchanges
        flow = self._flow
        try:
            while True:
                if not exchanges:
                    self._next_request = loop.create_future()
                    await self._next_request
                if not flow.has_room:
                    await flow.drain()
                exchange = exchanges[0]
                await self._app.serve(exchange.head, exchange)
                if self._transport.is_closing() or not (
                    exchange.is_complete and exchange.keeps_alive
                ):
                    return
                exchanges.popleft()
                if exchanges and exchange.task.cancelling():  # The drain is over.
                    return
                self.active_at = time.monotonic()
                if flow.is_paused and len(exchanges) < 2:
                    flow.resume()
        finally:
            if exchanges and exchanges[0].needs_reset:
                flow.reset()
            else:
                self._end()
            self._is_refused = True
            self._task = self._arriving = None
            exchanges.clear()

    @property
    def _has_whole_requests(self) -> bool:
        return bool(self._exchanges) and self._exchanges[0] is not self._arriving

    @property
    def _may_refuse(self) -> bool:
        """A refusal must not follow, or cut into, another reply to the same request."""
        is_answered = self._arriving is not None and self._arriving.has_begun
        return not (is_answered or self._has_whole_requests or self._transport.is_closing())

    def _put_off_deadline(self, size: int, now: float) -> None:
        """A head must arrive in time. A body earns more time as it arrives."""
        latest = now + self._watchdog.timeout_seconds
        if self._due_at is None:
            self._due_at = latest
        elif self._arriving:
            self._due_at = min(self._due_at + size / _SLOWEST_BYTES_PER_SECOND, latest)

    def _refuse(self, cause: str) -> None:
        closed = self._watchdog.closed
        closed[cause] += 1
        if cause == "bad_http" and closed[cause].bit_count() == 1:  # It is logged ever more rarely.
            log.warning("A request was not valid HTTP/1.1. Is a client using https://?")
        self._is_refused = True
        self._due_at = None
        if self._has_whole_requests:  # The requests before it get their replies.
            if self._arriving:
                self._exchanges.pop()
            self.close_when_idle()
            return
        if self._may_refuse:
            self._flow.write(_REFUSALS[cause])
        if self._exchanges:
            self._exchanges[0].abandon()
        self._end()

    def _end(self) -> None:
        """Close, but let a client that is still sending finish first.

        Closing with bytes unread would reset the connection, and lose the last reply.
        """
        if self._is_ending or self._transport.is_closing():
            return
        self._is_ending = True
        self._due_at = None
        if not (self._is_refused or self._parser.is_unfinished or self._flow.is_paused):
            self._flow.close()
            return
        self._flow.stop_writing()
        self._flow.resume()
        self.active_at = time.monotonic()
        self._linger(self.active_at + self._watchdog.timeout_seconds)

    def _linger(self, latest: float) -> None:
        """Wait while the client keeps sending. One that has its reply mostly closes first."""
        seconds = min(self.active_at + _LINGER_SECONDS, latest) - time.monotonic()
        if seconds > 0:
            asyncio.get_running_loop().call_later(seconds, self._linger, latest)
        elif not self._transport.is_closing():
            self._flow.close()
