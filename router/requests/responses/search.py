"""Finds a response's home by asking the workers, where the router has no record of it."""

import asyncio

from router.engines.client import CallFailed
from router.errors import Unavailable, quoted
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker

_SEARCH_SECONDS = 3.0
_MAX_SEARCHES = 64
_CALLS_AT_ONCE = 32


class HomeSearch:
    """Owns the searches in progress, and bounds the calls that they make."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._searches = 0
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def find(self, response_id: str) -> str | None:
        """None only if every worker has denied having it. Otherwise the client should retry."""
        if self._searches >= _MAX_SEARCHES:
            raise Unavailable("home_unknown", "Too many responses are being looked for. Retry.")
        workers = [w for w in self._fleet.workers.values() if w.client and w.role != "prefill"]
        silent = {worker.id for worker in workers}
        asks = [asyncio.create_task(self._ask(worker, response_id)) for worker in workers]
        self._searches += 1
        try:
            for ask in asyncio.as_completed(asks, timeout=_SEARCH_SECONDS):
                worker, has_it = await ask
                if has_it:
                    return worker.id
                if has_it is not None:
                    silent.discard(worker.id)
        except TimeoutError:
            pass
        finally:
            self._searches -= 1
            for task in asks:
                task.cancel()
        if silent:
            raise Unavailable(
                "home_unknown",
                f"The response {quoted(response_id)} may be on {min(silent)}, which is not "
                "answering. Retry, or send the whole conversation.",
            )
        return None

    async def _ask(self, worker: Worker, response_id: str) -> tuple[Worker, bool | None]:
        assert worker.client is not None
        try:
            async with self._calls:
                await worker.client.call(f"/v1/responses/{response_id}", seconds=_SEARCH_SECONDS)
        except CallFailed as error:
            is_denial = error.is_absent or error.status == 400
            return worker, False if is_denial else None
        return worker, True
