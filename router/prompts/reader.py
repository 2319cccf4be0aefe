"""Gets a request's tokens: locally, else from a worker, else a stand-in made of its text."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from msgspec import Struct

from indexer import NO_MATCH, Media, Prompt
from router.engines.rendering.common import TemplateTraits
from router.engines.rendering.rules import MALFORMED, RenderingRules
from router.engines.text import PromptKind, PromptText, as_bytes
from router.engines.tokenize_routes import WorkerTokens
from router.fleet.fleet import Fleet
from router.fleet.load.encoder_cache import EncoderInput
from router.fleet.model import Model
from router.fleet.worker import Worker
from router.options import RouterOptions
from router.prompts.library import TokenizerLibrary, TokenizerSlot, could_be_tokenizer
from router.prompts.media.reader import MediaReader
from router.prompts.model_tokens import NOTICES, ModelTokens
from router.tasks import Tasks

TokenSource = Literal["given", "local", "worker", "text"]
_MAX_CHECKS = 16
_CHECK_SECONDS = 5.0
_WORDS = "Is the café open at 7:30?\n  Answer in a word."
_SAMPLE_PROMPT = PromptText({"prompt": _WORDS}, len(_WORDS), is_traffic=False)
_SAMPLE_CHAT = PromptText(
    {"messages": [{"role": "user", "content": _WORDS}]}, 100, is_traffic=False
)
_USUAL_TRAITS = TemplateTraits()
_UNUSUAL_TRAITS = TemplateTraits(
    inline_system=False, thinking_off_effort="low", reads_reasoning=False
)


class PromptTokens(Struct, frozen=True):
    """A prompt's tokens, and where they came from."""

    tokens: bytes
    source: TokenSource
    exact: bool = True
    media: Sequence[Media] = ()
    kind: PromptKind | None = None
    """Set where a reply's prompt count can show whether these tokens are right."""
    encoder_inputs: Sequence[EncoderInput] = ()
    on_count: Callable[[int], None] | None = None
    """Set for a chat with media. Takes the reply's prompt count."""
    variant: int | None = None
    """Where a model's workers differ, the group whose tokens these are."""


