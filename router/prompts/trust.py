"""Whether a model's local tokens can be taken for the engine's, by kind of request."""

from collections import Counter
from itertools import compress, count
from operator import ne

from indexer.kernel.packed import TOKEN_BYTES, tokens_in
from router.prompts.text import Kind, Text

DISTRUST_SECONDS = 600.0
_FIRST_CHECKED = 3
_ONE_IN = 100
_SUSPICION_SECONDS = 10.0
_WORDS = "Is the café open at 7:30?\n  Answer in a word."
SAMPLES = (
    Text({"prompt": _WORDS}, len(_WORDS)),
    Text({"messages": [{"role": "user", "content": _WORDS}]}, len(_WORDS)),
)


def first_difference(ours: bytes, theirs: bytes) -> int | None:
    if ours == theirs:
        return None
    differing = compress(count(), map(ne, tokens_in(ours), tokens_in(theirs)))
    return next(differing, min(len(ours), len(theirs)) // TOKEN_BYTES)


class Trust:
    def __init__(self) -> None:
        self.differences: dict[Kind, tuple[float, str]] = {}
        self._uses: Counter[Kind] = Counter()
        self._suspected_at = -_SUSPICION_SECONDS

    def allows(self, kind: Kind, now: float) -> bool:
        if not self.differences:
            return True
        for expired in [k for k, (until, _) in self.differences.items() if until <= now]:
            del self.differences[expired], self._uses[expired]
        is_within_chat = kind == "tools" and "chat" in self.differences
        return kind not in self.differences and not is_within_chat

    def is_due(self, kind: Kind) -> bool:
        """Count one use. Return whether to check it against the engine."""
        self._uses[kind] += 1
        return self._uses[kind] <= _FIRST_CHECKED or self._uses[kind] % _ONE_IN == 0

    def suspect(self, now: float) -> bool:
        """An engine counted other prompt tokens than we did. Return whether to check that one."""
        is_due = now - self._suspected_at >= _SUSPICION_SECONDS
        if is_due:
            self._suspected_at = now
        return is_due

    def compare(self, kind: Kind, ours: bytes, theirs: bytes, worker_id: str, now: float) -> None:
        at = first_difference(ours, theirs)
        if at is not None:
            what = f"Local {kind} tokens differ from {worker_id}'s at position {at}"
            self.differences[kind] = (now + DISTRUST_SECONDS, what)
