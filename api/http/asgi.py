"""Plain ASGI, for routes where a framework would cost more than the work."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import msgspec
from starlette.types import Receive, Scope, Send

from router.core.errors import (
    Overloaded,
    RouterError,
    Unauthorized,
    Unavailable,
    WrongMethod,
)
from router.core.memory import REQUEST_BYTES, IncomingBody, MemoryCharge
from router.core.text import as_utf8_in_turns
from router.telemetry.requests.record import RequestRecord

Headers = Sequence[tuple[bytes, bytes]]
JSON_TYPE = (b"content-type", b"application/json")
MSGPACK_ARRAYS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
GATEWAY_RELAY = "kvrouter.gateway_relay"
"""A key of the ASGI scope, set only for requests that a gateway puts to the endpoint picker."""
# Anthropic's clients know a closed set of error types, which lacks the router's own for these.
_ANTHROPIC_TYPES = {500: "api_error", 502: "api_error", 503: "overloaded_error"}
_RETRY_AFTER = (b"retry-after", b"1")


class ClientLeft(Exception):
    pass


@dataclass(slots=True)
class Call:
    """One request with its whole body, and the channels on which to answer it."""

    scope: Scope
    receive: Receive
    send: Send
    charge: MemoryCharge
    record: RequestRecord
    body: bytes = b""
    utf8: bytes = b""
    """The body for a JSON parser."""

    async def read_body(self, max_bytes: int) -> None:
        """Receive the body within the memory budget, and settle its encoding."""
        promised = int(header(self.scope, b"content-length") or 0)
        # An empty request is never refused, as it may be the one that releases a reservation.
        incoming = IncomingBody(self.charge, max_bytes, promised) if promised else None
        while True:
            message = await self.receive()
            if message["type"] != "http.request":
                raise ClientLeft
            if piece := message.get("body"):
                incoming = incoming or IncomingBody(self.charge, max_bytes)
                incoming.add(piece)
            if not message.get("more_body"):
                break
        self.body = self.utf8 = incoming.take() if incoming else b""
        if self.body and self.body[0] not in MSGPACK_ARRAYS:
            self.utf8 = await as_utf8_in_turns(self.body, self.charge)

    def keep_only(self, other_bytes: int) -> None:
        """Parsing is over, so count only the body and these bytes that were made from it."""
        copy_bytes = 0 if self.utf8 is self.body else len(self.utf8)
        self.charge.settle(REQUEST_BYTES + len(self.body) + copy_bytes + other_bytes)

    def drop_body(self, other_bytes: int = 0) -> None:
        """The body will not be sent again."""
        self.body = self.utf8 = b""
        self.keep_only(other_bytes)


Handler = Callable[[Call], Awaitable[int]]
"""Sends the reply, and returns its status."""


def header(scope: Scope, name: bytes) -> bytes | None:
    for key, value in scope["headers"]:
        if key == name:
            return value  # type: ignore[no-any-return]
    return None


async def send_bytes(send: Send, status: int, body: bytes, headers: Headers = (JSON_TYPE,)) -> int:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
    await send({"type": "http.response.body", "body": body})
    return status


def error_body(message: str, type: str, code: str, more: dict[str, str] | None = None) -> bytes:
    text = message.encode(errors="replace").decode()
    return msgspec.json.encode(
        {"error": {"message": text, "type": type, "code": code}, **(more or {})}
    )


def error_headers(error: RouterError) -> Headers:
    headers = [JSON_TYPE]
    if isinstance(error, Overloaded | Unavailable):
        headers.append(_RETRY_AFTER)
    elif isinstance(error, Unauthorized):
        headers.append((b"www-authenticate", b"Bearer"))
    elif isinstance(error, WrongMethod):
        headers.append((b"allow", error.allowed.encode()))
    return headers


async def send_error(send: Send, error: RouterError, request_id: str = "", path: str = "") -> int:
    if path.startswith("/v1/messages"):
        type = _ANTHROPIC_TYPES.get(error.status, error.type)
        body = error_body(str(error), type, error.code, {"type": "error"})
    else:
        body = error_body(str(error), error.type, error.code)
    named = [(b"x-request-id", request_id.encode())] if request_id else []
    return await send_bytes(send, error.status, body, [*error_headers(error), *named])
