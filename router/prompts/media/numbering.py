"""Some prompts number their media, so that a medium's tokens depend on how many came before."""

from collections import Counter
from collections.abc import Sequence

from indexer.kernel import TOKEN_BYTES, xxh3
from router.engines.text import Json, as_bytes
from router.engines.tokenize_routes import WorkerTokens
from router.prompts.media.parts import MediaMessage, blank_image

_NEARBY_TOKENS = 16
_WORDS = {"type": "text", "text": " ".join(["word"] * _NEARBY_TOKENS)}
_TURN = [
    {"role": "assistant", "content": [_WORDS]},
    {"role": "user", "content": [blank_image("chat"), _WORDS]},
]
TRIAL_CHAT: Json = {"messages": [{"role": "user", "content": [_WORDS]}, *_TURN, *_TURN]}
"""Shows one image twice, among the same words."""


def shows_numbers(trial: WorkerTokens) -> bool:
    """Whether the trial's two images differ, in their own tokens or in those beside them."""
    seen = set()
    for item in trial.media:
        start, end = item.offset - _NEARBY_TOKENS, item.offset + item.length + _NEARBY_TOKENS
        seen.add(trial.tokens[start * TOKEN_BYTES : end * TOKEN_BYTES])
    return len(seen) != 1


def numbered(messages: Sequence[MediaMessage], *, images: bool) -> list[MediaMessage]:
    """Sounds and videos are always numbered, since there is no blank one to try a model with."""
    before, result = Counter[bool](), []
    for message in messages:
        parts = []
        for part in message.parts:
            parts.append(part._replace(number=before[part.is_image]))
            before[part.is_image] += images or not part.is_image
        numbers, outline = [part.number for part in parts], message.outline
        outline = xxh3(as_bytes(numbers), outline) if any(numbers) else outline
        result.append(MediaMessage(parts, outline))
    return result
