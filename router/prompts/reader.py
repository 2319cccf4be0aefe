"""Gets a request's tokens: locally, else from a worker, else a stand-in made of its text."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from indexer.keys.prompt import Media
from router.config.options import RouterOptions
from router.core.tasks import Tasks
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.fleet.worker import Worker
from router.prompts.library import Library, TokenizerSlot, could_be_tokenizer
from router.prompts.remote import RemoteTokenizer
from router.prompts.text import Text
from router.prompts.trust import SAMPLES, Trust

Source = Literal["given", "local", "worker", "text"]
_MAX_CHECKS = 16
_CHECK_SECONDS = 5.0
_NOTICE_SECONDS = 600.0
_NOTICES = ("tokens_differ", "tokenizing_failed", "no_tokenizer", "media_unnamed")


class Reading(NamedTuple):
    tokens: bytes
    source: Source
    media: Sequence[Media] = ()


@dataclass(slots=True)
class _ModelTokens:
    tokenizer_name: str | None
    trust: Trust = field(default_factory=Trust)
    remote: RemoteTokenizer = field(default_factory=RemoteTokenizer)
    first_check: asyncio.Task[None] | None = None
    guessed_at: float = -_NOTICE_SECONDS
    guessed_media_at: float = -_NOTICE_SECONDS


class PromptReader:
    def __init__(self, fleet: Fleet, options: RouterOptions) -> None:
        self._fleet, self._options = fleet, options
        self._library, self._checks = Library(), Tasks()
        self._by_model: dict[str, _ModelTokens] = {}
        self.counts: Counter[tuple[str, Source]] = Counter()
        """By route and source."""

    @property
    def given_slot(self) -> TokenizerSlot | None:
        name = self._options.tokenizer
        return self._library.slot(name) if name else None

    async def close(self) -> None:
        self._library.close()
        await self._checks.close()

    async def read(self, model: Model, text: Text, *, media_given: bool = False) -> Reading:
        state, has_media = self._state(model), text.has_media
        reading = None
        # A template that a request brings is a program, and is never run here.
        if text.tokenizable and not has_media and not _brings_template(text):
            reading = await self._read_locally(model, state, text)
        if reading is None and text.tokenizable:
            answer = await state.remote.ask(
                model.workers,
                model.base,
                text,
                self._options.tokenize_seconds,
                for_media=has_media and not media_given,
            )
            reading = answer and Reading(answer[0].tokens, "worker", answer[0].media)
        if reading:
            return reading._replace(tokens=text.truncated(reading.tokens))
        if has_media and text.is_traffic:
            state.guessed_media_at = time.monotonic()
        elif text.tokenizable and text.exact and text.is_traffic:
            state.guessed_at = time.monotonic()
        return Reading(text.stand_in_tokens(), "text")

    def worker_joined(self, worker: Worker) -> None:
        if worker.model and (worker.engine.tokenizes or self._options.tokenizer):
            model = self._fleet.model(worker.model)
            state = self._state(model)
            if state.tokenizer_name:
                check = self._checks.start(self._check_samples(model, state, worker))
                state.first_check = state.first_check or check

    def has_settled(self, model: Model) -> bool:
        """Whether its tokenizer has been loaded and checked, or given up on."""
        check = self._state(model).first_check
        return check is None or check.done()

    def suspect(self, model: Model, text: Text) -> None:
        """A reply counted other prompt tokens than were found for it locally."""
        state = self._state(model)
        if state.trust.suspect(time.monotonic()):
            self._checks.start(self._check(model, state, model.workers, text))

    def refresh_notices(self, now: float) -> None:
        bases = {worker.model for worker in self._fleet.workers.values()}
        self._by_model = {name: s for name, s in self._by_model.items() if name in bases}
        for worker in self._fleet.workers.values():
            for code in _NOTICES:
                worker.notices.pop(code, None)
            if state := self._by_model.get(worker.model or ""):
                worker.notices |= self._notices(state, worker, now)

    def _state(self, model: Model) -> _ModelTokens:
        state, facts = self._by_model.get(model.base), model.workers[0].facts
        if state is None or (state.tokenizer_name is None and facts):
            named = (facts and facts.tokenizer) or model.base
            name = self._options.tokenizer or (named if could_be_tokenizer(named) else None)
            if state is None or name:
                state = self._by_model[model.base] = _ModelTokens(name)
        return state

    async def _read_locally(self, model: Model, state: _ModelTokens, text: Text) -> Reading | None:
        if state.tokenizer_name is None:
            return None
        slot, seconds = self._library.slot(state.tokenizer_name), self._options.tokenize_seconds
        pending = state.first_check or slot.loading
        if not pending.done():
            has_stand_by = any(w.client and w.engine.tokenizes for w in model.workers)
            if has_stand_by and slot.tokenizer is None:
                return None
            if time.monotonic() - slot.started_at < _CHECK_SECONDS:
                await asyncio.wait([pending], timeout=seconds)
        if not state.trust.allows(text.kind, time.monotonic()):
            return None
        tokens = await slot.encode(text, seconds)
        if tokens is None:
            return None
        if text.exact and state.trust.is_due(text.kind) and len(self._checks) < _MAX_CHECKS:
            self._checks.start(self._check(model, state, model.workers, text, tokens))
        return Reading(tokens, "local")

    async def _check_samples(self, model: Model, state: _ModelTokens, worker: Worker) -> None:
        await asyncio.wait([self._library.slot(state.tokenizer_name or "").loading])
        await asyncio.gather(*(self._check(model, state, [worker], text) for text in SAMPLES))

    async def _check(
        self,
        model: Model,
        state: _ModelTokens,
        workers: Sequence[Worker],
        text: Text,
        ours: bytes | None = None,
    ) -> None:
        if ours is None and state.tokenizer_name:
            ours = await self._library.slot(state.tokenizer_name).encode(text, _CHECK_SECONDS)
        if ours is None:
            return
        answer = await state.remote.ask(workers, model.base, text, _CHECK_SECONDS, for_media=False)
        if answer:
            theirs, worker = text.truncated(answer[0].tokens), answer[1]
            state.trust.compare(
                text.kind, text.truncated(ours), theirs, worker.id, time.monotonic()
            )

    def _notices(self, state: _ModelTokens, worker: Worker, now: float) -> dict[str, str]:
        notices = {}
        for until, what in state.trust.differences.values():
            if now < until:
                notices["tokens_differ"] = (
                    f"{what}, so workers are asked for each such prompt. Set --tokenizer to a "
                    "folder with the engine's own tokenizer and chat template."
                )
        if state.remote.error:
            notices["tokenizing_failed"] = (
                f"Asking for tokens failed ({state.remote.error}). Check the engine's load, "
                "raise tokenize_seconds, or set --tokenizer."
            )
        elif worker.engine.events_fix and now - state.guessed_at < _NOTICE_SECONDS:
            notices["no_tokenizer"] = (
                "Some prompts could not be tokenized, and were routed by their text alone. "
                "Set --tokenizer to the model's hub name or folder."
            )
        if now - state.guessed_media_at < _NOTICE_SECONDS and state.remote.lacks_render(worker):
            notices["media_unnamed"] = (
                "It does not name images, so chats with them are routed by their text alone. "
                "Start vLLM with --enable-scale-out."
            )
        return notices


def _brings_template(text: Text) -> bool:
    arguments = text.body.get("chat_template_kwargs")
    nested = isinstance(arguments, dict) and arguments.get("chat_template")
    return bool(text.body.get("chat_template") or nested)
