"""Reads a chat with media as one with words in their place, and splices the media in.

A worker renders only the media that are new. docs/tokens.md has the rules.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from indexer.kernel import TOKEN_BYTES, xxh3
from router.engines.rendering.common import given
from router.engines.text import Json, PromptText, as_bytes
from router.engines.tokenize_routes import WorkerTokens
from router.fleet.load.encoder_cache import EncoderInput
from router.prompts.media.memory import KnownMedia, MediaCache, Passage
from router.prompts.media.numbering import TRIAL_CHAT, numbered, shows_numbers
from router.prompts.media.parts import (
    MediaMessage,
    MediaPart,
    as_words,
    blank_image,
    media_messages,
    turns_of,
    with_parts,
)
from router.prompts.media.splices import Splice, own_tokens, splice_between, spliced
from router.tasks import Tasks

Render = Callable[[PromptText, float], Awaitable[WorkerTokens | None]]
"""Asks a worker's render route, for at most so many seconds."""
_T = TypeVar("_T")
_SETTING_FIELDS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "chat_template_kwargs",
    "chat_template",
)
_TYPICAL_TOKENS = 1000
# A render goes on when its request has stopped waiting, so that the next turn need not repeat it.
_RENDER_SECONDS = 5.0
_MAX_RENDERING_BYTES = 64 << 20


class MediaChat:
    """One request's media, and what its tenant's earlier requests have shown of them."""

    def __init__(self, text: PromptText, known: KnownMedia) -> None:
        self.known = known
        self.text = text
        self.messages = media_messages(text.body, text.api)
        self.parts = _parts_of(self.messages)

    def number_media(self, *, images: bool) -> None:
        self.messages = numbered(self.messages, images=images)
        self.parts = _parts_of(self.messages)

    def as_words(self) -> PromptText:
        size = self.text.size_bytes - sum(part.size_bytes for part in self.parts)
        return replace(self.text, body=self._body(), size_bytes=max(0, size), is_traffic=False)

    def for_render(self, real: Sequence[MediaPart], blank: Sequence[MediaPart]) -> PromptText:
        """The chat with only these media, of which some are replaced by a blank image."""
        text = replace(self.text, body=self._body(real, blank))
        text.chat = self.text.chat
        return text

    def identifiable(self) -> list[MediaMessage]:
        """The messages before the first URL that may not be fetched. No later block can match."""
        if self.text.has_lasting_urls:
            return self.messages
        length = len(turns_of(self.text.body, self.text.api)[1])
        barred = {p for p in self.parts if p.is_remote and not self.known.may_fetch(p, length)}
        return list(takewhile(lambda message: barred.isdisjoint(message.parts), self.messages))

    def _body(self, real: Sequence[MediaPart] = (), blank: Sequence[MediaPart] = ()) -> Json:
        api, kept = self.text.api, set(real)
        parts = {part.path: as_words(part, api) for part in self.parts if part not in kept}
        body = with_parts(self.text.body, parts | {part.path: blank_image(api) for part in blank})
        body.pop("truncate_prompt_tokens", None)
        return body


class MediaTokens(NamedTuple):
    real: WorkerTokens
    is_exact: bool
    """False if some media are still words, so that the tokens are right only up to the first."""
    has_failed: bool
    """Whether that is because no worker rendered them."""
    encoder_inputs: list[EncoderInput]
    on_count: Callable[[int], None]
    """Takes the reply's count of the prompt's tokens."""


class _SplicePlan(NamedTuple):
    splices: list[tuple[int, Splice]]
    """Those for the messages before the first that is unknown."""
    done: int
    """How many messages they cover."""
    to_render: Sequence[MediaMessage]
    """From the first unknown message to the last."""


