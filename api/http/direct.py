"""Lets a handler reach its client's socket without a task or an ASGI message for each chunk."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

CONNECTION = "kvrouter.connection"
"""A key of the ASGI scope. The picker's stream stands there too, and offers only `watch`."""


class _HeadWithBody:
    """Stands in for a transport, and keeps a reply's head until its body is written."""

    __slots__ = ("_head", "_transport", "close")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None
        self.close = transport.close

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._transport.writelines((self._head, data))


class DirectConnection(HttpToolsProtocol):
    """uvicorn's connection, which also offers itself to the request that it is running."""

    on_lost: Callable[[], object] | None = None
    is_lost = False
    _running: RequestResponseCycle

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        # `self.cycle` will not do, since it may be a later request of a pipeline.
        self._running = cycle
        cycle.scope[CONNECTION] = self  # type: ignore[literal-required]
        super()._start_asgi_task(cycle, app)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_lost = True
        if self.on_lost:
            self.on_lost()

    def watch(self, on_lost: Callable[[], object]) -> bool:
        """Call `on_lost` if the client leaves. Return False if it has left already."""
        if self.transport.is_closing():
            return False
        if not self.pipeline:  # A large body pauses reading, and a close would then go unseen.
            self.flow.resume_reading()
        self.on_lost = on_lost
        return True

    def expect_whole_reply(self) -> None:
        """The reply's head and whole body come next. One write for both saves a system call."""
        self._running.transport = _HeadWithBody(self.transport)  # type: ignore[assignment]

    def write_chunk(self, chunk: bytes) -> bool:
        """Send part of a reply that has begun. Return whether there is room for more."""
        cycle = self._running
        if self.transport.is_closing():
            return True
        if cycle.chunked_encoding:
            self.transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        else:
            cycle.expected_content_length -= len(chunk)
            self.transport.write(chunk)
        return not self.flow.write_paused

    async def drain(self) -> None:
        await self.flow.drain()


def connection_of(scope: Scope) -> DirectConnection:
    return scope[CONNECTION]  # type: ignore[no-any-return]
