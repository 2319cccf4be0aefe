"""Asks a worker whether it is well, and hands the findings to its `Health`."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from router.core.limits import OwnLimits
from router.fleet.client import CALL_SECONDS, CallFailed, WorkerClient
from router.fleet.ejection import ready_peers_of, strike
from router.fleet.fleet import Fleet
from router.fleet.health import Check
from router.fleet.progress import RequestKind
from router.fleet.worker import Worker

_JOINING_SECONDS = 25.0  # SGLang's /health runs the model, and gives itself 20 s.
_LONG_PROMPT_TOKENS = 2048
_PATIENCE_FOR_LONG_PROMPTS = 3
_PATIENCE_WITH_THE_LAST = 10  # No other worker could take its requests.
_NO_ROUTE = (404, 405)


class CheckResult(NamedTuple):
    error: CallFailed | None
    metrics: bytes | None = None


def _trial(kind: RequestKind, model: str | None) -> tuple[str, dict[str, Any]]:
    if kind.api == "embeddings":
        return "/v1/embeddings", {"model": model, "input": "Hi"}
    body = {"model": model, "max_tokens": 1, "stream": kind.streams}
    if kind.api == "completions":
        return "/v1/completions", body | {"prompt": "Hi"}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": "Hi"}]}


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

    def close(self) -> None:
        if self._trial:
            self._trial.cancel()

    async def examine(self, client: WorkerClient, *, is_thorough: bool) -> CheckResult:
        """Both routes are asked at once, so that a frozen worker costs one timeout."""
        return CheckResult(
            *await asyncio.gather(self._ask_health(client, is_thorough), self._ask_metrics(client))
        )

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
        if gauges.asleep:
            health.progress.quiet_since = None
            return
        if health.progress.quiet_seconds(now):
            is_last = not ready_peers_of(self._fleet, worker)
            health.review_silence(now, self._patience(), is_last=is_last)
        if health.wants_trial(now, self._stall_seconds) and (not self._trial or self._trial.done()):
            self._trial = asyncio.create_task(self._try(client))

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
                await _ask(client, "/health", _JOINING_SECONDS if is_slow else CALL_SECONDS)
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
            await client.call(*_trial(health.progress.kind, worker.model), self._patience())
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
