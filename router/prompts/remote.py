"""Asks a worker for a request's tokens, under a deadline and behind a circuit breaker."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from router.engines.client import CallFailed
from router.engines.rendering.common import TemplateTraits
from router.engines.rendering.rules import MALFORMED
from router.engines.text import ApiName, Json, PromptText
from router.engines.tokenize_routes import (
    TOKENIZE,
    WorkerTokens,
    render,
    tokenize,
    tokenize_routes_for,
)
from router.engines.trait_trials import TRIAL_CHATS, traits_shown_by
from router.fleet.worker import Worker

_FAILURES_TO_OPEN = 2
_OPEN_SECONDS = 10.0
_FAILURE_SECONDS = 60.0
_MAX_TENANTS_APART = 8
_ABSENT_SECONDS = 60.0
_MAX_CALLS = 512
_WORKERS_TRIED = 4
_RECENT_ASKS = 20
_REFUSALS_TO_SHOW = 3
_REFUSAL_SECONDS = 600.0


@dataclass(slots=True)
class _Breaker:
    """A run of failed calls."""

    failures: int = 0
    failed_at: float = 0.0
    open_until: float = 0.0
    error: str | None = None
    """Set once it has opened."""


class RemoteTokenizer:
    """Owns the asking of one model's workers: whose turn it is, and which routes fail."""

    def __init__(self) -> None:
        self._calls = self._turn = 0
        self._breakers: dict[str | None, _Breaker] = {}
        """By tenant, since a body may be at fault. Beyond the first few, all share that of None."""
        self._absent_until: WeakKeyDictionary[Worker, dict[str, float]] = WeakKeyDictionary()
        self._refusals: defaultdict[ApiName, deque[tuple[float, str] | None]] = defaultdict(
            lambda: deque(maxlen=_RECENT_ASKS)
        )

    async def ask(
        self,
        workers: Sequence[Worker],
        model: str,
        text: PromptText,
        seconds: float,
        *,
        render_only: bool,
    ) -> tuple[WorkerTokens, Worker] | None:
        """`workers` all run one engine."""
        now = time.monotonic()
        breaker = self._breakers.get(self._owner(text.tenant, now))
        if (breaker and now < breaker.open_until) or self._calls >= _MAX_CALLS:
            return None
        routes = tokenize_routes_for(text, workers[0].engine.rendering, render_only=render_only)
        able = self._in_turn(workers, routes, now)
        if not able:
            return None
        if breaker and breaker.error:  # While workers fail, one call at a time tries them.
            breaker.open_until = now + seconds
        self._calls += 1
        worker = able[0]
        try:
            async with asyncio.timeout(seconds):
                for worker in able:
                    if answer := await self._ask_one(worker, routes, model, text, now):
                        self._breakers.pop(self._owner(text.tenant, now), None)
                        self._refusals[text.api].append(None)
                        return answer, worker
        except TimeoutError:
            self._failed(text.tenant, f"{worker.id} took over {seconds:g} s")
        except CallFailed as error:
            if not _is_about_the_body(error):
                self._failed(text.tenant, f"{worker.id}: {error}")
            elif text.is_traffic:
                self._refusals[text.api].append((now, f"{worker.id}: {error}"))
        except MALFORMED:
            pass
        finally:
            self._calls -= 1
        return None

    async def find_traits(self, workers: Sequence[Worker], model: str) -> TemplateTraits | None:
        """Learn from trial chats what the model's template would have told. None if that fails."""
        able = self._in_turn(workers, [TOKENIZE], time.monotonic())
        if not able:
            return None
        client, rules = able[0].client, able[0].engine.rendering

        async def tokens_of(chat: Json) -> bytes | None:
            assert client is not None
            try:
                return (await tokenize(client, model, PromptText(chat, 0), rules)).tokens
            except CallFailed as error:
                if _is_about_the_body(error):
                    return None
                raise

        try:
            return traits_shown_by([await tokens_of(chat) for chat in TRIAL_CHATS], rules)
        except CallFailed:
            return None

    def error(self, now: float, tenant: str | None = None) -> str | None:
        """Why this tenant's calls keep failing, or with None, why anyone's do."""
        owner = self._owner(tenant, now)
        errors = (b.error for name, b in self._breakers.items() if tenant is None or name == owner)
        return next(filter(None, errors), None)

    def refusal(self, now: float) -> str | None:
        """In words, an API whose bodies the workers keep refusing to tokenize."""
        for api, asks in self._refusals.items():
            recent = [ask[1] for ask in asks if ask and now - ask[0] < _REFUSAL_SECONDS]
            if len(recent) >= _REFUSALS_TO_SHOW:
                return f"{len(recent)} of the last {len(asks)} {api} requests ({recent[-1]})"
        return None

    def lacks_render(self, worker: Worker) -> bool:
        return any(route != TOKENIZE for route in self._absent_until.get(worker, ()))

    def _in_turn(self, workers: Sequence[Worker], routes: list[str], now: float) -> list[Worker]:
        able = [w for w in workers if w.health.up and any(self._offers(w, x, now) for x in routes)]
        # A draining worker may be the last with a tokenizer that a rollout has replaced.
        able = [worker for worker in able if worker.state != "draining"] or able
        self._turn = (self._turn + 1) % max(1, len(able))
        return (able[self._turn :] + able[: self._turn])[:_WORKERS_TRIED]

    async def _ask_one(
        self, worker: Worker, routes: list[str], model: str, text: PromptText, now: float
    ) -> WorkerTokens | None:
        """None if it offers none of these routes. A body that one refuses is shown to the next."""
        refusal = None
        for route in routes:
            if worker.client and self._offers(worker, route, now):
                try:
                    if route == TOKENIZE:
                        return await tokenize(worker.client, model, text, worker.engine.rendering)
                    return await render(worker.client, model, text)
                except CallFailed as error:
                    if (error.is_absent and not _is_about_the_body(error)) or error.status == 200:
                        self._absent_until.setdefault(worker, {})[route] = now + _ABSENT_SECONDS
                    elif error.status is None:
                        raise
                    else:
                        refusal = error
        if refusal:
            raise refusal
        return None

    def _offers(self, worker: Worker, route: str, now: float) -> bool:
        is_absent = now < self._absent_until.get(worker, {}).get(route, 0.0)
        return bool(worker.client) and worker.engine.tokenizes and not is_absent

    def _owner(self, tenant: str | None, now: float) -> str | None:
        """Whose breaker counts for this tenant. Old failures are forgotten first."""
        self._breakers = recent = {
            name: b for name, b in self._breakers.items() if now - b.failed_at < _FAILURE_SECONDS
        }
        return tenant if tenant in recent or len(recent) < _MAX_TENANTS_APART else None

    def _failed(self, tenant: str, why: str) -> None:
        now = time.monotonic()
        owner = self._owner(tenant, now)
        breaker = self._breakers.setdefault(owner, _Breaker())
        breaker.failures, breaker.failed_at = breaker.failures + 1, now
        if breaker.failures >= _FAILURES_TO_OPEN:
            breaker.open_until, breaker.error = now + _OPEN_SECONDS, why


def _is_about_the_body(error: CallFailed) -> bool:
    """vLLM answers 501 to a body that it has no code for, such as a data URL without base64."""
    status = error.status or 0
    return status == 501 or (400 <= status < 500 and status != 429 and not error.is_absent)
