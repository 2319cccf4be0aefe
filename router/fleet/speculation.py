"""Finds out whether a worker's hits lose their last block, as they do with EAGLE or MTP."""

_REPLIES_TO_OVERRULE = 3


class Speculation:
    """Owns the evidence. An engine's metrics show that it speculates, but not by which method."""

    def __init__(self) -> None:
        self.is_suspected = False
        """Whether its metrics and its release say that it may lose the block."""
        self._seen: bool | None = None
        self._replies_against = 0

    @property
    def loses_last_block(self) -> bool:
        return self.is_suspected if self._seen is None else self._seen

    def note_reply(self, predicted: int, actual: int, block_size: int) -> bool:
        """Return whether the rule has changed. One short hit is more likely an eviction."""
        loses = self.loses_last_block
        if actual == predicted + (block_size if loses else -block_size):
            self._replies_against += 1
        elif actual == predicted > 0:
            self._replies_against = 0
        if self._replies_against < _REPLIES_TO_OVERRULE:
            return False
        self._seen, self._replies_against = not loses, 0
        return True
