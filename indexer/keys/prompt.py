"""A request as the index sees it."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import NamedTuple

from indexer.events.model import Shape
from indexer.kernel import block_keys, chain_keys
from indexer.kernel.packed import TOKEN_BYTES, pack_hashes
from indexer.keys.identity import media_hash, read_salt, seed_of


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
            has_media = self.media or self.salt.as_media is not None
            media = self._media_by_block(shape.block_size) if has_media else None
            keys = self._keys[shape] = block_keys(self.tokens, *shape, seed, None, media)
        return keys

    def _media_by_block(self, block_size: int) -> dict[int, bytes]:
        """Blocks between two items' edges share one value, since an item may cover a million."""
        changes: defaultdict[int, Counter[int]] = defaultdict(Counter)
        if self.salt.as_media is not None:
            changes[0][self.salt.as_media] += 1
            changes[1][self.salt.as_media] -= 1
        for item in self.media:
            first = max(0, item.offset) // block_size
            stop = -(-min(item.offset + item.length, self.length) // block_size)
            if first < stop:
                digest = media_hash(item.id, self.lora_name)
                changes[first][digest] += 1
                changes[stop][digest] -= 1
        by_block: dict[int, bytes] = {}
        present: list[int] = []
        for first, stop in pairwise(sorted(changes)):
            for digest, change in changes[first].items():
                at = bisect_left(present, digest)
                present[at : at + max(0, -change)] = [digest] * change
            if present:
                by_block.update(zip(range(first, stop), repeat(pack_hashes(present))))
        return by_block
