"""Joins the synchronous scheduler to the event loop."""

import asyncio
import math
import time
from typing import Any

from router.core.errors import RouterError
from router.core.tasks import Interruptible
from router.fleet.worker import Worker
from router.scheduling.scheduler import Scheduler
from router.scheduling.submission import Assignment
from router.scheduling.tracker import RequestTracker

_LONGEST_SLEEP_SECONDS = 0.1  # Reservations expire and estimates age even when nothing is held.


class SchedulerClock:
    """Owns the timer that calls `Scheduler.tick`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle = self._loop.call_soon(self._tick)
        scheduler.on_earlier_wake = self._set_timer

    def close(self) -> None:
        self._scheduler.on_earlier_wake = lambda: None
        self._timer.cancel()

    def _set_timer(self, longest: float = math.inf) -> None:
        self._timer.cancel()
        delay = min(longest, self._scheduler.next_wake - time.monotonic())
        self._timer = self._loop.call_later(max(0.0, delay), self._tick)

    def _tick(self) -> None:
        try:
            self._scheduler.tick(time.monotonic())
        finally:
            self._set_timer(_LONGEST_SLEEP_SECONDS)


async def assigned(tracker: RequestTracker) -> Assignment:
    """Submit a request, and wait while it is held. The caller must `finish` the tracker."""
    held: asyncio.Future[Assignment | RouterError] | None = None

    def deliver(outcome: Assignment | RouterError) -> None:
        if held and not held.done():
            held.set_result(outcome)

    if (pause := tracker.retry_at - time.monotonic()) > 0:
        await asyncio.sleep(pause)
    if assignment := tracker.submit(deliver, time.monotonic()):
        return assignment
    held = asyncio.get_running_loop().create_future()
    outcome = await held
    if isinstance(outcome, RouterError):
        raise outcome
    return outcome


class WorkerLost(Exception):
    """A worker has stopped responding, and will never end the request that it has."""

    def __init__(self, worker: Worker, why: str) -> None:
        super().__init__(why)
        self.worker = worker


class WorkerWatch(Interruptible):
    """Interrupts its `with` block with `WorkerLost` if the request's worker is given up."""

    __slots__ = ("_tracker",)

    def __init__(self, tracker: RequestTracker, task: asyncio.Task[Any]) -> None:
        super().__init__(task)
        self._tracker = tracker
        tracker.on_worker_lost = self._on_lost

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._tracker.on_worker_lost = None
        super().__exit__(kind)

    def _on_lost(self, worker: Worker, why: str) -> None:
        self.interrupt(WorkerLost(worker, why))
