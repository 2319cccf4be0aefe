"""Tokenizes only what is new in a prompt, by keeping the tokens of its segments.

A tokenizer takes special tokens out of a text first, and treats the stretches between them one by
one. So a prompt can be cut at such a token, and a conversation's earlier turns looked up.
"""

import math
import secrets
from collections.abc import Iterable, Sequence

from tokenizers import AddedToken, CompiledTokenizer

from indexer.kernel import TOKEN_BYTES, Segments, tokens_from_dlpack, xxh3
from router.engines.text import check_new_text
from router.prompts.segment_cache import SegmentCache

_SHORTEST_CUT_CHARACTERS = 2048  # a shorter text is tokenized faster than it is cut and stored
_SMALLEST_MEAN_SEGMENT_CHARACTERS = 24


class SegmentEncoder:
    """One tokenizer, with the special token at which its prompts are cut."""

    def __init__(self, tokenizer: CompiledTokenizer, cache: SegmentCache, sample: str) -> None:
        """`sample` is a rendered chat. Its most frequent special token becomes the separator."""
        self._tokenizer = tokenizer
        self._cache = cache
        # A seed of its own keeps tokenizers apart in one cache, and makes collisions unguessable.
        self._seed = secrets.randbits(63)
        self.separator = _best_separator(list(tokenizer.added_tokens.values()), sample)
        self._separator_token = self.encode_whole(self.separator, False)
        wrapped = self.encode_whole(self.separator, True)
        if len(self._separator_token) != TOKEN_BYTES or wrapped.count(self._separator_token) != 1:
            self._wrapping = None
        else:
            self._wrapping = wrapped.partition(self._separator_token)[::2]
        if len(self._separator_token) != TOKEN_BYTES:
            self.separator = ""

    def encode(
        self,
        pieces: Sequence[str],
        add_special_tokens: bool,
        salt: str | None = None,
        max_new_bytes: float = math.inf,
    ) -> bytes:
        """Tokenize the text that `pieces` make up. Raises `TooMuchNewText`.

        Texts with different salts share no cached segment.
        """
        length = sum(map(len, pieces))
        wrapping = self._wrapping if add_special_tokens else (b"", b"")
        if length >= _SHORTEST_CUT_CHARACTERS and self.separator and wrapping is not None:
            seed = xxh3(salt.encode(errors="replace"), self._seed) if salt else self._seed
            most_cuts = length // _SMALLEST_MEAN_SEGMENT_CHARACTERS
            segments = Segments(pieces, self.separator, seed, most_cuts)
            if 1 < len(segments.keys) <= most_cuts:
                tokens = self._tokens_of(segments, max_new_bytes)
                return wrapping[0] + self._separator_token.join(tokens) + wrapping[1]
        check_new_text(pieces, max_new_bytes)
        return self.encode_whole("".join(pieces), add_special_tokens)

    def encode_whole(self, text: str, add_special_tokens: bool) -> bytes:
        encoding = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, padding=None, truncation=None
        )
        return tokens_from_dlpack(encoding.ids_dlpack)

    def _tokens_of(self, segments: Segments, max_new_bytes: float) -> list[bytes]:
        """The last segment is not kept, since no separator ends it."""
        *keys, _ = segments.keys
        tokens, missing = self._cache.get_all(keys)
        texts = [segments.text(at) for at in (*missing, len(keys))]
        check_new_text(texts, max_new_bytes)
        for at, text in zip(missing, texts, strict=False):
            tokens[at] = self._encode_between(text, at > 0, True)
            self._cache.put(keys[at], tokens[at])
        tokens.append(self._encode_between(texts[-1], True, False))
        return tokens

    def _encode_between(self, segment: str, has_left: bool, has_right: bool) -> bytes:
        """A segment is encoded with its separators, which may swallow the space beside them."""
        text = self.separator * has_left + segment + self.separator * has_right
        tokens = self.encode_whole(text, False)
        return tokens[TOKEN_BYTES * has_left : len(tokens) - TOKEN_BYTES * has_right]


def _best_separator(added: list[AddedToken], sample: str) -> str:
    used = [token for token in added if token.content in sample]
    used.sort(key=lambda token: -sample.count(token.content))
    return next((token.content for token in used if _always_splits(token, added)), "")


def _always_splits(token: AddedToken, added: Iterable[AddedToken]) -> bool:
    """Whether the tokenizer matches this token wherever its text appears."""
    text = token.content
    if token.single_word or token.normalized or text != text.strip():
        return False
    starts = tuple(text[:end] for end in range(1, len(text)))
    # A token that holds this one, or ends with its beginning, could be matched in its place.
    return not any(
        other.content.endswith(starts) or (text in other.content and text != other.content)
        for other in added
    )
