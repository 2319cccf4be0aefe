"""The routes on which a worker gives a request's tokens."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from indexer.kernel.packed import MAX_TOKEN, pack_tokens
from indexer.keys.prompt import Media
from router.fleet.client import WorkerClient
from router.prompts.rendering.common import given
from router.prompts.rendering.rules import RenderingRules, rules_of
from router.prompts.rendering.vllm_messages import disables_thinking
from router.prompts.text import Json, PromptText

_RENDER_ROUTES = {
    "chat": "/v1/chat/completions/render",
    "completions": "/v1/completions/render",
    "messages": "/v1/messages/render",
    "responses": "/v1/responses/render",
}
_QUESTION_FIELDS = ("api", "policy", "exclude", "reserve", "wait", "explain", "media", "lora_name")
_NOT_FOR_RENDER = frozenset(["stream", "stream_options", "background", *_QUESTION_FIELDS])
_Count = Annotated[int, Meta(ge=0, le=MAX_TOKEN)]


class WorkerTokens(NamedTuple):
    tokens: bytes
    media: Sequence[Media] = ()


class Witness(NamedTuple):
    """One route, and the call that reads tokens from it."""

    path: str
    ask: Callable[[WorkerClient, str, PromptText, RenderingRules], Awaitable[WorkerTokens]]


class _TokenizeReply(Struct):
    tokens: list[_Count]


class _Placeholder(Struct):
    offset: _Count
    length: _Count


class _Features(Struct):
    mm_hashes: dict[str, list[str]] = {}
    mm_placeholders: dict[str, list[_Placeholder]] = {}


class _RenderReply(Struct):
    token_ids: list[_Count]
    features: _Features | None = None


def witnesses_for(text: PromptText, engine: str, *, for_media: bool) -> list[Witness]:
    """Best first. A render route shares the serving code, and alone gives the ids of media."""
    render = (
        [Witness(_RENDER_ROUTES[text.api], _render)] if rules_of(engine).has_render_routes else []
    )
    if for_media:
        return render
    if text.api == "completions" and not text.body.get("suffix"):
        return [TOKENIZE, *render]
    return [*render, TOKENIZE]


def is_render_route(path: str) -> bool:
    return path in _RENDER_ROUTES.values()


async def _tokenize(
    client: WorkerClient, model: str, text: PromptText, rules: RenderingRules
) -> WorkerTokens:
    if text.api == "completions":
        body = given(text.body, "prompt", "add_special_tokens")
    else:
        body = rules.for_tokenize(text.chat)
    reply = await client.json("/tokenize", _TokenizeReply, body | {"model": model})
    return WorkerTokens(pack_tokens(reply.tokens))


TOKENIZE = Witness("/tokenize", _tokenize)


async def _render(
    client: WorkerClient, model: str, text: PromptText, rules: RenderingRules
) -> WorkerTokens:
    path, body = _RENDER_ROUTES[text.api], _for_render(text) | {"model": model}
    if text.api == "completions":
        replies = await client.json(path, list[_RenderReply], body)
        return WorkerTokens(pack_tokens(replies[0].token_ids if replies else ()))
    body["mm_payload"] = "none"  # without this, the reply carries megabytes of pixels
    reply = await client.json(path, _RenderReply, body)
    features = reply.features or _Features()
    media = [
        Media(id, place.offset, place.length)
        for modality, ids in features.mm_hashes.items()
        for id, place in zip(ids, features.mm_placeholders.get(modality, ()), strict=False)
    ]
    return WorkerTokens(pack_tokens(reply.token_ids), media)


def _for_render(text: PromptText) -> Json:
    body = {name: value for name, value in text.body.items() if name not in _NOT_FOR_RENDER}
    if text.api == "messages":
        body.setdefault("max_tokens", 1)  # the route requires it, and a question may leave it out
        if disables_thinking(body) and text.chat["reasoning_effort"] != "none":
            # The render route always takes disabled thinking for `none`, unlike the serving code.
            del body["thinking"]
            body["output_config"] = {"effort": text.chat["reasoning_effort"]}
    return body
