"""How a chat's real tokens differ from those of the same chat with words in place of its media."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from indexer import Media
from indexer.kernel import TOKEN_BYTES
from router.engines.tokenize_routes import WorkerTokens
from router.prompts.trust import first_difference


class Splice(NamedTuple):
    """Tokens to put in place of others. Offsets of its media count from its own start."""

    words: bytes
    real: WorkerTokens
    seen_at: int = 0
    """The byte at which `words` first stood, and in the same conversation still do."""

    def find_in(self, tokens: bytes, start: int) -> int | None:
        if self.seen_at >= start and tokens.startswith(self.words, self.seen_at):
            return self.seen_at
        at = tokens.find(self.words, start)
        while at > 0 and at % TOKEN_BYTES:
            at = tokens.find(self.words, at + 1)
        return None if at < 0 else at


def splice_between(words: bytes, real: WorkerTokens) -> Splice:
    """The shortest that turns one into the other. `real.media` are in the order of their tokens."""
    tokens, media = real
    head = _common_bytes(words, tokens)
    tail_from = head = min([head, *(item.offset * TOKEN_BYTES for item in media)])
    for item in media:
        tail_from = max(tail_from, (item.offset + item.length) * TOKEN_BYTES)
    tail = _common_bytes(words[head:][::-1], tokens[tail_from:][::-1])
    inside = WorkerTokens(tokens[head : len(tokens) - tail], _moved(media, -head))
    return Splice(words[head : len(words) - tail], inside, head)


def spliced(tokens: bytes, splices: Iterable[tuple[int, Splice]]) -> WorkerTokens:
    """Apply each splice at its byte. They come in order, and do not overlap."""
    result, media, done = bytearray(), list[Media](), 0
    for at, splice in splices:
        result += tokens[done:at]
        media += _moved(splice.real.media, len(result))
        result += splice.real.tokens
        done = at + len(splice.words)
    return WorkerTokens(bytes(result) + tokens[done:], media)


def own_tokens(real: WorkerTokens, item: Media) -> WorkerTokens:
    """One medium by itself."""
    start = item.offset * TOKEN_BYTES
    tokens = real.tokens[start : start + item.length * TOKEN_BYTES]
    return WorkerTokens(tokens, [item._replace(offset=0)])


def _common_bytes(one: bytes, other: bytes) -> int:
    at = first_difference(one, other)
    return len(one) if at is None else at * TOKEN_BYTES


def _moved(media: Sequence[Media], size_bytes: int) -> list[Media]:
    return [item._replace(offset=item.offset + size_bytes // TOKEN_BYTES) for item in media]
