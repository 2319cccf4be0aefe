"""Asks a worker for a request's tokens, under a deadline and behind a circuit breaker."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from router.fleet.client import CallFailed
from router.fleet.worker import Worker
from router.prompts.rendering.common import TemplateTraits, tool_call, tool_message
from router.prompts.rendering.rules import MALFORMED, rules_of
from router.prompts.rendering.vllm_chat import THINKING_EFFORTS, effort_trial, thinking_off_effort
from router.prompts.text import ApiName, Json, PromptText
from router.prompts.witnesses import (
    TOKENIZE,
    Witness,
    WorkerTokens,
    is_render_route,
    witnesses_for,
)

_FAILURES_TO_OPEN = 2
_OPEN_SECONDS = 10.0
_ABSENT_SECONDS = 60.0
_MAX_CALLS = 512
_WORKERS_TRIED = 4
_RECENT_ASKS = 20
_REFUSALS_TO_SHOW = 3
_REFUSAL_SECONDS = 600.0


class RemoteTokenizer:
    """Owns the asking of one model's workers: whose turn it is, and which routes fail."""

    def __init__(self) -> None:
        self.error: str | None = None
        self._failures = self._calls = self._turn = 0
        self._open_until = 0.0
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
        for_media: bool,
    ) -> tuple[WorkerTokens, Worker] | None:
        """`workers` all run one engine."""
        now = time.monotonic()
        if now < self._open_until or self._calls >= _MAX_CALLS:
            return None
        ways = witnesses_for(text, workers[0].engine.name, for_media=for_media)
        able = self._in_turn(workers, ways, now)
        if not able:
            return None
        if self._failures >= _FAILURES_TO_OPEN:  # while workers fail, one call at a time tries them
            self._open_until = now + seconds
        self._calls += 1
        worker = able[0]
        try:
            async with asyncio.timeout(seconds):
                for worker in able:
                    if answer := await self._ask_one(worker, ways, model, text, now):
                        self._failures, self._open_until, self.error = 0, 0.0, None
                        self._refusals[text.api].append(None)
                        return answer, worker
        except TimeoutError:
            self._failed(f"{worker.id} took over {seconds:g} s")
        except CallFailed as error:
            if not _is_about_the_body(error):
                self._failed(f"{worker.id}: {error}")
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
        client, engine = able[0].client, able[0].engine.name

        async def tokens_of(chat: Json) -> bytes | None:
            assert client is not None
            try:
                return (
                    await TOKENIZE.ask(client, model, PromptText(chat, 0), rules_of(engine))
                ).tokens
            except CallFailed as error:
                if _is_about_the_body(error):
                    return None
                raise

        efforts = map(effort_trial, ("none", *THINKING_EFFORTS))
        trials = [*map(_inline_trial, "ab"), *map(_reasoning_trial, "ab"), *efforts]
        try:
            a, b, thought_a, thought_b, *by_effort = [await tokens_of(chat) for chat in trials]
        except CallFailed:
            return None
        if not any([a, thought_a, *by_effort]):  # A worker that refuses everything shows nothing.
            return None
        return TemplateTraits(
            inline_system=a != b if engine == "sglang" else a is not None,
            thinking_off_effort=thinking_off_effort(by_effort),
            reads_reasoning=thought_a != thought_b,
        )

    def refusal(self, now: float) -> str | None:
        """In words, an API whose bodies the workers keep refusing to tokenize."""
        for api, asks in self._refusals.items():
            recent = [ask[1] for ask in asks if ask and now - ask[0] < _REFUSAL_SECONDS]
            if len(recent) >= _REFUSALS_TO_SHOW:
                return f"{len(recent)} of the last {len(asks)} {api} requests ({recent[-1]})"
        return None

    def lacks_render(self, worker: Worker) -> bool:
        return any(map(is_render_route, self._absent_until.get(worker, ())))

    def _in_turn(self, workers: Sequence[Worker], ways: list[Witness], now: float) -> list[Worker]:
        able = [w for w in workers if w.health.up and any(self._offers(w, x, now) for x in ways)]
        self._turn = (self._turn + 1) % max(1, len(able))
        return (able[self._turn :] + able[: self._turn])[:_WORKERS_TRIED]

    async def _ask_one(
        self, worker: Worker, ways: list[Witness], model: str, text: PromptText, now: float
    ) -> WorkerTokens | None:
        """None if it offers none of these routes. A body that one refuses is shown to the next."""
        refusal = None
        for way in ways:
            if worker.client and self._offers(worker, way, now):
                try:
                    return await way.ask(worker.client, model, text, rules_of(worker.engine.name))
                except CallFailed as error:
                    if error.is_absent or error.status == 200:
                        self._absent_until.setdefault(worker, {})[way.path] = now + _ABSENT_SECONDS
                    elif error.status is None:
                        raise
                    else:
                        refusal = error
        if refusal:
            raise refusal
        return None

    def _offers(self, worker: Worker, way: Witness, now: float) -> bool:
        is_absent = now < self._absent_until.get(worker, {}).get(way.path, 0.0)
        return bool(worker.client) and worker.engine.tokenizes and not is_absent

    def _failed(self, why: str) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_TO_OPEN:
            self._open_until = time.monotonic() + _OPEN_SECONDS
            self.error = why


def _is_about_the_body(error: CallFailed) -> bool:
    status = error.status or 0
    return 400 <= status < 500 and status != 429 and not error.is_absent


def _inline_trial(words: str) -> Json:
    turns = [("system", "t"), ("user", "t"), ("system", words), ("user", "t")]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def _reasoning_trial(words: str) -> Json:
    calls = [tool_call("call00001", "f", {})]
    thought = {"role": "assistant", "content": "", "reasoning_content": words, "tool_calls": calls}
    return {"messages": [{"role": "user", "content": "t"}, thought, tool_message("call00001", "t")]}
