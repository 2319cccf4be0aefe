"""Tells whether a model's prompts come back extended, as the turns of agents do."""

from router.fleet.load.sessions import RecentSessions, marked_tokens, marks_of

_DECAY = 0.99
_ON_SHARE = 0.5
_OFF_SHARE = 0.45  # The gap keeps traffic near the threshold from switching at every request.


class Returns:
    """Owns the share of prompt tokens that repeat an earlier prompt up to about its end.

    The hit rate cannot stand in for this, since it is lowest just when the cache is overrun.
    """

    def __init__(self) -> None:
        self.are_common = False
        self.sessions = RecentSessions()
        self._tokens = 0.0
        self._returned_tokens = 0.0
        self._lost_tokens = 0.0

    @property
    def share(self) -> float:
        return self._returned_tokens / self._tokens if self._tokens else 0.0

    @property
    def lost_share(self) -> float:
        """The share of the returning tokens that no cache held any more."""
        return self._lost_tokens / self._returned_tokens if self._returned_tokens else 0.0

    def note_lost(self, tokens: int) -> None:
        self._lost_tokens += tokens

    def note(self, keys: bytes, block_size: int, length: int, now: float) -> int:
        """Return how many of the prompt's tokens repeat an earlier prompt."""
        returned = self.sessions.note(marks_of(keys), marked_tokens(keys, block_size), now)
        self._tokens = _DECAY * self._tokens + length
        self._returned_tokens = _DECAY * self._returned_tokens + returned
        self._lost_tokens *= _DECAY
        self.are_common = self.share > (_OFF_SHARE if self.are_common else _ON_SHARE)
        return returned
