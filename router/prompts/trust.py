"""Whose tokens can be taken for the engine's, for one model and one kind of request.

There are three witnesses. Local tokens are sampled against a worker's. The prompt count in a
reply comes from the serving code itself, and so overrules both.
"""

from collections import deque
from itertools import compress, count
from operator import ne

from indexer.kernel.packed import TOKEN_BYTES, tokens_in

DISTRUST_SECONDS = 600.0
_FIRST_CHECKED = 3
_ONE_IN = 100
_RECENT_REPLIES = 16
_WRONG_SHARE = 0.25


def first_difference(ours: bytes, theirs: bytes) -> int | None:
    if ours == theirs:
        return None
    differing = compress(count(), map(ne, tokens_in(ours), tokens_in(theirs)))
    return next(differing, min(len(ours), len(theirs)) // TOKEN_BYTES)


class ReplyCounts:
    """How one source's token counts have compared with those in recent replies."""

    def __init__(self) -> None:
        self.last_miscount = ""
        self._miscounts: deque[bool] = deque(maxlen=_RECENT_REPLIES)
        self._doubted_until = 0.0

    def note(self, ours: int, theirs: int, worker_id: str, now: float) -> None:
        self._miscounts.append(ours != theirs)
        if ours != theirs:
            self._doubted_until = now + DISTRUST_SECONDS
            self.last_miscount = f"{worker_id} counted {theirs} prompt tokens, not {ours}"

    def has_miscounted(self, now: float) -> bool:
        return now < self._doubted_until

    def is_overruled(self, now: float) -> bool:
        """A rare odd request does not overrule a source that is right about the rest."""
        miscounts = self._miscounts
        return now < self._doubted_until and sum(miscounts) > _WRONG_SHARE * len(miscounts)


class TokenTrust:
    """Owns the evidence on one kind of request, and says which source to use and believe."""

    def __init__(self) -> None:
        self.local = ReplyCounts()
        self.worker = ReplyCounts()
        self._difference = ""
        self._differs_until = 0.0
        self._uses = 0

    def differs(self, now: float) -> bool:
        """Whether a worker that replies have not overruled gave other tokens than ours."""
        return now < self._differs_until and not self.worker.is_overruled(now)

    def prefers_worker(self, now: float) -> bool:
        is_doubted = self.differs(now) or self.local.has_miscounted(now)
        return is_doubted and not self.worker.is_overruled(now)

    def believes_local(self, now: float) -> bool:
        return not (self.differs(now) or self.local.is_overruled(now))

    def is_due(self) -> bool:
        """Count one use of local tokens. Return whether to check it against a worker's."""
        self._uses += 1
        return self._uses <= _FIRST_CHECKED or self._uses % _ONE_IN == 0

    def compare(self, ours: bytes, theirs: bytes, worker_id: str, now: float) -> None:
        at = first_difference(ours, theirs)
        if at is not None:
            self._difference = f"differ from {worker_id}'s at position {at}"
            self._differs_until = now + DISTRUST_SECONDS
            self._uses = 0  # the first uses after the distrust ends are checked again

    def complaint(self, kind: str, now: float) -> str | None:
        if self.worker.is_overruled(now) and not (self._uses and self.believes_local(now)):
            return (
                f"For {kind}, workers give other tokens than they serve "
                f"({self.worker.last_miscount}), so these are routed by an estimate. "
                "With vLLM, add --enable-scale-out."
            )
        if self.differs(now):
            found = f"Local tokens for {kind} {self._difference}"
        elif self.prefers_worker(now) or self.local.is_overruled(now):
            found = f"Local tokens for {kind} are wrong ({self.local.last_miscount})"
        else:
            return None
        return (
            f"{found}, so workers are asked for each such prompt. Set --tokenizer to a folder "
            "with the engine's own tokenizer and chat template."
        )
