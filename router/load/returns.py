"""Tells whether a model's prompts come back extended, as the turns of agents do."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

from indexer.kernel.packed import hashes_in

_DECAY = 0.99
_ON_SHARE = 0.5
_OFF_SHARE = 0.45  # The gap keeps traffic near the threshold from switching at every request.
_REMEMBERED_PROMPTS = 100_000
_SIGNIFICANT_BITS = 5
_MARKS_TRIED = 64  # They reach down to a sixteenth of the prompt.


def _marks(blocks: int) -> Iterator[int]:
    """Depths in blocks, at most 6% apart and the same for every prompt, from the deepest."""
    while blocks:
        spare_bits = max(0, blocks.bit_length() - _SIGNIFICANT_BITS)
        blocks = blocks >> spare_bits << spare_bits
        yield blocks
        blocks -= 1


class Returns:
    """Owns the share of prompt tokens that repeat an earlier prompt up to about its end.

    The hit rate cannot stand in for this, since it is lowest just when the cache is overrun.
    """

    def __init__(self) -> None:
        self.are_common = False
        self._ends: OrderedDict[int, None] = OrderedDict()
        self._tokens = 0.0
        self._returned_tokens = 0.0

    @property
    def share(self) -> float:
        return self._returned_tokens / self._tokens if self._tokens else 0.0

    def note(self, keys: bytes, block_size: int, length: int) -> None:
        blocks = hashes_in(keys)
        returned = 0
        for depth in islice(_marks(len(blocks)), _MARKS_TRIED):
            if blocks[depth - 1] in self._ends:
                del self._ends[blocks[depth - 1]]
                returned = depth * block_size
                break
        if blocks:
            self._ends[blocks[next(_marks(len(blocks))) - 1]] = None
            if len(self._ends) > _REMEMBERED_PROMPTS:
                self._ends.popitem(last=False)
        self._tokens = _DECAY * self._tokens + length
        self._returned_tokens = _DECAY * self._returned_tokens + returned
        self.are_common = self.share > (_OFF_SHARE if self.are_common else _ON_SHARE)