class MediaReader:
    """Owns the cache of identified media, and the renders that are under way."""

    def __init__(self, cache_bytes: int) -> None:
        self._cache = MediaCache(cache_bytes)
        self._tasks = Tasks()
        self._renders: dict[Hashable, asyncio.Task[Any]] = {}
        self._rendering_bytes = 0
        self.counts: Counter[str] = Counter()
        """Requests' media, by how they were identified."""

    async def close(self) -> None:
        await self._tasks.close()

    def chat_of(self, text: PromptText, model: object) -> MediaChat:
        """`model` is all that tells the engine's weights and processor from another's."""
        setting = as_bytes([model, text.cache_salt, *map(text.body.get, _SETTING_FIELDS)])
        return MediaChat(text, KnownMedia(self._cache, text.tenant, xxh3(setting)))

    async def read(
        self, chat: MediaChat, words: bytes, render: Render, seconds: float
    ) -> MediaTokens:
        """`words` are the tokens of `chat.as_words()`."""
        now = asyncio.get_running_loop().time
        deadline = now() + seconds
        numbers_images = await self._numbers_images(chat, render, seconds)
        chat.number_media(images=numbers_images is not False)
        known, messages = chat.known, chat.identifiable()
        plan, rendered = _plan(known, messages, words), 0
        if others := set(filter(None, map(self._renders.get, _keys(known, plan.to_render)))):
            _, late = await asyncio.wait(others, timeout=deadline - now())
            plan, others = _plan(known, messages, words), late
        if plan.to_render and not others and numbers_images is not None:
            new = _keys(known, plan.to_render)
            work = partial(_render_passage, chat, plan.to_render, words, render)
            task = self._start_render(chat, new, work, seconds)
            await asyncio.wait([task], timeout=deadline - now())
            if task.done() and not task.cancelled() and (passage := task.result()):
                plan, rendered = _plan(known, messages, words, passage), len(set(new))
        identified, fetchable = len(_parts_of(messages[: plan.done])), len(_parts_of(messages))
        self.counts.update(
            rendered=rendered,
            remembered=max(0, identified - rendered),
            unidentified=fetchable - identified,
            not_fetched=len(chat.parts) - fetchable,
        )
        return _tokens_of(chat, spliced(words, plan.splices), identified, identified < fetchable)

    async def _numbers_images(self, chat: MediaChat, render: Render, seconds: float) -> bool | None:
        """None while a worker is still being tried. If that fails, True is the safe answer."""
        key = chat.known.key("numbering")
        is_numbered: bool | None = chat.known.cache.get(key)
        if is_numbered is not None:
            return is_numbered
        if sum(part.is_image for part in _parts_of(chat.identifiable())) < 2:
            return False
        trial = self._renders.get(key) or self._start_render(
            chat, [key], partial(_try_numbering, chat, render), seconds
        )
        await asyncio.wait([trial], timeout=seconds)
        return trial.result() if trial.done() and not trial.cancelled() else None

    def _start_render(
        self,
        chat: MediaChat,
        keys: Sequence[Hashable],
        work: Callable[[float], Awaitable[_T]],
        seconds: float,
    ) -> asyncio.Task[_T]:
        """`keys` name what it will find out, so that other requests wait for it."""
        size = chat.text.size_bytes
        self._rendering_bytes += size
        if self._rendering_bytes <= _MAX_RENDERING_BYTES:
            seconds = max(seconds, _RENDER_SECONDS)

        async def run() -> _T:
            try:
                return await work(seconds)
            finally:
                self._rendering_bytes -= size
                for key in keys:
                    self._renders.pop(key, None)

        task = self._tasks.start(run())
        self._renders.update(dict.fromkeys(keys, task))
        return task


def _parts_of(messages: Sequence[MediaMessage]) -> list[MediaPart]:
    return [part for message in messages for part in message.parts]


def _keys(known: KnownMedia, messages: Sequence[MediaMessage]) -> list[Hashable]:
    return [known.image_key(part) for part in _parts_of(messages) if not known.image(part)]


