"""The router's own errors as replies, and those errors that only HTTP has."""

import msgspec

from api.server.head import JSON_TYPE, Headers, id_headers
from router.errors import (
    Overloaded,
    RouterError,
    Unauthorized,
    Unavailable,
    WrongMethod,
    quoted,
    retry_after,
)

# Anthropic's clients know a closed set of error types, which lacks the router's own for these.
_ANTHROPIC_TYPES = {500: "api_error", 502: "api_error", 503: "overloaded_error"}


class UnsupportedEncoding(RouterError):
    status, type = 415, "invalid_request_error"

    def __init__(self, encoding: str) -> None:
        super().__init__(
            "unsupported_encoding",
            f"The router cannot read a body with Content-Encoding {quoted(encoding)}. "
            "Switch the client's compression of requests off.",
        )


class NoWebSocket(RouterError):
    """Codex tries a WebSocket first, and only this status turns it to HTTP without retries."""

    status, type = 426, "invalid_request_error"

    def __init__(self) -> None:
        super().__init__("websocket_unsupported", "The router has no WebSockets. Use plain HTTP.")


def error_body(message: str, type: str, code: str, more: dict[str, str] | None = None) -> bytes:
    text = message.encode(errors="replace").decode()
    return msgspec.json.encode(
        {"error": {"message": text, "type": type, "code": code}, **(more or {})}
    )


def error_reply(error: RouterError, request_id: str, path: str) -> tuple[int, bytes, Headers]:
    if path.startswith("/v1/messages"):
        type = _ANTHROPIC_TYPES.get(error.status, error.type)
        body = error_body(str(error), type, error.code, {"type": "error"})
    else:
        body = error_body(str(error), error.type, error.code)
    named = id_headers(request_id.encode()) if request_id else ()
    return error.status, body, [JSON_TYPE, *_advice(error), *named]


def _advice(error: RouterError) -> Headers:
    if isinstance(error, Overloaded | Unavailable):
        return [retry_after(error.code)]
    if isinstance(error, Unauthorized):
        return [(b"www-authenticate", b"Bearer")]
    if isinstance(error, WrongMethod):
        return [(b"allow", error.allowed.encode())]
    if isinstance(error, UnsupportedEncoding):
        return [(b"accept-encoding", b"identity")]
    return []
