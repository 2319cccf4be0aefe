"""Finds out how a worker wants its ranks numbered in `X-data-parallel-rank`.

On a node of a hybrid data-parallel group, ranks publish under their global numbers, say 2 and 3.
vLLM's Python server wants 0 and 1 in the header, and its Rust server 2 and 3. Neither says which
it is, so a request for one token tries it out.
"""

import asyncio
import logging
import time

from router.engines.apis import COMPLETIONS
from router.engines.client import CallFailed, WorkerClient
from router.fleet.worker import RANK_HEADER, Worker

log = logging.getLogger(__name__)
_JOIN_SECONDS = 1.0  # A refusal comes at once. Only an accepted trial waits behind other requests.
_TRIAL_SECONDS = 60.0
_PAUSE_SECONDS = 10.0


class RankCheck:
    """Owns the trials that keep one worker's `RankNumbering` true."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._ranks = [0]
        self._next_at = 0.0
        self._task: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def review(self, client: WorkerClient, *, is_joining: bool) -> None:
        """Start a trial if the ranks do not begin at 0, or the worker has refused a request."""
        numbering = self._worker.numbering
        ranks = [target.rank for target in self._worker.targets]
        if is_joining or ranks != self._ranks:
            self.close()
            self._task = None
            self._ranks = ranks
            self._next_at = 0.0
            numbering.offset = 0
            numbering.is_refused = False
            numbering.is_in_doubt = ranks[0] > 0
        is_due = (
            numbering.is_in_doubt or numbering.is_refused
        ) and time.monotonic() > self._next_at
        if is_due and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._settle(client, ranks))
            if is_joining:
                await asyncio.wait([self._task], timeout=_JOIN_SECONDS)

    async def _settle(self, client: WorkerClient, ranks: list[int]) -> None:
        numbering = self._worker.numbering
        before = numbering.offset
        try:
            # The last rank is tried, because only it is out of range under every wrong numbering.
            for offset in dict.fromkeys([before, 0, ranks[0]]):
                numbering.offset = offset
                if await self._accepts(client, {RANK_HEADER: str(ranks[-1] - offset)}):
                    numbering.is_refused = False
                    break
            else:
                numbering.offset = before
                was_refused, numbering.is_refused = (
                    numbering.is_refused,
                    await self._accepts(client, {}),
                )
                if numbering.is_refused and not was_refused:
                    log.warning("Worker %s refuses the router's rank header", self._worker.id)
            numbering.is_in_doubt = False
        except CallFailed:
            pass  # A busy or failing worker has settled nothing, so the doubt stays.
        self._next_at = time.monotonic() + _PAUSE_SECONDS

    async def _accepts(self, client: WorkerClient, headers: dict[str, str]) -> bool:
        body = COMPLETIONS.one_token_request(self._worker.model, "Hi")
        try:
            await client.call(COMPLETIONS.path, body, _TRIAL_SECONDS, **headers)
        except CallFailed as error:
            if error.status is None or error.status == 429 or error.status >= 500:
                raise
            return False
        return True
