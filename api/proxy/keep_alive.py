"""Keeps a held stream open past the idle timeouts of clients and of proxies in front."""

import asyncio
from typing import Any, cast

import msgspec

from api.server.call import Call
from api.server.channel import Channel
from api.server.head import JSON_TYPE, Headers, id_headers
from router.engines.streams import error_of

BEGIN_SECONDS = 45.0  # nginx and most load balancers give up after 60 s of silence.
COMMENT_SECONDS = 10.0
_COMMENT = b": waiting for a worker\n\n"
_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise keep the comments to itself.
]
_ANTHROPIC_TYPES = {400: "invalid_request_error", 429: "rate_limit_error", 503: "overloaded_error"}


def error_events(api: str, status: int, body: bytes) -> bytes:
    """An error reply, as that API reports it inside a stream."""
    given = error_of(body)
    message = str(given.get("message") or given.get("detail") or f"The request got {status}.")
    error = {"message": message, "type": given.get("type"), "code": given.get("code", status)}
    if api == "messages":
        error["type"] = _ANTHROPIC_TYPES.get(status, "api_error")
        return _event({"type": "error", "error": error})
    if api != "responses":
        return b"data: %b\n\ndata: [DONE]\n\n" % msgspec.json.encode({"error": error})
    # OpenAI sends both events. Its SDKs raise at the first, and Codex reads only the second.
    code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(status, "server_error")
    failed = {"status": "failed", "output": [], "error": {"code": code, "message": message}}
    first = {"type": "error", "sequence_number": 0, "code": code, "message": message}
    last = {"type": "response.failed", "sequence_number": 1, "response": failed}
    return _event(first | {"error": error}) + _event(last)


def _event(data: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), msgspec.json.encode(data))


class KeepAlive:
    """Owns the timer of one held stream. Once it has sent the 200, it stands in for the channel."""

    def __init__(self, call: Call, api: str, request_id: bytes, waited_seconds: float) -> None:
        self._call = call
        self._channel = call.channel
        self._api = api
        self._request_id = request_id
        self._after(BEGIN_SECONDS - waited_seconds)

    def stop(self) -> None:
        """Call before the reply's own first byte, and when the request ends."""
        self._timer.cancel()

    def _after(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._comment)

    def _comment(self) -> None:
        channel = self._channel
        if self._call.channel is channel:
            channel.begin(200, [*_HEADERS, *id_headers(self._request_id)])
            self._call.channel = cast(Channel, _BegunChannel(channel, self._api))
        channel.write(_COMMENT)
        self._after(COMMENT_SECONDS)


class _BegunChannel:
    """A channel whose 200 has been sent, so that a later status can only be an event."""

    def __init__(self, channel: Channel, api: str) -> None:
        self._channel = channel
        self._api = api

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)

    def send(self, status: int, body: bytes, headers: Headers = (JSON_TYPE,)) -> int:
        self._channel.end(body if status < 300 else error_events(self._api, status, body))
        return status

    def begin(self, status: int, headers: Headers) -> None:
        """The worker's headers have come too late."""
