"""Plain ASGI, for routes where a framework would cost more than the work."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import msgspec
from starlette.types import Receive, Scope, Send

from router.core.errors import (
    Overloaded,
    RouterError,
    TooLarge,
    Unauthorized,
    Unavailable,
    WrongMethod,
)
from router.core.text import as_utf8

Headers = Sequence[tuple[bytes, bytes]]
JSON_TYPE = (b"content-type", b"application/json")
CLIENT_LEFT = 499
GATEWAY_RELAY = "kvrouter.gateway_relay"
"""A key of the ASGI scope, set only for requests that a gateway puts to the endpoint picker."""
_RETRY_AFTER = (b"retry-after", b"1")


class ClientLeft(Exception):
    pass


@dataclass(slots=True)
class Call:
    """One request with its whole body, and the channels on which to answer it."""

    scope: Scope
    body: bytes
    receive: Receive
    send: Send
    _utf8: bytes | None = None

    @property
    def utf8(self) -> bytes:
        """The body for a JSON parser. This is the one place where its encoding is settled."""
        if self._utf8 is None:
            self._utf8 = as_utf8(self.body)
        return self._utf8


Handler = Callable[[Call], Awaitable[int]]
"""Sends the reply, and returns its status."""


def header(scope: Scope, name: bytes) -> bytes | None:
    for key, value in scope["headers"]:
        if key == name:
            return value  # type: ignore[no-any-return]
    return None


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    if int(header(scope, b"content-length") or 0) > limit:
        raise _too_large(limit)
    pieces, size = [], 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientLeft
        piece: bytes = message.get("body", b"")
        size += len(piece)
        if size > limit:
            raise _too_large(limit)
        pieces.append(piece)
        if not message.get("more_body"):
            return b"".join(pieces)


def _too_large(limit: int) -> TooLarge:
    return TooLarge("body_too_large", f"The body is larger than max_body_bytes, {limit} bytes.")


async def send_bytes(send: Send, status: int, body: bytes, headers: Headers = (JSON_TYPE,)) -> int:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
    await send({"type": "http.response.body", "body": body})
    return status


def error_body(message: str, type: str, code: str) -> bytes:
    text = message.encode(errors="replace").decode()
    return msgspec.json.encode({"error": {"message": text, "type": type, "code": code}})


def error_headers(error: RouterError) -> Headers:
    headers = [JSON_TYPE]
    if isinstance(error, Overloaded | Unavailable):
        headers.append(_RETRY_AFTER)
    elif isinstance(error, Unauthorized):
        headers.append((b"www-authenticate", b"Bearer"))
    elif isinstance(error, WrongMethod):
        headers.append((b"allow", error.allowed.encode()))
    return headers


async def send_error(send: Send, error: RouterError) -> int:
    body = error_body(str(error), error.type, error.code)
    return await send_bytes(send, error.status, body, error_headers(error))
