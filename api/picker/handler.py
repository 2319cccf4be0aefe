"""Runs each of a gateway's requests through the proxy's own routes.

The picker is an ASGI server for the application. Keys, limits, parsing, scheduling, errors and
metrics are therefore the proxy's, and only the relay, which moves the bytes, differs.
"""

import asyncio
from contextlib import suppress
from functools import partial

from starlette.types import ASGIApp, Message, Scope

from api.http.asgi import GATEWAY_RELAY, ClientLeft
from api.http.direct import CONNECTION
from api.picker.relay import GatewayRelay
from api.picker.stream import GatewayStream, RequestStalled
from router.core.errors import WorkerFailed

_WIND_DOWN_SECONDS = 1.0
_LARGEST_ANSWER_BYTES = 16 << 20


async def process(app: ASGIApp, stream: GatewayStream) -> None:
    """Serves one request: it ends in a pick and a relayed reply, or in the router's own answer."""
    with suppress(ClientLeft, RequestStalled):
        scope = await stream.read_head()
        scope[GATEWAY_RELAY] = partial(GatewayRelay, stream)
        scope[CONNECTION] = stream
        channels = _AsgiChannels(stream)
        await _run(app, scope, channels, stream)
        await channels.send_answer()
    await stream.close()


async def _run(
    app: ASGIApp, scope: Scope, channels: "_AsgiChannels", stream: GatewayStream
) -> None:
    # gRPC cancels this task when a client leaves, but to the application a cancellation means
    # that the router is stopping. So it runs in a task of its own, and is told of a disconnect.
    request = asyncio.ensure_future(app(scope, channels.receive, channels.send))
    try:
        await asyncio.shield(request)
    except asyncio.CancelledError:
        stream.mark_lost()
        await asyncio.wait([request], timeout=_WIND_DOWN_SECONDS)
        raise
    finally:
        request.cancel()


class _AsgiChannels:
    """Gives the application the request's body, and collects any answer of its own."""

    def __init__(self, stream: GatewayStream) -> None:
        self._stream = stream
        self._has_more_body = True
        self._start: Message = {}
        self._answer = bytearray()
        self._is_answer_whole = False

    async def receive(self) -> Message:
        with suppress(ClientLeft):
            if self._has_more_body:
                piece, self._has_more_body = await self._stream.read_body_piece()
                return {"type": "http.request", "body": piece, "more_body": self._has_more_body}
            await asyncio.Future()  # Routes learn of a disconnect through `GatewayStream.watch`.
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            self._answer.clear()
            return
        self._answer += message.get("body", b"")
        if len(self._answer) > _LARGEST_ANSWER_BYTES:
            raise WorkerFailed(
                "reply_too_large", "The picker passes at most 16 MiB on this route. Use the proxy."
            )
        self._is_answer_whole = not message.get("more_body")

    async def send_answer(self) -> None:
        if self._is_answer_whole:
            start = self._start
            await self._stream.send_immediate(
                start["status"], start["headers"], bytes(self._answer)
            )
