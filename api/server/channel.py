"""What a route needs of a front end: a request's body, and a way to answer it."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from api.server.head import JSON_TYPE, Headers
from router.scheduling.memory import IncomingBody
from router.tasks import Interruptible


class ClientLeft(Exception):
    pass


class Channel(Protocol):
    """One request's link to its client. Answer with `send`, or with `begin`, `write` and `end`.

    A reply that was begun and never ended is cut, so that the client can tell.
    """

    task: asyncio.Task[Any]
    """The one in which the route runs."""
    promised_bytes: int
    """The body's Content-Length, or 0."""
    new_relay: Callable[..., Any] | None
    """Set by a front end that has a relay of its own, in place of the proxy's."""

    async def read_body(self, incoming: IncomingBody) -> None:
        """Raises `ClientLeft`, or whatever `incoming` does."""

    def watch(self, on_lost: Callable[[], object]) -> bool:
        """Call `on_lost` if the client leaves. Return False if it has left already."""

    def send(self, status: int, body: bytes, headers: Headers = (JSON_TYPE,)) -> int:
        """Send a whole reply, and return its status."""

    def begin(self, status: int, headers: Headers) -> None: ...

    def write(self, chunk: bytes) -> bool:
        """Return whether there is room for more. If not, await `drain`."""

    async def drain(self) -> None: ...

    def end(self, last: bytes = b"") -> None: ...


class ClientWatch(Interruptible):
    """Interrupts its `with` block with `ClientLeft` if the client disconnects."""

    __slots__ = ()

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel.task)
        if not channel.watch(self._on_lost):
            raise ClientLeft

    def _on_lost(self) -> None:
        self.interrupt(ClientLeft())
