"""Answers a route that declares `at_once` straight from the HTTP parser.

A task, an ASGI exchange and a second write cost as much as the decision itself. Whatever is at all
unusual, every error included, is handed to uvicorn as if this had never looked at it.
"""

import re
import time
from collections.abc import Callable
from typing import NamedTuple

from api.http.connection import Connection
from api.http.routes import AtOnce
from router.core.memory import MemoryCharge

_LARGEST_BODY_BYTES = 1 << 20
_MOST_PIECES = 1024
_AROUND_LENGTH = re.compile(rb"(.*?\r\ncontent-length: )\d+(\r\n.*)", re.DOTALL | re.IGNORECASE)
_MOST_LENGTH_DIGITS = 7
_REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"


class FastPath(NamedTuple):
    answer: AtOnce
    admit: Callable[..., MemoryCharge | None]
    """From a scope and a body's size to its charge. None without the route's key, or room."""


def fast_path_protocol(routes: dict[bytes, FastPath], max_body_bytes: int) -> type[Connection]:
    class Configured(FastPathConnection):
        _routes = routes
        _limit = min(_LARGEST_BODY_BYTES, max_body_bytes)

    return Configured


class FastPathConnection(Connection):
    """Collects a fast route's body itself, and starts no task for it."""

    _routes: dict[bytes, FastPath]
    _limit: int
    _pieces: list[bytes] | None = None
    _length = 0
    _charge: MemoryCharge | None = None
    _was_answered = False
    _last_head: tuple[bytes, bytes] | None = None
    """The head of the request that was just answered here, before and after its length."""

    @property
    def is_idle(self) -> bool:
        return self._pieces is None and super().is_idle

    def data_received(self, data: bytes) -> None:
        if self._last_head and self._answer_with_last_head(data, *self._last_head):
            return
        starts_request = self._due_at is None
        self._last_head = None
        self._was_answered = False
        super().data_received(data)
        if self._was_answered and starts_request and self._due_at is None and not self._stopped_by:
            self._remember_head(data)
        if self._pieces is None:
            return
        # A body that is kept between reads needs the route's key, and its place in the budget.
        self._charge = self._charge or self._routes[self.url].admit(self.scope, self._length)
        if self._charge is None or len(self._pieces) > _MOST_PIECES:
            self._hand_over(self._pieces)

    def begin_request(self) -> None:
        parser = self.parser
        if (
            self.url in self._routes
            and (self.cycle is None or self.cycle.response_complete)
            and not (self.expect_100_continue or self.flow.write_paused)
            and 0 < (length := int(dict(self.headers).get(b"content-length", 0))) <= self._limit
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
        ):
            self._pieces = []
            self._length = length
        else:
            super().begin_request()

    def add_to_request(self, body: bytes) -> None:
        if self._pieces is None:
            super().add_to_request(body)
        else:
            self._pieces.append(body)

    def end_request(self) -> None:
        if self._pieces is not None:
            if reply := self._routes[self.url].answer(self.scope, b"".join(self._pieces)):
                self._forget_body()
                self.transport.write(_REPLY % (len(reply), reply))
                self.on_response_complete()
                self._was_answered = True
                return
            self._hand_over(self._pieces)
        super().end_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget_body()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self._pieces is not None:  # Otherwise the connection would pass for idle.
            self._hand_over(self._pieces)
        super().shutdown()

    def timeout_keep_alive_handler(self) -> None:
        """Requests that skip the parser leave this timer running, so it may be early."""
        left = self.active_at + self.timeout_keep_alive - time.monotonic()
        if self._last_head and left > 0:
            self.timeout_keep_alive_task = self.loop.call_later(
                left, self.timeout_keep_alive_handler
            )
        else:
            super().timeout_keep_alive_handler()

    def _remember_head(self, data: bytes) -> None:
        """Only if this read was one whole request, so that `scope` is what its head means."""
        head_size = data.find(b"\r\n\r\n") + 4
        is_whole = head_size + self._length == len(data) and not self.is_serving
        if is_whole and (found := _AROUND_LENGTH.match(data, 0, head_size)):
            self._last_head = (found[1], found[2])

    def _answer_with_last_head(self, data: bytes, before: bytes, after: bytes) -> bool:
        """A client's heads mostly differ only in their length, and need not be parsed again."""
        if not data.startswith(before) or self.flow.write_paused:
            return False
        end = data.find(after, len(before), len(before) + _MOST_LENGTH_DIGITS + len(after))
        body = data[end + len(after) :]
        if end < 0 or data[len(before) : end] != b"%d" % len(body) or len(body) > self._limit:
            return False
        if not (reply := self._routes[self.url].answer(self.scope, body)):
            return False
        self.active_at = time.monotonic()
        self.transport.write(_REPLY % (len(reply), reply))
        return True

    def _hand_over(self, pieces: list[bytes]) -> None:
        self._forget_body()
        self._unset_keepalive_if_required()  # A pipelined reply may have just armed the timer.
        super().begin_request()
        super().add_to_request(b"".join(pieces))

    def _forget_body(self) -> None:
        self._pieces = None
        if self._charge:
            self._charge.release()
            self._charge = None
