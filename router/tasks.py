"""Background work that has an owner."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)


async def repeat(step: Callable[[], Awaitable[object]], pause: float | Callable[[], float]) -> None:
    """A fault in one round is logged, and does not end the rounds."""
    while True:
        try:
            await step()
        except Exception:
            log.exception("A background step failed, and will be tried again")
        await asyncio.sleep(pause() if callable(pause) else pause)


def let_others_catch_up() -> Awaitable[None]:
    """Let the other requests that are ready reach this same step first.

    Requests that take a step back to back find its code in the CPU's caches. That saves about an
    eighth of a small request's CPU on a busy router, and costs an idle one a turn of the loop.
    """
    return asyncio.sleep(0)


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """For a call that may hang, such as a download: the process can exit without it."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:  # noqa: BLE001  (raised again in the caller)
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


class Interruptible:
    """A `with` block in a task, which a callback can end with an error of its choice."""

    __slots__ = ("_error", "_task")

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self._task: asyncio.Task[Any] | None = task
        self._error: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task = self._task
        self._task = None
        # A cancellation that was not only ours goes on, to whoever else asked for it.
        if self._error and task and not task.uncancel() and kind is asyncio.CancelledError:
            try:
                raise self._error from None
            finally:
                self._error = None  # Its traceback refers back to this block.

    def interrupt(self, error: Exception) -> None:
        """Call from outside the task. It does nothing a second time, or after the block."""
        if self._task and not self._error:
            self._error = error
            self._task.cancel()


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and task.exception():
            log.error("A background task failed", exc_info=task.exception())

    async def close(self) -> None:
        # Cancelling again, because a library may take one cancellation for its own timeout.
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running, timeout=0.1)
