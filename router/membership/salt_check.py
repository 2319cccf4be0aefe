"""Tries out whether a worker keeps tenants' caches apart.

An engine that ignores `cache_salt` still answers 200. So each API gets one prompt twice under one
salt, which must hit, and then under another, which must not.
"""

import asyncio
import logging
import random
import secrets
from collections.abc import Collection, Coroutine
from contextlib import suppress

from router.engines.apis import APIS, QUESTION_APIS
from router.engines.build import EngineBuild, if_offered
from router.engines.client import CallFailed, WorkerClient
from router.engines.text import Json
from router.fleet.salt_proof import SaltProof
from router.fleet.worker import Worker

log = logging.getLogger(__name__)
TRIAL_ID_PREFIX = "kvrouter-salt-check-"
_NOTICE = "salt_ignored"
_JOIN_SECONDS = 2.0
_PATIENCE_SECONDS = 15.0  # After this, a busy engine is judged by its release until it answers.
_REPLY_SECONDS = 600.0
_RETRY_SECONDS = 30.0
_PLAIN_TOKENS = range(200, 250)  # Every vocabulary has these, even one of bytes.
_LEAST_WORDS = 320  # Offload tiers store whole chunks, which LMCache makes 256 tokens long.


class SaltCheck:
    """Owns the trials that keep one worker's `SaltProof` true."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._process: tuple[object, ...] = ()
        self._task: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    def forget(self) -> None:
        """The engine may come back with another release or other flags."""
        self.close()
        self._worker.salt_proof = None
        self._worker.notices.pop(_NOTICE, None)

    async def review(self, client: WorkerClient, *, is_joining: bool) -> None:
        """Start the trials, unless this engine process has had them."""
        worker = self._worker
        has_events = bool(worker.followers)
        process = (worker.engine, worker.model, worker.gauges.started_at, has_events, client.key)
        if process != self._process:
            self._process = process
            self.forget()
        if self._task is None and not worker.gauges.asleep:
            self._task = asyncio.create_task(self.prove(client))
            if is_joining:
                await asyncio.wait([self._task], timeout=_JOIN_SECONDS)

    async def prove(self, client: WorkerClient, *, retries: bool = True) -> None:
        """Set the worker's proof. What a busy or failing engine left open is tried again."""
        worker = self._worker
        build: EngineBuild | None = None
        trials: dict[str, bool] = {}
        untried = set(_triable_apis(worker))

        def publish() -> None:
            has_events = bool(worker.followers)
            self._publish(
                SaltProof(worker.engine, build or EngineBuild(), dict(trials), has_events)
            )

        async def ask_for_build() -> None:
            nonlocal build
            build = build or await worker.engine.read_build(client, _REPLY_SECONDS)

        async def run_trial(api: str) -> None:
            if (is_kept_apart := await if_offered(_trial(worker, client, api), None)) is not None:
                trials[api] = is_kept_apart
            untried.remove(api)

        while True:
            async with asyncio.TaskGroup() as group:
                steps = [ask_for_build(), *map(run_trial, sorted(untried))]
                pending = {group.create_task(_unless_failing(step)) for step in steps}
                while pending:
                    _, pending = await asyncio.wait(pending, timeout=_PATIENCE_SECONDS)
                    publish()
            if not retries or (build and not untried):
                return
            await asyncio.sleep(_RETRY_SECONDS)

    def _publish(self, proof: SaltProof) -> None:
        worker = self._worker
        worker.salt_proof = proof
        before = worker.notices.pop(_NOTICE, None)
        if complaint := complaint_about(proof):
            worker.notices[_NOTICE] = complaint
            if complaint != before:
                log.warning("Worker %s: %s", worker.id, complaint)


def complaint_about(proof: SaltProof) -> str | None:
    by_cause: dict[str, list[str]] = {}
    # Most fleets serve no trainer, so a token route is named only once a trial has failed on it.
    for api in {**QUESTION_APIS, **proof.trials}:
        if cause := proof.why_not(api):
            by_cause.setdefault(cause, []).append(api)
    if not by_cause:
        return None
    causes = "; ".join(f"on {', '.join(apis)}, {cause}" for cause, apis in by_cause.items())
    fix = "Use a release and flags that honour it"
    if "report no hits" in causes:
        fix = f"{proof.engine.cached_tokens_fix} Or upgrade it"
    return (
        f"It is not known to honour `cache_salt`: {causes}. Isolated tenants' requests on those "
        f"APIs go to other workers, or get 503. {fix}, or give the tenants `isolated: false`."
    )


async def _unless_failing(step: Coroutine[None, None, None]) -> None:
    with suppress(CallFailed):
        await step


def _triable_apis(worker: Worker) -> Collection[str]:
    if worker.role != "both" and not worker.engine.decodes_alone:
        return ()  # It serves only as one of a pair.
    # On another rank, a prompt would miss whatever its salt.
    unpinned = worker.engine.ignores_rank_on if worker.targets[0].pin else ()
    is_adrift = len(worker.targets) > 1 and not worker.targets[0].pin
    own = [route.name] if (route := worker.engine.token_route) else []
    return () if is_adrift else {*QUESTION_APIS, *own}.difference(unpinned)


async def _trial(worker: Worker, client: WorkerClient, api: str) -> bool | None:
    """Whether another salt misses, or None if the engine reports no hit to begin with."""
    path, body = _trial_request(worker, api)

    async def cached_tokens(salt: str) -> int | None:
        reader, salted = APIS[path].usage_reader(), body | {"cache_salt": salt}
        headers = worker.targets[0].pin | {"x-request-id": TRIAL_ID_PREFIX + secrets.token_hex(8)}
        reader.feed(await client.call(path, salted, _REPLY_SECONDS, **headers))
        return reader.usage.cached_tokens

    own, other = secrets.token_hex(16), secrets.token_hex(16)
    await cached_tokens(own)
    return not await cached_tokens(other) if await cached_tokens(own) else None


def _trial_request(worker: Worker, api: str) -> tuple[str, Json]:
    target = worker.targets[0]
    # A hit needs three blocks where the engine speculates, and loses the last one.
    words = max(_LEAST_WORDS, 3 * target.index.shape.block_size)
    words = min(words, (worker.max_model_len or 2 * words) // 2)
    if api in QUESTION_APIS:
        text = f"{secrets.token_hex(8)} " + "the tide is high and " * (words // 5)
        return QUESTION_APIS[api].path, QUESTION_APIS[api].one_token_request(worker.model, text)
    route = worker.engine.token_route
    assert route is not None
    tokens = random.choices(_PLAIN_TOKENS, k=words)
    rank = target.header_rank if target.pin else None
    return route.path, route.one_token_request(worker.model, tokens, rank)
