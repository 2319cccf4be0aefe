"""The images that one rank has lately encoded. Engines keep these apart from any prefix."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

# No engine reports this size. vLLM keeps the embeddings of 2,048 to 16,384 tokens by default, and
# the preprocessed pixels of many more.
_CAPACITY_TOKENS = 32_768
_LEAST_TOKENS = 64  # This bounds the entries too.


class EncoderInput(NamedTuple):
    """One of a prompt's images, sounds or videos."""

    key: int
    tokens: int
    end: int
    """A cached prefix of this length makes it needless to encode."""


class EncoderCache:
    """Owns the router's guess at one rank's encoder cache, from the requests sent there."""

    __slots__ = ("_size_tokens", "_tokens")

    def __init__(self) -> None:
        self._tokens: OrderedDict[int, int] = OrderedDict()
        self._size_tokens = 0

    def tokens_to_encode(self, inputs: Iterable[EncoderInput], cached_tokens: int) -> int:
        held = self._tokens
        return sum(tokens for key, tokens, end in inputs if end > cached_tokens and key not in held)

    def note_sent(self, inputs: Iterable[EncoderInput], cached_tokens: int) -> None:
        for key, tokens, end in inputs:
            if end > cached_tokens:
                size = min(max(tokens, _LEAST_TOKENS), _CAPACITY_TOKENS)
                self._size_tokens += size - self._tokens.pop(key, 0)
                self._tokens[key] = size
        while self._size_tokens > _CAPACITY_TOKENS:
            self._size_tokens -= self._tokens.popitem(last=False)[1]
