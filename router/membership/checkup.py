"""Asks a worker whether it is well, and hands the findings to its `Health`."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from router.engines.apis import CHAT, COMPLETIONS
from router.engines.client import CALL_SECONDS, CallFailed, WorkerClient
from router.fleet.ejection import ready_peers_of, strike
from router.fleet.fleet import Fleet
from router.fleet.health import Check
from router.fleet.worker import Target, Worker
from router.limits import OwnLimits
from router.membership.pause import HEALTH_SECONDS, PauseCheck

_LONG_PROMPT_TOKENS = 2048
_PATIENCE_FOR_LONG_PROMPTS = 3
_PATIENCE_WITH_THE_LAST = 10  # No other worker could take its requests.
_NUDGE_SECONDS = 2.0
_RESUMING_SECONDS = 1.5  # Each worker is checked at least once in this time, by default.
_NO_ROUTE = (404, 405)


class CheckResult(NamedTuple):
    error: CallFailed | None
    metrics: bytes | None = None


def _trial(worker: Worker, rank: int | None = None) -> tuple[str, dict[str, Any]]:
    """The cheapest request of the kind that the worker last served."""
    kind, model, route = worker.health.progress.kind, worker.model, worker.engine.token_route
    if route and kind.api == route.name:  # A trainer's engine may have no tokenizer.
        return route.path, route.one_token_request(model, [0], rank) | {"stream": kind.streams}
    if kind.api == "embeddings":
        return "/v1/embeddings", {"model": model, "input": "Hi"}
    api = COMPLETIONS if kind.api == "completions" else CHAT
    return api.path, api.one_token_request(model, "Hi") | {"stream": kind.streams}


class Checkup:
    """Owns the calls that test one worker: its health route, and a trial when in doubt."""

    def __init__(
        self,
        worker: Worker,
        fleet: Fleet,
        limits: OwnLimits,
        fallbacks: Counter[str],
        stall_seconds: float,
    ) -> None:
        self._worker = worker
        self._fleet = fleet
        self._limits = limits
        self._fallbacks = fallbacks
        self._stall_seconds = stall_seconds
        self._lacks_ready_route = False
        self._trial: asyncio.Task[None] | None = None
        self._pause = PauseCheck(worker, self._on_resumed)

    def close(self) -> None:
        self._pause.close()
        if self._trial:
            self._trial.cancel()

    async def examine(self, client: WorkerClient, *, is_thorough: bool) -> CheckResult:
        """The routes are asked at once, so that a frozen worker costs one timeout."""
        error, metrics, _ = await asyncio.gather(
            self._ask_health(client, is_thorough),
            self._ask_metrics(client),
            self._pause.ask(client),
        )
        return CheckResult(await self._pause.excuse(client, error), metrics)

    def judge(self, client: WorkerClient, finding: CheckResult, now: float) -> None:
        worker = self._worker
        health = worker.health
        error = finding.error
        if error and error.is_own_limit:
            self._limits.reached(str(error), now)
            return
        if error is None:
            check = Check.PASSED
        elif not error.is_silence:
            check = Check.FAILED if error.status else Check.REFUSED
        else:
            check = Check.SILENT if finding.metrics is None else Check.SLOW
        gauges = worker.gauges
        has_work = any(gauges.running.values()) or any(gauges.waiting.values())
        counters = None if finding.metrics is None else gauges.progress
        health.progress.note_counters(counters)
        health.key_refused = bool(error and error.is_refusal)
        health.on_check(check, str(error), now, has_work=has_work and counters is not None)
        if gauges.asleep or health.is_paused:
            health.progress.quiet_since = None
            for target in worker.targets:
                target.index.expects_full_clear = True
            return
        if health.progress.quiet_seconds(now):
            is_last = not ready_peers_of(self._fleet, worker)
            health.review_silence(now, self._patience(), is_last=is_last)
        if health.wants_trial(now, self._stall_seconds) and (not self._trial or self._trial.done()):
            self._trial = asyncio.create_task(self._try(client))

    async def _on_resumed(self, client: WorkerClient) -> None:
        await self._learn_caches(client)
        worker = self._worker
        if worker.removed or not worker.model or ready_peers_of(self._fleet, worker):
            return
        # A fleet resumes together, and the first to be seen must not get every held request.
        healths = [peer.health for peer in self._fleet.model(worker.model).workers]
        worker.health.is_resuming = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESUMING_SECONDS):
                while any(health.is_paused and not health.is_resuming for health in healths):
                    await asyncio.sleep(_RESUMING_SECONDS / 30)
        for health in healths:
            if health.is_resuming:
                health.note_paused(False)

    async def _learn_caches(self, client: WorkerClient) -> None:
        """A pause usually empties the caches, which must be known before held requests go."""
        worker, now = self._worker, time.monotonic()
        idle = []
        for target in worker.targets:
            if not worker.hears_events(target, now):
                target.index.clear()
            elif target.index.entries and not target.load.requests:
                target.index.expects_full_clear = True
                idle.append(target)
        if worker.engine.announces_only_in_a_step:
            await asyncio.gather(*(self._nudge(client, target) for target in idle))

    async def _nudge(self, client: WorkerClient, target: Target) -> None:
        """One step of the engine sends the events that it has kept back."""
        rank = target.header_rank if target.pin else None
        with suppress(CallFailed):
            await client.call(*_trial(self._worker, rank), _NUDGE_SECONDS, **target.pin)

    def _patience(self) -> float:
        """Nothing moves during one step, and a step of a long prefill is slow."""
        worker = self._worker
        tokens = sum(target.load.tokens for target in worker.targets)
        share = min(1.0, tokens / max(1, worker.active_requests) / _LONG_PROMPT_TOKENS)
        has_peers = ready_peers_of(self._fleet, worker)
        most = _PATIENCE_FOR_LONG_PROMPTS if has_peers else _PATIENCE_WITH_THE_LAST
        return self._stall_seconds * (1 + (most - 1) * share**2)

    async def _ask_health(self, client: WorkerClient, is_thorough: bool) -> CallFailed | None:
        engine = self._worker.engine
        health = self._worker.health
        # SGLang's /health would time out in a long step, and then fail its /ready as well.
        is_joining = not (health.up or (health.is_stalled and health.passed_last_check))
        self._lacks_ready_route &= not is_joining
        route = None if self._lacks_ready_route else engine.ready_route
        try:
            # Only /health makes SGLang's /ready pass again after a failure.
            if is_joining or not (route or (engine.health_generates and not is_thorough)):
                is_slow = is_joining and engine.health_generates
                await _ask(client, "/health", HEALTH_SECONDS if is_slow else CALL_SECONDS)
            if route:
                self._lacks_ready_route = not await _ask(client, route, CALL_SECONDS)
        except CallFailed as error:
            return error
        return None

    async def _ask_metrics(self, client: WorkerClient) -> bytes | None:
        with suppress(CallFailed):  # Many servers have no metrics.
            return await client.call("/metrics", seconds=CALL_SECONDS)
        return None

    async def _try(self, client: WorkerClient) -> None:
        worker = self._worker
        health = worker.health
        self._fallbacks["trial"] += 1
        try:
            await client.call(*_trial(worker), self._patience())
        except CallFailed as error:
            if error.is_silence or error.is_own_limit or error.status in (429, 503):
                return
            if error.status is None or (error.status >= 500 and not error.is_absent):
                strike(self._fleet, worker, str(error), time.monotonic())
                return
        health.trial_passed()  # A worker that rejects the trial gets the benefit of the doubt.


async def _ask(client: WorkerClient, route: str, seconds: float) -> bool:
    """Return whether the server has this route."""
    try:
        await client.call(route, seconds=seconds)
    except CallFailed as error:
        if error.status not in _NO_ROUTE:
            raise
        return False
    return True
