"""A request's words before they are tokens, whichever API they came by."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

import msgspec

from indexer.kernel import TOKEN_BYTES, xxh3

Json = dict[str, Any]
ApiName = Literal["chat", "completions", "messages", "responses"]
TEXT_PARTS = frozenset(["text", "input_text", "output_text", "refusal", "thinking"])
# Claude Code opens its system prompt with this line, which differs in every request.
BILLING_LINE = "x-anthropic-billing-header"
_MAX_STAND_IN_BYTES = 1 << 20


class PromptKind(NamedTuple):
    """Requests of one kind are rendered by the same rules, and so are trusted together."""

    api: ApiName
    has_tools: bool = False

    def __str__(self) -> str:
        return f"{self.api} requests with tools" if self.has_tools else f"{self.api} requests"


_kind = cache(PromptKind)


class TooMuchNewText(Exception):
    """Tokenizing this would take too long to do on the event loop."""


def check_new_text(texts: Sequence[str], max_bytes: float) -> None:
    """Tokenizing takes time by the byte, and a character may be four of them."""
    length = sum(map(len, texts))
    if length > max_bytes or (4 * length > max_bytes and len("".join(texts).encode()) > max_bytes):
        raise TooMuchNewText


@dataclass(slots=True)
class PromptText:
    """A request's body, with what is needed to find its tokens."""

    body: Json
    """As the client sent it."""
    size_bytes: int
    exact: bool = True
    """False where the body does not hold the engine's whole prompt, as with a stored history."""
    tokenizable: bool = True
    is_traffic: bool = True
    """False for an operator's `explain`, which must raise no problem."""
    api: ApiName = "chat"
    """A chat without `messages` is taken for a completion."""
    cache_salt: str | None = None
    """Keeps its cached tokens apart, or their speed would tell what others have sent."""
    tenant: str = ""
    """Keeps its media and its miscounts apart, even with no salt. Empty for the router's own."""
    has_lasting_urls: bool = False
    """Whether its media's URLs are known to be good for more than one use."""
    chat: Json = field(init=False)
    """The body as a chat or a completion. The reader fills it in for the other APIs."""
    kind: PromptKind = field(init=False)

    def __post_init__(self) -> None:
        self.chat = self.body
        if self.api == "chat" and self.body.get("messages") is None:
            self.api = "completions"
        self.kind = _kind(self.api, self.api != "completions" and bool(self.body.get("tools")))

    @property
    def has_media(self) -> bool:
        messages = self.chat.get("messages")
        for message in messages if isinstance(messages, list) else ():
            content = message.get("content") if type(message) is dict else None
            if type(content) is list and any(map(is_media, content)):
                return True
        return False

    def truncated(self, tokens: bytes) -> bytes:
        kept = self.body.get("truncate_prompt_tokens")
        if type(kept) is not int or kept <= 0:
            return tokens
        size = kept * TOKEN_BYTES
        return tokens[:size] if self.body.get("truncation_side") == "right" else tokens[-size:]

    def stand_in_tokens(self) -> bytes:
        """Four bytes of text as one token: about the true count, and equal where prefixes are."""
        pieces = [as_bytes(self.chat.get(name)) for name in ("tools", "prompt")]
        pieces += map(message_bytes, objects_in(self.chat.get("messages")))
        joined = b"".join(pieces)[:_MAX_STAND_IN_BYTES]
        return joined + bytes(-len(joined) % TOKEN_BYTES)


def objects_in(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text_of(part: Json) -> object:
    return part.get(part["type"] if part["type"] in ("refusal", "thinking") else "text")


def message_bytes(message: Json) -> bytes:
    """A chat message's words, without the marks that clients change from turn to turn."""
    content = message.get("content")
    if type(content) is str and len(message) == 2 and message.get("role") in ("user", "assistant"):
        return f"\n{message['role']}:{content}".encode(errors="replace")
    parts = [_part_bytes(part) for part in (content if isinstance(content, list) else [content])]
    if message.get("role") == "system":
        mark = BILLING_LINE.encode()
        parts = [part.partition(b"\n")[2] if part.startswith(mark) else part for part in parts]
    thought = as_bytes(message.get("reasoning") or message.get("reasoning_content"))
    calls = as_bytes(message.get("tool_calls"))
    return b"".join([b"\n", as_bytes(message.get("role")), b":", thought, *parts, calls])


def as_bytes(value: object) -> bytes:
    if not value:
        return b""
    if isinstance(value, str):
        return value.encode(errors="replace")
    try:
        return msgspec.json.encode(value)
    except (UnicodeError, RecursionError):
        return b""


def is_media(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    kind = part.get("type")
    return not (isinstance(kind, str) and (kind in TEXT_PARTS or kind == "tool_reference"))


def _part_bytes(part: object) -> bytes:
    if not isinstance(part, dict):
        return as_bytes(part)
    if is_media(part):  # an image's size in bytes says nothing of its size in tokens
        return b"%016x" % xxh3(as_bytes({k: v for k, v in part.items() if k != "cache_control"}))
    return as_bytes(text_of(part) or part.get("name"))
