"""The requests that wait in the router, and the order in which they are offered workers."""

import bisect
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from router.config.options import RouterOptions
from router.core.errors import Overloaded
from router.fleet.worker import Target
from router.load.speed import prefill_work
from router.policy.decision import Decision
from router.scheduling.submission import Submission
from router.tenants.accounts import Accounts

_PATIENCE = 3.0  # A request lets later ones pass for this many times its own prefill.


class PendingChoice(NamedTuple):
    """A held request's choice to wait for one target. Choosing anew at every pass is too slow."""

    target: Target
    seconds: float
    declined: frozenset[Target]
    """The targets that were free when it chose to wait."""
    made_at: float


@dataclass(slots=True, order=True)
class HeldRequest:
    """One waiting request. These sort in the order in which they are served."""

    priority: float
    number: int
    submission: Submission = field(compare=False)
    base_model: str = field(compare=False)
    held_at: float = field(compare=False)
    choice: PendingChoice | None = field(default=None, compare=False)


class HoldingQueue:
    """Owns the held requests: one ordered list for a base model, its aliases and its adapters."""

    def __init__(self, options: RouterOptions, accounts: Accounts) -> None:
        self._options = options
        self._accounts = accounts
        self.by_model: dict[str, list[HeldRequest]] = {}
        self._by_arrival: dict[Submission, HeldRequest] = {}
        self._numbers = itertools.count()
        self.held_total = 0
        self.refused_total = 0

    @property
    def size(self) -> int:
        return len(self._by_arrival)

    def __contains__(self, submission: Submission) -> bool:
        return submission in self._by_arrival

    def add(self, submission: Submission, decision: Decision, now: float) -> None:
        """Short prefills go first, but a long one gives way only for a bounded time."""
        if self.size >= self._options.max_held:
            self.refused_total += 1
            raise Overloaded(
                "queue_full",
                f"Every worker is backed up and {self.size} requests wait. "
                "Retry later, or add workers.",
            )
        context = decision.context
        uncached = prefill_work(context.best_tokens, context.prompt.length)
        # No request gives way for so long that it would itself run out of time.
        patience = min(
            _PATIENCE * uncached * context.traffic.pace.prefill,
            self._options.max_wait_seconds / 3,
        )
        held = HeldRequest(
            now + patience, next(self._numbers), submission, decision.base_model, now
        )
        bisect.insort(self.by_model.setdefault(held.base_model, []), held)
        self._by_arrival[submission] = held
        self.held_total += 1
        self._accounts.add(submission.tenant, held=1)

    def remove(self, submission: Submission) -> None:
        if held := self._by_arrival.pop(submission, None):
            self._accounts.add(submission.tenant, held=-1)
            waiting = self.by_model[held.base_model]
            del waiting[bisect.bisect_left(waiting, held)]
            if not waiting:
                del self.by_model[held.base_model]

    def overdue(self, now: float) -> list[HeldRequest]:
        latest = now - self._options.max_wait_seconds
        return list(itertools.takewhile(lambda h: h.held_at <= latest, self._by_arrival.values()))
