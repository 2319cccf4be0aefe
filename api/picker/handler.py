"""Runs each of a gateway's requests through the proxy's own routes.

Keys, limits, parsing, scheduling, errors and metrics are therefore the proxy's, and only the relay,
which moves the bytes, differs.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from api.picker.relay import GatewayRelay
from api.picker.stream import GatewayStream, RequestStalled
from api.server.application import Application
from api.server.channel import ClientLeft
from api.server.head import JSON_TYPE, Headers, RequestHead
from router.errors import WorkerFailed
from router.scheduling.memory import IncomingBody

_WIND_DOWN_SECONDS = 1.0
_LARGEST_ANSWER_BYTES = 16 << 20
# Only plain segments, since an engine would end its path at a character such as "#".
_PREFIX_SEGMENT = re.compile(r"/[\w.~-]+(?=/)", re.ASCII)
_MOST_PREFIX_SEGMENTS = 8
# After these, a route of one word is another API's, as Ollama's /api/generate is.
_ANOTHER_API = re.compile(r"/(?:api|v\d+|v2/models/.+)/[^/]+\Z")


async def process(app: Application, stream: GatewayStream) -> None:
    """Serves one request: it ends in a pick and a relayed reply, or in the router's own answer."""
    with suppress(ClientLeft, RequestStalled):
        head = await stream.read_head()
        head.path = _route_path(app, head.path)
        channel = _GatewayChannel(app, head, stream)
        try:
            await asyncio.shield(channel.task)
        except asyncio.CancelledError:
            stream.mark_lost()
            await asyncio.wait([channel.task], timeout=_WIND_DOWN_SECONDS)
            raise
        finally:
            channel.task.cancel()
        if channel.answer:
            await stream.send_immediate(*channel.answer)
    await stream.close()


def _route_path(app: Application, path: str) -> str:
    """The longest end of the path that is a route. A gateway strips prefixes after the pick."""
    rest = path
    for _ in range(_MOST_PREFIX_SEGMENTS + 1):
        if app.is_picker_route(rest):
            return path if rest.count("/") == 1 and _ANOTHER_API.search(path) else rest
        if not (segment := _PREFIX_SEGMENT.match(rest)):
            break
        rest = rest[segment.end() :]
    return path


class _GatewayChannel:
    """The picker's `Channel`: gives a route the request's body, and collects its own answer."""

    def __init__(self, app: Application, head: RequestHead, stream: GatewayStream) -> None:
        self._stream = stream
        self.watch = stream.watch
        self.new_relay: Callable[..., Any] | None = partial(GatewayRelay, stream)
        length = head.header(b"content-length", b"")
        self.promised_bytes = int(length) if length.isdigit() and len(length) < 20 else 0
        self.answer: tuple[int, Headers, bytes] | None = None
        self._begun: tuple[int, Headers] = (500, ())
        self._written = bytearray()
        # gRPC cancels its own task when a client leaves, but to the application a cancellation
        # means that the router is stopping. So it runs in another, and is told of a disconnect.
        self.task: asyncio.Task[Any] = asyncio.create_task(app.serve(head, self))

    async def read_body(self, incoming: IncomingBody) -> None:
        has_more = True
        while has_more:
            piece, has_more = await self._stream.read_body_piece()
            incoming.add(piece)

    def send(self, status: int, body: bytes, headers: Headers = (JSON_TYPE,)) -> int:
        others = [pair for pair in headers if pair[0] != b"content-length"]
        self.answer = (status, [*others, (b"content-length", b"%d" % len(body))], body)
        return status

    def begin(self, status: int, headers: Headers) -> None:
        self._begun = (status, headers)

    def write(self, chunk: bytes) -> bool:
        self._written += chunk
        if len(self._written) > _LARGEST_ANSWER_BYTES:
            raise WorkerFailed(
                "reply_too_large", "The picker passes at most 16 MiB on this route. Use the proxy."
            )
        return True

    async def drain(self) -> None:
        """Nothing is sent before the answer is whole."""

    def end(self, last: bytes = b"") -> None:
        self.write(last)
        status, headers = self._begun
        self.send(status, bytes(self._written), headers)
