"""Takes a request through its waits and attempts on the event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from router.errors import NotFound, RouterError, Unavailable
from router.fleet.worker import Worker
from router.requests.faults import Fault
from router.requests.request import Request
from router.requests.states import State
from router.tasks import Interruptible

T = TypeVar("T")


class WholeReply(NamedTuple):
    status: int
    body: bytes
    headers: list[tuple[bytes, bytes]]


class AttemptFailed(Exception):
    """A worker did not serve the request. `reply` is what it answered, if it did."""

    def __init__(
        self, worker: Worker, why: str, fault: Fault, reply: WholeReply | None = None
    ) -> None:
        super().__init__(why)
        self.worker = worker
        self.fault = fault
        self.reply = reply


async def until_sent(request: Request, on_held: Callable[[], None] = lambda: None) -> None:
    """Submit a request, and wait while it is held. The caller must `finish` it."""
    request.submit(time.monotonic())
    if request.state is not State.HELD:
        return
    on_held()
    outcomes: asyncio.Queue[RouterError | None] = asyncio.Queue(1)
    request.on_released = outcomes.put_nowait
    if refusal := await outcomes.get():
        raise refusal


async def with_retries(
    request: Request, attempt: Callable[[], Awaitable[T]], on_held: Callable[[], None]
) -> T | WholeReply:
    """What the attempt that succeeded returned, or else the last worker's own error reply."""
    last_reply = None
    try:
        while True:
            try:
                await until_sent(request, on_held)
                return await attempt()
            except (Unavailable, NotFound):
                if not request.attempts.failures:
                    raise
                break  # The failures say more than that no worker is left.
            except AttemptFailed as failure:
                last_reply, now = failure.reply, time.monotonic()
                request.on_failure(failure.worker, str(failure), failure.fault, now)
            if (retry_at := request.attempts.next_at(now)) is None:
                break
            if retry_at > now:
                await asyncio.sleep(retry_at - now)
    finally:
        request.finish(time.monotonic())
    if last_reply is None:
        raise request.error()
    return last_reply


class WorkerWatch(Interruptible):
    """Interrupts its `with` block with `AttemptFailed` if the request's worker is given up."""

    __slots__ = ("_request",)

    def __init__(self, request: Request, task: asyncio.Task[Any]) -> None:
        super().__init__(task)
        self._request = request
        request.on_worker_lost = self._on_lost

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._request.on_worker_lost = None
        super().__exit__(kind)

    def _on_lost(self, worker: Worker, why: str) -> None:
        self.interrupt(AttemptFailed(worker, why, Fault.LOST))
