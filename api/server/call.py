"""A request as a route sees it."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from api.server.channel import Channel
from api.server.head import RequestHead
from router.scheduling.memory import REQUEST_BYTES, RequestMemory
from router.telemetry.requests.record import RequestRecord


class Call(Struct):
    """One request with its whole body, and the channel on which to answer it."""

    head: RequestHead
    channel: Channel
    memory: RequestMemory
    record: RequestRecord
    body: bytes = b""
    path_id: str = ""
    """The parameter in the route's path, if it has one."""

    def keep_only(self, other_bytes: int) -> None:
        """Parsing is over, so count only the body and these bytes that were made from it."""
        self.memory.settle(REQUEST_BYTES + len(self.body) + other_bytes)

    def drop_body(self, other_bytes: int = 0) -> None:
        """The body will not be sent again."""
        self.body = b""
        self.memory.settle(REQUEST_BYTES + other_bytes)


Handler = Callable[[Call], Awaitable[int]]
"""Sends the reply, and returns its status."""
