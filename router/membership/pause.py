"""Tells an engine that was paused on purpose, as for a weight update, from one that has failed."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec import Struct

from router.engines.client import CallFailed, WorkerClient
from router.fleet.worker import Worker

HEALTH_SECONDS = 25.0  # SGLang's /health runs the model, and gives itself 20 s.
_AT_ONCE_SECONDS = 0.5


class _Paused(Struct):
    is_paused: bool


class PauseCheck:
    """Owns the calls that keep one worker's `health.is_paused` true to its engine."""

    def __init__(
        self, worker: Worker, on_resumed: Callable[[WorkerClient], Awaitable[None]]
    ) -> None:
        """`on_resumed` runs when a pause has ended, before the worker takes traffic again."""
        self._worker = worker
        self._on_resumed = on_resumed
        self._lacks_route = False
        self._health_call: asyncio.Task[CallFailed | None] | None = None

    def close(self) -> None:
        if self._health_call:
            self._health_call.cancel()

    async def ask(self, client: WorkerClient) -> None:
        """For an engine that says so on a route of its own, as vLLM does where it can be paused."""
        route, health = self._worker.engine.paused_route, self._worker.health
        self._lacks_route &= health.up  # A restarted engine may have other flags.
        if route is None or self._lacks_route:
            return
        try:
            await self._note(client, (await client.json(route, _Paused)).is_paused)
        except CallFailed as error:
            if error.is_absent or error.status == 200:
                self._lacks_route = True
                health.note_paused(False)

    async def excuse(self, client: WorkerClient, error: CallFailed | None) -> CallFailed | None:
        """A health check's error, or None if a pause explains it.

        SGLang fails /ready while it is paused, starting or stopping. Only in a pause does /health
        then keep its caller waiting, and that call also makes /ready pass again afterwards.
        """
        health = self._worker.health
        if self._worker.engine.ready_route is None:
            return error
        may_be_paused = health.up or not health.ejections  # An ejected worker has failed first.
        is_paused = bool(error and error.status == 503 and may_be_paused)
        if is_paused and (self._health_call is None or self._health_call.done()):
            health.note_paused(True)
            call = self._health_call = asyncio.create_task(_ask_health(client))
            await asyncio.wait([call], timeout=_AT_ONCE_SECONDS)
            is_paused = not (call.done() and call.result())
        await self._note(client, is_paused)
        return None if is_paused else error

    async def _note(self, client: WorkerClient, is_paused: bool) -> None:
        if self._worker.health.is_paused and not is_paused:
            await self._on_resumed(client)
        self._worker.health.note_paused(is_paused)


async def _ask_health(client: WorkerClient) -> CallFailed | None:
    try:
        await client.call("/health", seconds=HEALTH_SECONDS)
    except CallFailed as error:
        return error
    return None
