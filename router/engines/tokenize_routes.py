"""The routes on which a worker gives a request's tokens."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from indexer import Media
from indexer.kernel import MAX_TOKEN, pack_tokens
from router.engines.client import WorkerClient
from router.engines.rendering.common import given
from router.engines.rendering.rules import RenderingRules
from router.engines.text import Json, PromptText
from router.engines.vllm.messages import disables_thinking

TOKENIZE = "/tokenize"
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


class _TokenizeReply(Struct):
    tokens: list[_Count]


class _Placeholder(Struct):
    offset: _Count
    length: _Count


class MediaFeatures(Struct):
    """How vLLM names a prompt's media, in a render route's reply and on its token route."""

    mm_hashes: dict[str, list[str]] = {}
    mm_placeholders: dict[str, list[_Placeholder]] = {}

    @property
    def media(self) -> list[Media]:
        return [
            Media(id, place.offset, place.length)
            for modality, ids in self.mm_hashes.items()
            for id, place in zip(ids, self.mm_placeholders.get(modality, ()), strict=False)
        ]


class _RenderReply(Struct):
    token_ids: list[_Count]
    features: MediaFeatures | None = None


def tokenize_routes_for(text: PromptText, rules: RenderingRules, *, render_only: bool) -> list[str]:
    """Best first. A render route shares the serving code, and alone gives the ids of media."""
    render = [_RENDER_ROUTES[text.api]] if rules.has_render_routes else []
    if render_only:
        return render
    if text.api == "completions" and not text.body.get("suffix"):
        return [TOKENIZE, *render]
    return [*render, TOKENIZE]


async def tokenize(
    client: WorkerClient, model: str, text: PromptText, rules: RenderingRules
) -> WorkerTokens:
    if text.api == "completions":
        body = given(text.body, "prompt", "add_special_tokens")
    else:
        body = rules.for_tokenize(text.chat)
    reply = await client.json(TOKENIZE, _TokenizeReply, body | {"model": model})
    return WorkerTokens(pack_tokens(reply.tokens))


async def render(client: WorkerClient, model: str, text: PromptText) -> WorkerTokens:
    path, body = _RENDER_ROUTES[text.api], _for_render(text) | {"model": model}
    if text.api == "completions":
        replies = await client.json(path, list[_RenderReply], body)
        return WorkerTokens(pack_tokens(replies[0].token_ids if replies else ()))
    body["mm_payload"] = "none"  # without this, the reply carries megabytes of pixels
    reply = await client.json(path, _RenderReply, body)
    return WorkerTokens(pack_tokens(reply.token_ids), (reply.features or MediaFeatures()).media)


def _for_render(text: PromptText) -> Json:
    body = {name: value for name, value in text.body.items() if name not in _NOT_FOR_RENDER}
    if text.api == "messages":
        body.setdefault("max_tokens", 1)  # the route requires it, and a question may leave it out
        if disables_thinking(body) and text.chat.get("reasoning_effort", "none") != "none":
            # The render route always takes disabled thinking for `none`, unlike the serving code.
            del body["thinking"]
            body["output_config"] = {"effort": text.chat["reasoning_effort"]}
    return body
