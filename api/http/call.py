"""A request as a route sees it, and the router's own errors as replies."""

from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Struct

from api.http.channel import JSON_TYPE, Channel
from api.http.head import Headers, RequestHead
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

MSGPACK_ARRAYS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
# Anthropic's clients know a closed set of error types, which lacks the router's own for these.
_ANTHROPIC_TYPES = {500: "api_error", 502: "api_error", 503: "overloaded_error"}
_RETRY_AFTER = (b"retry-after", b"1")


class Call(Struct):
    """One request with its whole body, and the channel on which to answer it."""

    head: RequestHead
    channel: Channel
    charge: MemoryCharge
    record: RequestRecord
    body: bytes = b""
    utf8: bytes = b""
    """The body for a JSON parser."""
    path_id: str = ""
    """The parameter in the route's path, if it has one."""

    async def read_body(self, max_bytes: int) -> None:
        """Receive the body within the memory budget, and settle its encoding."""
        if body := self.channel.take_small_body(max_bytes):
            self.charge.add(REQUEST_BYTES + len(body))
        else:
            incoming = IncomingBody(self.charge, max_bytes, self.channel.promised_bytes)
            await self.channel.read_body(incoming)
            body = incoming.take()
        self.body = self.utf8 = body
        if body and body[0] not in MSGPACK_ARRAYS:
            self.utf8 = await as_utf8_in_turns(body, self.charge)

    def keep_only(self, other_bytes: int) -> None:
        """Parsing is over, so count only the body and these bytes that were made from it."""
        copy_bytes = 0 if self.utf8 is self.body else len(self.utf8)
        self.charge.settle(REQUEST_BYTES + len(self.body) + copy_bytes + other_bytes)

    def drop_body(self, other_bytes: int = 0) -> None:
        """The body will not be sent again."""
        self.body = self.utf8 = b""
        self.charge.settle(REQUEST_BYTES + other_bytes)


Handler = Callable[[Call], Awaitable[int]]
"""Sends the reply, and returns its status."""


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


def send_error(channel: Channel, error: RouterError, request_id: str, path: str) -> int:
    if path.startswith("/v1/messages"):
        type = _ANTHROPIC_TYPES.get(error.status, error.type)
        body = error_body(str(error), type, error.code, {"type": "error"})
    else:
        body = error_body(str(error), error.type, error.code)
    named = [(b"x-request-id", request_id.encode())] if request_id else []
    return channel.send(error.status, body, [*error_headers(error), *named])
