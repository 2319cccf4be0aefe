"""Whose tokens can be taken for the engine's, for one model and one kind of request.

There are three sources. Local tokens are sampled against a worker's. The prompt count in a
reply comes from the serving code itself, and so overrules both. A mismatch may come from one odd
body, so it counts only for the tenant that sent it, until many tenants have had one.
"""

from collections import deque
from copy import deepcopy
from itertools import compress, count
from operator import ne

from indexer.kernel import TOKEN_BYTES, tokens_in

DISTRUST_SECONDS = 600.0
_FIRST_CHECKED = 3
_ONE_IN = 100
_RECENT_REPLIES = 16
_WRONG_SHARE = 0.25
_MAX_TENANTS_APART = 8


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

    def has_doubts(self, now: float) -> bool:
        has_miscounted = self.local.has_miscounted(now) or self.worker.has_miscounted(now)
        return has_miscounted or now < self._differs_until

    def note_difference(self, at: int, worker_id: str, now: float) -> None:
        self._difference = f"differ from {worker_id}'s at position {at}"
        self._differs_until = now + DISTRUST_SECONDS
        self._uses = 0  # the first uses after the distrust ends are checked again

    def complaint(self, kind: str, now: float, lacks_render: bool) -> str | None:
        if self.worker.is_overruled(now) and not (self._uses and self.believes_local(now)):
            fix = "Check that all of the model's workers have the same flags and release."
            return (
                f"For {kind}, workers give other tokens than they serve "
                f"({self.worker.last_miscount}), so these are routed by an estimate. "
                + ("Start vLLM with --enable-scale-out." if lacks_render else fix)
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


class TrustByTenant:
    """Owns one kind of request's trust: a shared one, and that of each tenant with a mismatch."""

    def __init__(self) -> None:
        self.shared = TokenTrust()
        self.apart: dict[str, TokenTrust] = {}

    def of(self, tenant: str) -> TokenTrust:
        return self.apart.get(tenant, self.shared)

    def blamed(self, tenant: str, now: float) -> TokenTrust:
        """Where a tenant's mismatch counts. One that many tenants share is no odd body's."""
        self.apart = {name: own for name, own in self.apart.items() if own.has_doubts(now)}
        if tenant not in self.apart and len(self.apart) < _MAX_TENANTS_APART:
            self.apart[tenant] = deepcopy(self.shared)
        return self.of(tenant)

    def compare(self, ours: bytes, theirs: bytes, tenant: str, worker_id: str, now: float) -> None:
        """With no tenant the text is the router's own, and a difference counts for all."""
        at = first_difference(ours, theirs)
        if at is None:
            return
        for trust in [self.blamed(tenant, now)] if tenant else [self.shared, *self.apart.values()]:
            trust.note_difference(at, worker_id, now)
