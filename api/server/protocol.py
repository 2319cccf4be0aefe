"""What the router adds to uvicorn's HTTP connection.

That is a cap on headers, deadlines, word of a client that leaves, and a short cut for
`/v1/route`. It leans on uvicorn's internals, so `pyproject.toml` pins uvicorn's range.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from itertools import chain
from typing import Any

import httptools
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

from api.server.client_socket import ClientSocket
from api.server.errors import error_body
from router.errors import BadInput

log = logging.getLogger(__name__)
CONNECTION = "kvrouter.connection"
"""The key under which a request's ASGI scope holds its `Connection`."""
_MAX_HEAD_BYTES = 64 << 10
_MAX_HEADERS = 256
_MAX_QUEUED_REQUESTS = 32
_SLOWEST_BYTES_PER_SECOND = 1024
_JSON_REPLY = b"%bdate: %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n%b\r\n%b"
_REFUSALS = {
    "bad_http": (
        400,
        "This is not a valid HTTP/1.1 request. "
        "Use http://, not https://, and percent-encode the URL.",
    ),
    "headers_too_large": (
        431,
        f"The URL and headers may take {_MAX_HEAD_BYTES} bytes, in {_MAX_HEADERS} lines.",
    ),
    "request_timeout": (
        408,
        "The request stopped arriving. Check its Content-Length, or raise client_timeout_seconds.",
    ),
}


