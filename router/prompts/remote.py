"""Asks a worker for a request's tokens, under a deadline and behind a breaker."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Meta, Struct

from indexer.kernel.packed import MAX_TOKEN, pack_tokens
from indexer.keys.prompt import Media
from router.fleet.client import CallFailed, WorkerClient
from router.fleet.worker import Worker
from router.prompts.chat import template_arguments
from router.prompts.text import Json, Text

_FAILURES_TO_OPEN = 2
_OPEN_SECONDS = 10.0
_ABSENT_SECONDS = 60.0
_MAX_CALLS = 512
_WORKERS_TRIED = 4
_TOKENIZE_FIELDS = (
    "prompt",
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
    "mm_processor_kwargs",
)
_NOT_FOR_RENDER = ("stream", "stream_options", "policy", "exclude", "reserve", "explain", "media")
_Tokens = list[Annotated[int, Meta(ge=0, le=MAX_TOKEN)]]
_Count = Annotated[int, Meta(ge=0, le=MAX_TOKEN)]


class Tokenized(NamedTuple):
    tokens: bytes
    media: Sequence[Media] = ()


_Way = Callable[[WorkerClient, str, Text], Awaitable[Tokenized]]


class _TokenizeReply(Struct):
    tokens: _Tokens


class _Placeholder(Struct):
    offset: _Count
    length: _Count


class _Features(Struct):
    mm_hashes: dict[str, list[str]] = {}
    mm_placeholders: dict[str, list[_Placeholder]] = {}


class _RenderReply(Struct):
    token_ids: _Tokens
    features: _Features | None = None


async def tokenize(client: WorkerClient, model: str, text: Text) -> Tokenized:
    body = {name: text.body[name] for name in _TOKENIZE_FIELDS if text.body.get(name) is not None}
    if text.kind != "completion" and (arguments := template_arguments(text.body)):
        body["chat_template_kwargs"] = arguments
    reply = await client.json("/tokenize", _TokenizeReply, body | {"model": model})
    return Tokenized(pack_tokens(reply.tokens))


async def render(client: WorkerClient, model: str, text: Text) -> Tokenized:
    body: Json = {name: value for name, value in text.body.items() if name not in _NOT_FOR_RENDER}
    body["model"] = model
    if text.kind == "completion":
        replies = await client.json("/v1/completions/render", list[_RenderReply], body)
        return Tokenized(pack_tokens(replies[0].token_ids if replies else ()))
    body["mm_payload"] = "none"  # or the reply carries megabytes of pixels
    reply = await client.json("/v1/chat/completions/render", _RenderReply, body)
    features = reply.features or _Features()
    media = [
        Media(id, place.offset, place.length)
        for modality, ids in features.mm_hashes.items()
        for id, place in zip(ids, features.mm_placeholders.get(modality, ()), strict=False)
    ]
    return Tokenized(pack_tokens(reply.token_ids), media)


class RemoteTokenizer:
    """For one model's workers."""

    def __init__(self) -> None:
        self.error: str | None = None
        self._failures = self._calls = self._turn = 0
        self._open_until = 0.0
        self._absent_until: WeakKeyDictionary[Worker, dict[_Way, float]] = WeakKeyDictionary()

    async def ask(
        self, workers: Sequence[Worker], model: str, text: Text, seconds: float, *, for_media: bool
    ) -> tuple[Tokenized, Worker] | None:
        """Only /render names media; /tokenize is open on more servers."""
        now, ways = time.monotonic(), (render,) if for_media else (tokenize, render)
        if now < self._open_until or self._calls >= _MAX_CALLS:
            return None
        able = [w for w in workers if w.health.up and any(self._offers(w, x, now) for x in ways)]
        if not able:
            return None
        self._turn = (self._turn + 1) % len(able)
        worker = able[self._turn]
        if self._failures >= _FAILURES_TO_OPEN:  # one trial at a time
            self._open_until = now + seconds
        self._calls += 1
        try:
            async with asyncio.timeout(seconds):
                for worker in (able[self._turn :] + able[: self._turn])[:_WORKERS_TRIED]:
                    if answer := await self._ask_one(worker, ways, model, text, now):
                        self._failures, self._open_until, self.error = 0, 0.0, None
                        return answer, worker
        except TimeoutError:
            self._failed(f"{worker.id} took over {seconds:g} s")
        except CallFailed as error:
            if error.status is None or error.status >= 500:  # a 4xx is the request's own fault
                self._failed(f"{worker.id}: {error}")
        finally:
            self._calls -= 1
        return None

    async def _ask_one(
        self, worker: Worker, ways: Sequence[_Way], model: str, text: Text, now: float
    ) -> Tokenized | None:
        """None if it offers none of these ways."""
        for way in ways:
            if worker.client and self._offers(worker, way, now):
                try:
                    return await way(worker.client, model, text)
                except CallFailed as error:
                    if not (error.is_absent or error.status == 200):
                        raise
                    self._absent_until.setdefault(worker, {})[way] = now + _ABSENT_SECONDS
        return None

    def lacks_render(self, worker: Worker) -> bool:
        return render in self._absent_until.get(worker, {})

    def _offers(self, worker: Worker, way: _Way, now: float) -> bool:
        return worker.engine.tokenizes and now >= self._absent_until.get(worker, {}).get(way, 0.0)

    def _failed(self, why: str) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_TO_OPEN:
            self._open_until, self.error = time.monotonic() + _OPEN_SECONDS, why
