"""Follows sessions without ids or prompts: a session is one key near its last prompt's end."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from indexer.kernel import HASH_BYTES, hashes_in

RECENT_SECONDS = 300.0
"""A session that has been silent for this long is taken to have ended."""
_REMEMBERED_SESSIONS = 100_000
_SIGNIFICANT_BITS = 5
_MARKS_TRIED = 64  # They reach down to a sixteenth of the prompt.


@lru_cache(maxsize=1024)
def _depths_from(deepest: int) -> tuple[int, ...]:
    depths = [deepest]
    while len(depths) < _MARKS_TRIED and depths[-1] > 1:
        depths.append(_depth_within(depths[-1] - 1))
    return tuple(depths)


def _depth_within(blocks: int) -> int:
    """These depths in blocks are at most 6% apart, and the same for every prompt."""
    spare_bits = max(0, blocks.bit_length() - _SIGNIFICANT_BITS)
    return blocks >> spare_bits << spare_bits


def marked_tokens(keys: bytes, block_size: int) -> int:
    """The length of a prompt up to its first mark."""
    return _depth_within(len(keys) // HASH_BYTES) * block_size


def marks_of(keys: bytes) -> Iterator[int]:
    """A few of a prompt's keys, deepest first. The first mark of an earlier turn is among them."""
    blocks = hashes_in(keys)
    depths = _depths_from(_depth_within(len(blocks))) if blocks else ()
    return (blocks[depth - 1] for depth in depths)


class RecentSessions:
    """Owns the length and time of each session's last turn, by that turn's first mark."""

    __slots__ = ("_turns",)

    def __init__(self) -> None:
        self._turns: OrderedDict[int, tuple[int, float]] = OrderedDict()

    def note(self, marks: Iterable[int], tokens: int, now: float) -> int:
        """Return the length of the earlier turn that this prompt continues, or 0."""
        turns, earlier, first = self._turns, 0, None
        for mark in marks:
            first = mark if first is None else first
            if mark in turns:
                earlier = turns.pop(mark)[0]
                break
        if first is not None:
            turns[first] = (tokens, now)
            if len(turns) > _REMEMBERED_SESSIONS:
                turns.popitem(last=False)
        return earlier

    def forget_ended(self, now: float) -> None:
        turns = self._turns
        while turns and now - next(iter(turns.values()))[1] >= RECENT_SECONDS:
            turns.popitem(last=False)

    def recent(self, now: float) -> Iterator[tuple[int, int, float]]:
        """Each one's mark, tokens and seconds of silence, the latest first."""
        for mark, (tokens, at) in reversed(self._turns.items()):
            if now - at >= RECENT_SECONDS:
                return
            yield mark, tokens, now - at
