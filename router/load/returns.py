"""Tells whether a model's prompts come back extended, as the turns of agents do."""

from collections import OrderedDict
from functools import lru_cache

from indexer.kernel.packed import hashes_in

_DECAY = 0.99
_ON_SHARE = 0.5
_OFF_SHARE = 0.45  # The gap keeps traffic near the threshold from switching at every request.
_REMEMBERED_PROMPTS = 100_000
_SIGNIFICANT_BITS = 5
_MARKS_TRIED = 64  # They reach down to a sixteenth of the prompt.


@lru_cache(maxsize=1024)
def _marks_from(deepest: int) -> tuple[int, ...]:
    marks = [deepest]
    while len(marks) < _MARKS_TRIED and marks[-1] > 1:
        marks.append(_mark_within(marks[-1] - 1))
    return tuple(marks)


def _mark_within(blocks: int) -> int:
    """Marks are depths in blocks, at most 6% apart and the same for every prompt."""
    spare_bits = max(0, blocks.bit_length() - _SIGNIFICANT_BITS)
    return blocks >> spare_bits << spare_bits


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
        returned = 0
        if blocks := hashes_in(keys):
            ends = self._ends
            deepest = _mark_within(len(blocks))
            for depth in _marks_from(deepest):
                if blocks[depth - 1] in ends:
                    del ends[blocks[depth - 1]]
                    returned = depth * block_size
                    break
            ends[blocks[deepest - 1]] = None
            if len(ends) > _REMEMBERED_PROMPTS:
                ends.popitem(last=False)
        self._tokens = _DECAY * self._tokens + length
        self._returned_tokens = _DECAY * self._returned_tokens + returned
        self.are_common = self.share > (_OFF_SHARE if self.are_common else _ON_SHARE)