def _plan(
    known: KnownMedia, messages: list[MediaMessage], words: bytes, fresh: Passage | None = None
) -> _SplicePlan:
    """`fresh` is a passage that was just rendered, and may have been too large to keep."""
    splices, unknown = [], list[int]()
    outlines = [message.outline for message in messages]
    passage_starts: dict[int, int] = {}
    index = start = 0
    while index < len(messages):
        for passage in filter(None, (fresh, known.passage(messages[index]))):
            count, splice = len(passage.outlines), passage.splice
            is_same = passage.outlines == outlines[index : index + count]
            if is_same and (at := splice.find_in(words, start)) is not None:
                splices += [] if unknown else [(at, splice)]
                passage_starts.setdefault(outlines[index], index)
                index, start = index + count, at + len(splice.words)
                break
        else:
            unknown.append(index)
            index += 1
    if not unknown:
        return _SplicePlan(splices, len(messages), ())
    # Passages are kept by their first outline, so two that begin alike must become one.
    first = min(min(index, passage_starts.get(outlines[index], index)) for index in unknown)
    to_render = messages[first : unknown[-1] + 1]
    if any(part.number for part in _parts_of(to_render)):
        # A worker gives a medium the right number only if it sees those before it.
        to_render = messages[: unknown[-1] + 1]
    return _SplicePlan(splices, unknown[0], to_render)


async def _try_numbering(chat: MediaChat, render: Render, seconds: float) -> bool:
    body = given(chat.text.body, *_SETTING_FIELDS) | TRIAL_CHAT
    trial = await render(PromptText(body, 0, is_traffic=False, tenant=chat.text.tenant), seconds)
    if trial is None:
        return True
    chat.known.cache.put(chat.known.key("numbering"), is_numbered := shows_numbers(trial))
    return is_numbered


async def _render_passage(
    chat: MediaChat, messages: Sequence[MediaMessage], words: bytes, render: Render, seconds: float
) -> Passage | None:
    """A known or repeated image goes as a blank one, which shows what the template adds."""
    known, parts = chat.known, _parts_of(messages)
    # Only among images alone is the order of the parts sure to be that of their tokens.
    are_images = all(part.is_image for part in parts)
    key_of = known.image_key
    images = {key_of(part): image for part in parts if (image := known.image(part))}
    firsts = {key_of(part): part for part in reversed(parts) if key_of(part) not in images}
    blank = [part for part in parts if are_images and firsts.get(key_of(part)) is not part]
    real = await render(chat.for_render(parts, blank), seconds)
    if real is None:
        return None
    real = WorkerTokens(real.tokens, sorted(real.media, key=lambda item: item.offset))
    if are_images and len(real.media) == len(parts):
        swaps = []
        for part, item in zip(parts, real.media, strict=True):
            shown = own_tokens(real, item)
            image = images.setdefault(key_of(part), shown)
            swaps.append((item.offset * TOKEN_BYTES, Splice(shown.tokens, image)))
            known.note_image(part, image)
        real = spliced(real.tokens, swaps)
    elif blank:
        return None
    passage = Passage([message.outline for message in messages], splice_between(words, real))
    if passage.splice.words:
        known.note_passage(passage)
    return passage


def _tokens_of(
    chat: MediaChat, real: WorkerTokens, identified: int, has_failed: bool
) -> MediaTokens:
    known, messages, parts = chat.known, chat.messages, chat.parts
    length, is_whole = len(real.tokens) // TOKEN_BYTES, identified == len(parts)
    places = [(item.length, item.offset + item.length) for item in real.media[:identified]]
    places += [(_TYPICAL_TOKENS, length)] * (len(parts) - len(places))
    inputs = [
        EncoderInput(hash(known.key("image", part.likeness)), *place)
        for part, place in zip(parts, places, strict=True)
    ]
    is_comparable = is_whole and chat.text.exact and chat.text.truncated(real.tokens) == real.tokens

    def on_count(counted: int) -> None:
        known.note_served(parts)
        if is_comparable and counted != length:  # Perhaps a URL now leads to another image.
            known.forget(messages)

    return MediaTokens(real, is_comparable, has_failed, inputs, on_count)
