"""The engines' routes that the router serves. Any other, admin routes above all, stays closed."""

from typing import Literal, NamedTuple

from router.engines.known import ENGINES
from router.engines.text import ApiName, Json, objects_in
from router.engines.token_route import TokenRoute
from router.engines.usage import ResponseUsageReader, UsageReader


class Api(NamedTuple):
    """One of the APIs whose requests the router forwards."""

    path: str
    name: str
    """Its label, which routes of one sort share."""
    reads_as: ApiName | Literal["embeddings", "json", "form"]
    """`json` and `form` bodies are only searched for their model."""
    token_route: TokenRoute | None = None
    """Set for a route that only one kind of engine has."""

    @property
    def tokens_field(self) -> bytes | None:
        """The field that may hold the prompt as token ids."""
        if self.token_route:
            return self.token_route.tokens_field.encode()
        return b"prompt" if self.reads_as == "completions" else None

    def usage_reader(self) -> UsageReader:
        if self.token_route:
            return self.token_route.usage_reader()
        return ResponseUsageReader() if self is RESPONSES else UsageReader()

    def with_rank(self, body: bytes, rank: str | None) -> bytes:
        """The body that reaches this rank, which on most routes a header picks."""
        field = rank and self.token_route and self.token_route.rank_field
        if not field:
            return body
        # The engine takes the last of two fields with one name, so the client's own cannot win.
        return b'%b,"%b":%d}' % (body[: body.rindex(b"}")], field.encode(), int(rank or 0))

    def one_token_request(self, model: str | None, text: str) -> Json:
        """The cheapest body with this prompt, on one of the APIs that generate from words."""
        if self is COMPLETIONS:
            return {"model": model, "prompt": text, "max_tokens": 1}
        if self is RESPONSES:  # SGLang keeps two of these tokens for itself.
            return {"model": model, "input": text, "max_output_tokens": 4, "store": False}
        return {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1}


CHAT = Api("/v1/chat/completions", "chat", "chat")
COMPLETIONS = Api("/v1/completions", "completions", "completions")
MESSAGES = Api("/v1/messages", "messages", "messages")
RESPONSES = Api("/v1/responses", "responses", "responses")
_SCORING_PATHS = ("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score")
_POOLING_PATHS = (*_SCORING_PATHS, "/classify", "/v1/classify", "/pooling")
_AUDIO_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_TOKEN_ROUTES = filter(None, (engine.token_route for engine in ENGINES.values()))
_FORWARDED = [
    *(CHAT, COMPLETIONS, RESPONSES, MESSAGES),
    Api("/v1/embeddings", "embeddings", "embeddings"),
    Api("/v1/chat/completions/batch", "chat_batch", "json"),
    *(Api(path, "pooling", "json") for path in _POOLING_PATHS),
    Api("/v2/embed", "cohere_embed", "json"),  # Unlike the others, it has no `cache_salt`.
    *(Api(path, "audio", "form") for path in _AUDIO_PATHS),
    *(Api(route.path, route.name, "completions", route) for route in _TOKEN_ROUTES),
]
APIS = {api.path: api for api in _FORWARDED}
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
