"""A request's words before they are tokens, whichever API they came by."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from indexer.kernel import xxh3
from indexer.kernel.packed import TOKEN_BYTES

Json = dict[str, Any]
Kind = Literal["completion", "chat", "tools"]
TEXT_PARTS = frozenset(["text", "input_text", "output_text", "refusal", "thinking"])
_MAX_STAND_IN_BYTES = 1 << 20


@dataclass(slots=True)
class Text:
    body: Json
    """As /v1/chat/completions or /v1/completions takes it."""
    size_bytes: int
    exact: bool = True
    """False where the body is our rewriting of another API's, so the engine's tokens may differ."""
    tokenizable: bool = True
    is_traffic: bool = True
    """False for an operator's `explain`, which must raise no problem."""

    @property
    def kind(self) -> Kind:
        if self.body.get("messages") is None:
            return "completion"
        return "tools" if self.body.get("tools") else "chat"

    @property
    def has_media(self) -> bool:
        return any(
            isinstance(part, dict) and not is_text_part(part)
            for message in objects_in(self.body.get("messages"))
            if isinstance(content := message.get("content"), list)
            for part in content
        )

    def truncated(self, tokens: bytes) -> bytes:
        kept = self.body.get("truncate_prompt_tokens")
        if type(kept) is not int or kept <= 0:
            return tokens
        size = kept * TOKEN_BYTES
        return tokens[:size] if self.body.get("truncation_side") == "right" else tokens[-size:]

    def stand_in_tokens(self) -> bytes:
        """Four bytes of text as one token: about the true count, and equal where prefixes are."""
        pieces = [_as_bytes(self.body.get(name)) for name in ("tools", "prompt")]
        for message in objects_in(self.body.get("messages")):
            content = message.get("content")
            pieces += [b"\n", _as_bytes(message.get("role")), b":"]
            pieces += map(_part_bytes, content if isinstance(content, list) else [content])
            pieces.append(_as_bytes(message.get("tool_calls")))
        joined = b"".join(pieces)[:_MAX_STAND_IN_BYTES]
        return joined + bytes(-len(joined) % TOKEN_BYTES)


def objects_in(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def is_text_part(part: Json) -> bool:
    kind = part.get("type")
    return isinstance(kind, str) and kind in TEXT_PARTS


def text_of(part: Json) -> object:
    return part.get(part["type"] if part["type"] in ("refusal", "thinking") else "text")


def _part_bytes(part: object) -> bytes:
    if not isinstance(part, dict):
        return _as_bytes(part)
    if is_text_part(part):
        return _as_bytes(text_of(part))
    return b"%016x" % xxh3(_as_bytes(part))  # an image's bytes say nothing of its token count


def _as_bytes(value: object) -> bytes:
    if not value:
        return b""
    if isinstance(value, str):
        return value.encode(errors="replace")
    try:
        return msgspec.json.encode(value)
    except (UnicodeError, RecursionError):
        return b""