class PromptReader:
    """Owns the choice of where each prompt's tokens come from, and the checks on that choice."""

    def __init__(self, fleet: Fleet, options: RouterOptions) -> None:
        self._fleet = fleet
        self._options = options
        self._library = TokenizerLibrary(options.token_cache_bytes)
        self.media = MediaReader(options.token_cache_bytes // 2)
        self._checks = Tasks()
        self._by_model: dict[str, ModelTokens] = {}
        self.counts: Counter[tuple[str, TokenSource]] = Counter()
        """By route and source."""

    @property
    def given_slot(self) -> TokenizerSlot | None:
        name = self._options.tokenizer
        return self._library.slot(name) if name else None

    async def close(self) -> None:
        self._library.close()
        await self._checks.close()
        await self.media.close()

    async def read(
        self, model: Model, text: PromptText, *, media_given: bool = False
    ) -> PromptTokens:
        state = self._state(model)
        if state.slot and not (pending := state.first_check or state.slot.loading).done():
            await self._wait_for_tokenizer(model, state.slot, pending)
        may_ask = text.tokenizable
        is_known = text.api in ("chat", "completions") or await self._convert(model, state, text)
        has_media, reading = text.has_media, None
        if may_ask and not (is_known or has_media):
            # An engine that is newer than our rules knows more, and its render route shows that.
            if reading := await self._read_from_worker(model, state, text, render_only=True):
                return reading
            text.exact = False
        if text.tokenizable and has_media:
            if media_given:
                reading = await self._read_from_worker(model, state, text)
            reading = reading or await self._read_media(model, state, text)
        elif text.tokenizable:
            reading = await self._read_words(model, state, text)
            if reading is None and text.exact and text.is_traffic:
                state.guessed_at = time.monotonic()
        return reading or PromptTokens(text.stand_in_tokens(), "text", exact=False)

    def note_count(
        self, worker: Worker, reading: PromptTokens, tenant: str, ours: int, theirs: int
    ) -> None:
        """Set a reply's own prompt count beside the count that a reading gave."""
        state = self._by_model.get(worker.model or "")
        if not (state and reading.kind and worker.model) or worker.removed:
            return
        is_alike = worker.engine.rendering is _rules_for(self._fleet.model(worker.model))
        # While workers differ, a prompt may be served by another kind than the one that read it.
        if is_alike and not state.variants.groups:
            by_tenant, now = state.trust[reading.kind], time.monotonic()
            trust = by_tenant.of(tenant) if ours == theirs else by_tenant.blamed(tenant, now)
            counts = trust.local if reading.source == "local" else trust.worker
            counts.note(ours, theirs, worker.id, now)

    def worker_joined(self, worker: Worker) -> None:
        if worker.model and (worker.engine.tokenizes or self._options.tokenizer):
            model = self._fleet.model(worker.model)
            state = self._state(model)
            state.worker_traits = None  # the newcomer may have been started with another template
            if worker.engine.tokenizes:
                self._checks.start(self._compare_with_others(state, worker))
            if state.slot:
                check = self._checks.start(self._check_samples(model, state, state.slot, worker))
                state.first_check = state.first_check or check

    def has_settled(self, model: Model) -> bool:
        """Whether its tokenizer has been loaded and checked, or given up on."""
        check = self._state(model).first_check
        return check is None or check.done()

    def load_error(self, model: Model) -> str | None:
        slot = self._state(model).slot
        return f"{slot.name} cannot be loaded here ({slot.error})" if slot and slot.error else None

    def refresh_notices(self, now: float) -> None:
        """Also tries again to load each tokenizer that is missing files."""
        bases = {worker.model for worker in self._fleet.workers.values()}
        self._by_model = {name: s for name, s in self._by_model.items() if name in bases}
        for name, known in self._by_model.items():
            known.variants.regroup(_alike(self._fleet.model(name)))
        for slot in (self.given_slot, *(state.slot for state in self._by_model.values())):
            if slot:
                slot.retry_if_due(now)
        for worker in self._fleet.workers.values():
            for code in NOTICES:
                worker.notices.pop(code, None)
            if state := self._by_model.get(worker.model or ""):
                worker.notices |= state.notices(worker, now)

    def _state(self, model: Model) -> ModelTokens:
        state, facts = self._by_model.get(model.base), model.workers[0].facts
        if state is None or (state.slot is None and facts):
            named = (facts and facts.tokenizer) or model.base
            name = self._options.tokenizer or (named if could_be_tokenizer(named) else None)
            if state is None or name:
                slot = self._library.slot(name) if name else None
                state = self._by_model[model.base] = ModelTokens(slot)
        return state

    async def _wait_for_tokenizer(
        self, model: Model, slot: TokenizerSlot, pending: asyncio.Task[None]
    ) -> None:
        """Wait a moment for one that is loading or being checked, unless workers can stand in."""
        if slot.tokenizer is None and any(w.client and w.engine.tokenizes for w in model.workers):
            return
        if time.monotonic() - slot.started_at < _CHECK_SECONDS:
            await asyncio.wait([pending], timeout=self._options.tokenize_seconds)

    async def _convert(self, model: Model, state: ModelTokens, text: PromptText) -> bool:
        """Fill in the chat that the engine would make of a Messages or Responses body.

        Return whether the rules knew all of it.
        """
        rules, worker = _rules_for(model), model.workers[0]
        convert, is_known = rules.conversions[text.api], rules.is_known.get(text.api)
        try:
            traits = _known_traits(model, state, text.tenant)
            if traits is None and text.tokenizable:
                usual, unusual = (convert(text.body, t) for t in (_USUAL_TRAITS, _UNUSUAL_TRAITS))
                if usual != unusual and not state.remote.error(time.monotonic(), text.tenant):
                    traits = await self._ask_for_traits(model, state)
            traits = traits or _USUAL_TRAITS
            if not worker.engine.may_think_when_told_not_to:
                parses_reasoning = worker.facts is None or worker.facts.parses_reasoning
                traits = traits._replace(
                    thinking_off_effort="none", parses_reasoning=parses_reasoning
                )
            if worker.facts:
                traits = traits._replace(build=worker.facts.build)
            text.chat = convert(text.body, traits)
            return is_known is None or is_known(text.body)
        except MALFORMED:
            words = text.body.get("messages") or text.body.get("input") or text.body.get("prompt")
            text.chat = {"prompt": as_bytes(words).decode()}
            text.tokenizable = False
            return False

    async def _ask_for_traits(self, model: Model, state: ModelTokens) -> TemplateTraits | None:
        async def search() -> None:
            state.worker_traits = await state.remote.find_traits(_alike(model), model.base)

        if state.traits_search is None or state.traits_search.done():
            state.traits_search = self._checks.start(search())
        await asyncio.wait([state.traits_search], timeout=self._options.tokenize_seconds)
        return state.worker_traits

    async def _read_media(
        self, model: Model, state: ModelTokens, text: PromptText
    ) -> PromptTokens | None:
        workers = _alike(model)
        # Other files or another release may give the same image another id.
        builds = sorted({f"{f.tokenizer} {f.build.version}" for w in workers if (f := w.facts)})
        chat = self.media.chat_of(text, [model.base, builds])
        if not chat.parts:  # Its media stand where only the engine knows to look.
            return await self._read_from_worker(model, state, text, render_only=True)
        words = await self.read(model, chat.as_words())
        if words.source == "text":
            return None
        if words.variant:  # Its media must be rendered by the same kind of worker as its words.
            workers = state.variants.groups.get(words.variant, workers)
            chat = self.media.chat_of(text, [model.base, words.variant])

        async def render(text: PromptText, seconds: float) -> WorkerTokens | None:
            answer = await state.remote.ask(workers, model.base, text, seconds, render_only=True)
            return answer[0] if answer else None

        found = await self.media.read(chat, words.tokens, render, self._options.tokenize_seconds)
        if found.has_failed and text.is_traffic:
            state.guessed_media_at = time.monotonic()
        return PromptTokens(
            text.truncated(found.real.tokens),
            words.source,
            words.exact and found.is_exact and not words.media,
            found.real.media,
            encoder_inputs=found.encoder_inputs,
            on_count=found.on_count,
        )

    async def _read_words(
        self, model: Model, state: ModelTokens, text: PromptText
    ) -> PromptTokens | None:
        trust, now = state.trust[text.kind].of(text.tenant), time.monotonic()
        is_unfit = text.api != "completions" and not _has_fit_template(state, text.tenant, now)
        is_unfit = is_unfit or bool(text.body.get("suffix") or state.variants.groups)
        if is_unfit or trust.prefers_worker(now):
            reading = await self._read_from_worker(model, state, text)
            return reading or await self._read_locally(model, state, text, is_fit=not is_unfit)
        reading = await self._read_locally(model, state, text, is_fit=True)
        return reading or await self._read_from_worker(model, state, text)

    async def _read_locally(
        self, model: Model, state: ModelTokens, text: PromptText, *, is_fit: bool
    ) -> PromptTokens | None:
        # A template that a request brings is a program, and is never run here.
        if state.slot is None or _brings_template(text):
            return None
        tokens = await state.slot.encode(text, _rules_for(model), self._options.tokenize_seconds)
        if tokens is None:
            return None
        tokens = text.truncated(tokens)
        if not (text.exact and is_fit):
            return PromptTokens(tokens, "local", exact=False)
        trust = state.trust[text.kind].of(text.tenant)
        is_exact = trust.believes_local(time.monotonic())
        if is_exact and trust.is_due() and len(self._checks) < _MAX_CHECKS:
            self._checks.start(self._check(model.base, state, _alike(model), text, tokens))
        return PromptTokens(tokens, "local", is_exact, kind=text.kind)

    async def _read_from_worker(
        self, model: Model, state: ModelTokens, text: PromptText, *, render_only: bool = False
    ) -> PromptTokens | None:
        ask = partial(
            state.remote.ask,
            model=model.base,
            text=text,
            seconds=self._options.tokenize_seconds,
            render_only=render_only,
        )
        if groups := state.variants.groups_for(text):
            answers = filter(None, await asyncio.gather(*map(ask, groups)))
            answer = min(answers, key=lambda a: _uncached(model, text, a[0]), default=None)
        else:
            answer = await ask(_alike(model))
        if answer is None:
            return None
        tokens, media = answer[0]
        trust = state.trust[text.kind].of(text.tenant)
        is_exact = text.exact and not trust.worker.is_overruled(time.monotonic())
        kind = text.kind if text.exact else None
        variant = state.variants.variant_of(answer[1])
        return PromptTokens(
            text.truncated(tokens), "worker", is_exact, media, kind, variant=variant
        )

    async def _compare_with_others(self, state: ModelTokens, worker: Worker) -> None:
        await state.variants.sample(worker)
        if worker.model and not worker.removed:
            state.variants.regroup(_alike(self._fleet.model(worker.model)))

    async def _check_samples(
        self, model: Model, state: ModelTokens, slot: TokenizerSlot, worker: Worker
    ) -> None:
        await asyncio.wait([slot.loading])
        for text in (_SAMPLE_PROMPT, _SAMPLE_CHAT):
            if text is _SAMPLE_CHAT and slot.tokenizer and slot.tokenizer.is_rendered_by_code:
                return
            ours = await slot.encode(text, worker.engine.rendering, _CHECK_SECONDS)
            if ours is not None:
                await self._check(model.base, state, [worker], text, ours)
        state.template_differs = state.trust[_SAMPLE_CHAT.kind].shared.differs(time.monotonic())

    async def _check(
        self,
        name: str,
        state: ModelTokens,
        workers: Sequence[Worker],
        text: PromptText,
        ours: bytes,
    ) -> None:
        if answer := await state.remote.ask(workers, name, text, _CHECK_SECONDS, render_only=False):
            theirs = text.truncated(answer[0].tokens)
            state.trust[text.kind].compare(
                ours, theirs, text.tenant, answer[1].id, time.monotonic()
            )


def _rules_for(model: Model) -> RenderingRules:
    return model.workers[0].engine.rendering


def _alike(model: Model) -> list[Worker]:
    """Where engines are mixed, a model's prompts are rendered as its first worker would."""
    rules = _rules_for(model)
    return [worker for worker in model.workers if worker.engine.rendering is rules]


def _uncached(model: Model, text: PromptText, read: WorkerTokens) -> int:
    """How many of these tokens no worker holds."""
    prompt = Prompt(text.truncated(read.tokens), model.adapter, text.cache_salt, read.media)
    matches = model.matcher.match(prompt)
    return prompt.length - max(max(matches.get(t.index.id, NO_MATCH)) for t in model.targets)


def _has_fit_template(state: ModelTokens, tenant: str, now: float) -> bool:
    tokenizer = state.slot and state.slot.tokenizer
    if not tokenizer or not tokenizer.renderers or tokenizer.is_rendered_by_code:
        return False
    return not state.has_wrong_template(tenant, now)


def _known_traits(model: Model, state: ModelTokens, tenant: str) -> TemplateTraits | None:
    if state.slot and state.slot.tokenizer and _has_fit_template(state, tenant, time.monotonic()):
        return state.slot.tokenizer.renderers[_rules_for(model)].traits
    return state.worker_traits


def _brings_template(text: PromptText) -> bool:
    arguments = text.body.get("chat_template_kwargs")
    nested = isinstance(arguments, dict) and arguments.get("chat_template")
    return bool(text.body.get("chat_template") or nested)
