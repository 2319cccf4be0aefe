"""Answers a route that declares `at_once` straight from the HTTP parser.

A task, an ASGI exchange and a second write cost as much as the decision itself. Whatever is at all
unusual, every error included, is handed to uvicorn as if this had never looked at it.
"""

from collections.abc import Mapping

from api.http.connection import Connection
from api.http.routes import AtOnce

_LARGEST_BODY_BYTES = 1 << 20
_REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"


def fast_path_protocol(routes: Mapping[bytes, AtOnce], max_body_bytes: int) -> type[Connection]:
    limit = min(_LARGEST_BODY_BYTES, max_body_bytes)

    class FastPathConnection(Connection):
        _pieces: list[bytes] | None = None

        def on_headers_complete(self) -> None:
            parser = self.parser
            if (
                self.url in routes
                and (self.cycle is None or self.cycle.response_complete)
                and not (self.expect_100_continue or self.flow.write_paused)
                and 0 < int(dict(self.headers).get(b"content-length", 0)) <= limit
                and parser.get_method() == b"POST"
                and parser.get_http_version() == "1.1"
                and parser.should_keep_alive()
                and not parser.should_upgrade()
            ):
                self._pieces = []
            else:
                super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            if self._pieces is None:
                super().on_body(body)
            else:
                self._pieces.append(body)

        def on_message_complete(self) -> None:
            if self._pieces is not None:
                if reply := routes[self.url](self.scope, b"".join(self._pieces)):
                    self._pieces = None
                    self.transport.write(_REPLY % (len(reply), reply))
                    self.on_response_complete()
                    return
                self._hand_over(self._pieces)
            super().on_message_complete()

        def shutdown(self) -> None:
            if self._pieces is not None:  # Otherwise the connection would pass for idle.
                self._hand_over(self._pieces)
            super().shutdown()

        def _hand_over(self, pieces: list[bytes]) -> None:
            self._pieces = None
            self._unset_keepalive_if_required()  # A pipelined reply may have just armed the timer.
            super().on_headers_complete()
            super().on_body(b"".join(pieces))

    return FastPathConnection