class Connection(HttpToolsProtocol):
    """One client's connection. The server calls `check_deadlines` a few times a second."""

    socket: ClientSocket

    def __init__(self, config: Config, state: ServerState, timeout_seconds: float) -> None:
        super().__init__(config, state, {})
        self.on_lost: Callable[[], object] | None = None
        self._application: Any = config.app
        self._timeout_seconds = timeout_seconds
        self._heard_at = time.monotonic()
        self._due_at: float | None = self._heard_at + timeout_seconds
        self._running: RequestResponseCycle | None = None
        """The request being served. uvicorn's `cycle` may be a later one in a pipeline."""
        self._is_arriving = False
        self._is_in_body = False
        self._is_refused = False
        """Whether the client's further bytes are thrown away."""
        self._unparsed_bytes = 0
        """Bytes since the parser last finished something. It buffers a header until its end."""
        self._question: list[bytes] | None = None
        """The body of a request that may be answered at once, which uvicorn has not yet seen."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.socket = ClientSocket(transport, self._timeout_seconds, self._begin_linger)
        self.transport = self.socket  # type: ignore[assignment]

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._abandon_request()

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        if self._is_refused:
            return
        self._unset_keepalive_if_required()
        self._unparsed_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self._refuse("bad_http")
        if not self._is_arriving:
            self._unparsed_bytes = 0
        elif self._unparsed_bytes > _MAX_HEAD_BYTES or len(self.headers) > _MAX_HEADERS:
            self._refuse("headers_too_large")
        elif not self._is_refused:
            self._hand_over_question()
            self._put_off_deadline(len(data))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_arriving = True

    def on_headers_complete(self) -> None:
        headers = self.headers
        size = len(self.url) + sum(map(len, chain.from_iterable(headers)))
        if size > _MAX_HEAD_BYTES or len(headers) > _MAX_HEADERS:
            self._refuse("headers_too_large")
        elif len(self.pipeline) >= _MAX_QUEUED_REQUESTS:  # uvicorn's own queue has no bound.
            self._close_after_whole_requests()
        if self._is_refused or self.parser.should_upgrade():
            return
        self.headers = []  # Trailers go here, so that none can pass for a header.
        self._unparsed_bytes = 0
        self._due_at = None
        if self.url in self._application.at_once_urls and self._may_answer_at_once():
            self._question = []
        else:
            self._start_request()
        self._is_in_body = True

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        if self._question is not None:
            self._question.append(body)
        elif not self._is_refused:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_refused or not self._is_in_body:
            return
        self._is_arriving = self._is_in_body = False
        self._unparsed_bytes = 0
        self._due_at = None
        if self._question is not None:
            body = b"".join(self._question)
            if answer := self._application.answer_at_once(self.url, self.scope, body):
                self._question = None
                # Answers that leave together, after this turn's reads, take about a tenth less CPU.
                self.socket.cork()
                self.loop.call_soon(self.socket.uncork)
                self._write_json(200, answer)
                return
            self._hand_over_question()
        super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()  # Only a socket that is read shows that its client has left.

    def shutdown(self) -> None:
        if self._running:
            self._running.keep_alive = False
        super().shutdown()

    @property
    def running_cycle(self) -> RequestResponseCycle:
        """uvicorn's state of the request being served."""
        assert self._running is not None
        return self._running

    def cut_reply(self) -> None:
        """End the running request without a whole reply, so that its client can tell."""
        self.running_cycle.disconnected = True
        if self.running_cycle.scope["http_version"] == "1.0":  # A close is how its replies end.
            self.socket.reset()
        else:
            self.socket.close()

    def check_deadlines(self, now: float) -> None:
        if not self.socket.check(now, self._heard_at, self.flow.write_paused):
            self._application.closed_connections["reply_unread"] += 1
            self.socket.reset()
        elif self.socket.is_closing():
            return
        elif self._due_at is None:
            # uvicorn sets its keep-alive timer only when a reply of its own is the last thing sent.
            is_idle = not (self._is_serving or self.timeout_keep_alive_task)
            if is_idle and now - self._heard_at > self.timeout_keep_alive:
                self.socket.close()
        elif self.flow.read_paused or self._has_whole_request:
            self._due_at = now + self._timeout_seconds  # The client is waiting for the router.
        elif now > self._due_at:
            self._refuse("request_timeout")

    @property
    def _is_serving(self) -> bool:
        return self._running is not None and not self._running.response_complete

    @property
    def _has_whole_request(self) -> bool:
        return self._running is not None and self._is_serving and not self._running.more_body

    def _parse(self, data: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2, and the parser then skips the body.

        So a request with such an offer is parsed again without it.
        """
        while not self._is_refused:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                method, version = self.parser.get_method(), self.parser.get_http_version()
                if method == b"CONNECT":
                    self._refuse("bad_http")
                    return
                lines = [b"%b %b HTTP/%b" % (method, self.url, version.encode())]
                for name, value in self.headers:
                    if name.endswith(b"connection"):
                        value = value.lower().replace(b"upgrade", b"declined")
                    lines.append(b"%b: %b" % (name, value))
                data = b"\r\n".join([*lines, b"", data[offer.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _may_answer_at_once(self) -> bool:
        parser = self.parser
        return (
            not (self._is_serving or self.expect_100_continue or self.flow.write_paused)
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
        )

    def _hand_over_question(self) -> None:
        """Only a question that came in one read is answered at once, so none waits in memory."""
        if self._question is not None:
            pieces, self._question = self._question, None
            self._start_request()
            super().on_body(b"".join(pieces))

    def _start_request(self) -> None:
        self.scope[CONNECTION] = self  # type: ignore[literal-required]
        super().on_headers_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        if cycle.scope["http_version"] == "1.0":
            _speak_http_1_0(cycle)
        super()._start_asgi_task(cycle, app)

    def _put_off_deadline(self, size: int) -> None:
        """A head must arrive in time. A body earns more time as it arrives."""
        latest = self._heard_at + self._timeout_seconds
        if self._due_at is None:
            self._due_at = latest
        elif self._is_in_body:
            self._due_at = min(self._due_at + size / _SLOWEST_BYTES_PER_SECOND, latest)

    def _refuse(self, cause: str) -> None:
        if self._is_refused:
            return
        closed = self._application.closed_connections
        closed[cause] += 1
        if cause == "bad_http" and closed[cause].bit_count() == 1:  # It is logged ever more rarely.
            log.warning("A request was not valid HTTP/1.1. Is a client using https://?")
        if self._has_whole_request:
            self._close_after_whole_requests()
            return
        self._is_refused = True
        is_answered = self._is_in_body and self._question is None and self.cycle.response_started
        if not is_answered and (self._is_arriving or cause == "bad_http"):
            status, message = _REFUSALS[cause]
            body = error_body(message, BadInput.type, cause)
            self._write_json(status, body, b"connection: close\r\n")
        self._abandon_request()
        self.socket.close()

    def _close_after_whole_requests(self) -> None:
        self._is_refused = True
        self._due_at = None
        if self.pipeline and self.cycle.more_body:
            self.pipeline.popleft()
        last = self.pipeline[0][0] if self.pipeline else self._running
        assert last is not None
        last.keep_alive = False

    def _abandon_request(self) -> None:
        self._question = None
        if self._running and self._is_serving:
            self._running.disconnected = True
            self._running.message_event.set()
        on_lost, self.on_lost = self.on_lost, None
        if on_lost:
            on_lost()

    def _begin_linger(self) -> bool:
        """Return whether the client may still be sending. Whatever it sends is now thrown away."""
        is_sending = self._is_arriving or self._is_refused or self.flow.read_paused
        self._is_refused = True
        self.flow.resume_reading()
        return is_sending

    def _write_json(self, status: int, body: bytes, more_headers: bytes = b"") -> None:
        ((_, date),) = self.server_state.default_headers
        self.socket.write(_JSON_REPLY % (STATUS_LINE[status], date, len(body), more_headers, body))


def _speak_http_1_0(cycle: RequestResponseCycle) -> None:
    """Such a client, as nginx is by default, knows neither chunks nor 100 Continue."""
    send = cycle.send

    async def send_unframed(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.waiting_for_100_continue = cycle.chunked_encoding = False
    cycle.send = send_unframed  # type: ignore[method-assign]
