"""The engines' routes that the router serves. Any other, admin routes above all, stays closed."""

from typing import Literal, NamedTuple

from router.prompts.text import ApiName, Json, objects_in


class Api(NamedTuple):
    """One of the APIs whose requests the router forwards."""

    name: str
    reads_as: ApiName | Literal["embeddings", "json", "form"]
    """`json` and `form` bodies are only searched for their model."""


CHAT = Api("chat", "chat")
COMPLETIONS = Api("completions", "completions")
MESSAGES = Api("messages", "messages")
RESPONSES = Api("responses", "responses")
_POOLING = Api("pooling", "json")
_AUDIO = Api("audio", "form")

APIS = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/v1/responses": RESPONSES,
    "/v1/messages": MESSAGES,
    "/v1/embeddings": Api("embeddings", "embeddings"),
    "/v1/chat/completions/batch": Api("chat_batch", "json"),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"], _POOLING),
    **dict.fromkeys(["/classify", "/v1/classify", "/pooling"], _POOLING),
    "/v2/embed": Api("cohere_embed", "json"),  # Unlike the others, it has no `cache_salt`.
    **dict.fromkeys(["/v1/audio/transcriptions", "/v1/audio/translations"], _AUDIO),
}
TOKENIZER_ROUTES = {
    "/v1/messages/count_tokens": "count_tokens",
    **dict.fromkeys(["/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize"], "tokenize"),
}
"""By path, the label of each route that does not run the model, and so is not scheduled."""
QUESTION_APIS = {api.name: api for api in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "image")


def api_told_from(body: Json) -> Api:
    """A body with `messages` is a chat, unless it holds something that only Messages has."""
    if body.get("messages") is None:
        return COMPLETIONS if body.get("prompt") is not None else RESPONSES
    blocks = (b for m in objects_in(body["messages"]) for b in objects_in(m.get("content")))
    is_anthropic = (
        body.get("system")
        or any("input_schema" in tool for tool in objects_in(body.get("tools")))
        or any(map(_is_anthropic_block, blocks))
    )
    return MESSAGES if is_anthropic else CHAT


def _is_anthropic_block(block: Json) -> bool:
    kind = block.get("type")
    if kind == "thinking":
        return "signature" in block
    return kind in _ANTHROPIC_BLOCKS and (kind != "image" or "source" in block)
