"""The `Channel` of a request that came over HTTP."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.types import Message, Receive, Send

from api.server.channel import ClientLeft
from api.server.head import JSON_TYPE, Headers, RequestHead
from api.server.protocol import CONNECTION, Connection
from router.scheduling.memory import IncomingBody, MemoryBudget, RequestMemory

_LENGTH = b"content-length"
_WITHOUT_BODY = (204, 304)


class HttpChannel:
    """Speaks ASGI to uvicorn without waiting, so that a relayed token wakes no task.

    uvicorn's `send` waits only while the client is behind in reading. Messages then wait here.
    """

    new_relay: Callable[..., Any] | None = None

    def __init__(
        self, head: RequestHead, receive: Receive, send: Send, memory: MemoryBudget
    ) -> None:
        self.task: asyncio.Task[Any] = asyncio.current_task()  # type: ignore[assignment]
        # The parser has checked the digits, but allows more leading zeros than `int` does.
        self.promised_bytes = int(head.header(_LENGTH, b"").lstrip(b"0") or 0)
        self._connection: Connection = head.scope[CONNECTION]
        self._cycle = self._connection.running_cycle
        self._flow = self._connection.flow
        self._socket = self._connection.socket
        self._receive = receive
        self._send = send
        self._budget = memory
        self._awaits_continue = head.header(b"expect") is not None
        self._waiting: deque[Message] = deque()
        self._last_bytes = 0
        self._has_begun = False
        self._has_ended = False

    async def read_body(self, incoming: IncomingBody) -> None:
        self._awaits_continue = False
        has_more = True
        while has_more:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            incoming.add(message.pop("body"))
            has_more = message["more_body"]

    def watch(self, on_lost: Callable[[], object]) -> bool:
        self._connection.on_lost = on_lost
        return not self._socket.is_closing()

    def send(self, status: int, body: bytes, headers: Headers = (JSON_TYPE,)) -> int:
        if not self._has_begun:  # A reply that has begun is cut instead.
            others = [pair for pair in headers if pair[0] != _LENGTH]
            self._socket.cork()
            try:
                self.begin(status, [*others, (_LENGTH, b"%d" % len(body))])
                self.end(body)
            finally:
                self._socket.uncork()
        return status

    def begin(self, status: int, headers: Headers) -> None:
        if status in _WITHOUT_BODY:
            headers = [pair for pair in headers if pair[0] != _LENGTH]
        if self._awaits_continue:  # The next request would be taken for the body that never came.
            headers = [*headers, (b"connection", b"close")]
        self._has_begun = True
        self._put({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, chunk: bytes) -> bool:
        self._last_bytes = size = len(chunk)
        if chunk and self._cycle.chunked_encoding and not self._waiting:
            # Passing each streamed token as an ASGI message takes a quarter more CPU.
            self._socket.write(b"%x\r\n%b\r\n" % (size, chunk))
        else:
            self._put({"type": "http.response.body", "body": chunk, "more_body": True})
        return not (self._waiting or self._flow.write_paused)

    def end(self, last: bytes = b"") -> None:
        self._last_bytes = len(last)
        self._put({"type": "http.response.body", "body": last})
        self._has_ended = True

    async def drain(self) -> None:
        """What the client has left unread counts against the memory budget meanwhile."""
        unread = RequestMemory(self._budget)
        try:
            while self._waiting or self._flow.write_paused:
                # Under TLS, the socket does not tell of the piece that it is sending.
                in_socket = max(self._socket.buffered_bytes(), self._last_bytes)
                unread.settle(in_socket + sum(len(m.get("body", b"")) for m in self._waiting))
                await self._flow.drain()
                if self._waiting and not self._flow.write_paused:
                    await self._send(self._waiting.popleft())
        finally:
            unread.release()

    async def finish(self) -> None:
        """Call when the route has returned."""
        if self._waiting or self._flow.write_paused:
            with suppress(asyncio.CancelledError):  # The router is stopping.
                await self.drain()
        if self._waiting or not self._has_ended:
            self._connection.cut_reply()

    def _put(self, message: Message) -> None:
        if self._waiting or self._flow.write_paused:
            self._waiting.append(message)
            return
        for _ in self._send(message).__await__():
            raise RuntimeError("uvicorn waited, although the client has room.")
