"""A request as the index sees it."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from indexer.events.model import Shape
from indexer.kernel import block_keys, chain_keys
from indexer.kernel.packed import TOKEN_BYTES, hashes_in, pack_hashes
from indexer.keys.identity import media_hash, read_salt, seed_of

_MEDIA_BLOCKS_AT_ONCE = 4096


class Media(NamedTuple):
    id: str
    offset: int
    length: int


class Prompt:
    """Owns a request's tokens and identity, and its block keys for each block size."""

    __slots__ = (
        "_keys",
        "exact",
        "length",
        "lora_name",
        "may_heal",
        "media",
        "reusable",
        "salt",
        "tokens",
    )

    def __init__(
        self,
        tokens: bytes,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        media: Sequence[Media] = (),
        *,
        exact: bool = True,
    ) -> None:
        self.tokens = tokens
        self.length = len(tokens) // TOKEN_BYTES
        # An engine must compute the last token to sample from it, so that one is never a hit.
        self.reusable = max(0, self.length - 1)
        self.lora_name = lora_name or None
        self.salt = read_salt(cache_salt)
        self.media = media
        # Whether these are the engine's own tokens, so that its events will confirm them.
        self.exact = exact
        # Whether blocks of unknown parentage may be placed by finding their tokens in this prompt.
        self.may_heal = True
        self._keys: dict[Shape, bytes] = {}

    @classmethod
    def from_local_hashes(cls, local_hashes: bytes, block_size: int) -> "Prompt":
        """Make a prompt from block hashes. They leave out its tail, so every block can be a hit."""
        return cls.from_keys(chain_keys(local_hashes), Shape(block_size))

    @classmethod
    def from_keys(cls, keys: bytes, shape: Shape, length: int | None = None) -> "Prompt":
        prompt = cls(b"")
        prompt._keys[shape] = keys
        prompt.length = prompt.reusable = len(keys) // 8 * shape.block_size
        if length is not None:
            prompt.length, prompt.reusable = length, max(0, length - 1)
        return prompt

    def keys(self, shape: Shape) -> bytes:
        keys = self._keys.get(shape)
        if keys is None:
            if not self.tokens:  # hashes made for EAGLE do not say so
                return self._keys.get(Shape(shape.block_size), b"")
            seed = seed_of(self.lora_name, self.salt.hash)
            if self.media or self.salt.as_media is not None:
                keys = self._keys_with_media(shape, seed)
            else:
                keys = block_keys(self.tokens, *shape, seed, None, None)
            self._keys[shape] = keys
        return keys

    def _keys_with_media(self, shape: Shape, seed: int) -> bytes:
        step = shape.block_size * TOKEN_BYTES
        pieces = []
        parent = None
        for first, stop, suffix in self._media_runs(*shape):
            # One table of a million blocks would take several times as long as these small ones.
            for start in range(first, stop, _MEDIA_BLOCKS_AT_ONCE):
                count = min(_MEDIA_BLOCKS_AT_ONCE, stop - start)
                end = (start + count) * step + shape.lookahead * TOKEN_BYTES
                media = dict.fromkeys(range(count), suffix) if suffix else None
                if keys := block_keys(self.tokens[start * step : end], *shape, seed, parent, media):
                    pieces.append(keys)
                    parent = hashes_in(keys)[-1]
        return b"".join(pieces)

    def _media_runs(self, block_size: int, lookahead: int) -> Iterator[tuple[int, int, bytes]]:
        """Yield each run of blocks that hold the same media, with those media's packed hashes."""
        changes: defaultdict[int, Counter[int]] = defaultdict(Counter)
        if self.salt.as_media is not None:
            changes[0][self.salt.as_media] += 1
            changes[1][self.salt.as_media] -= 1
        for item in self.media:
            first = max(0, item.offset - lookahead) // block_size
            stop = -(-min(item.offset + item.length, self.length) // block_size)
            if first < stop:
                digest = media_hash(item.id, self.lora_name)
                changes[first][digest] += 1
                changes[stop][digest] -= 1
        present: list[int] = []
        for first, stop in pairwise(sorted({0, self.length // block_size, *changes})):
            for digest, change in changes[first].items():
                at = bisect_left(present, digest)
                present[at : at + max(0, -change)] = [digest] * change
            yield first, stop, pack_hashes(present)
