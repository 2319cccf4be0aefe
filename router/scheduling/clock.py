"""Joins the synchronous scheduler to the event loop."""

import asyncio
import math
import time

from router.scheduling.scheduler import Scheduler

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
