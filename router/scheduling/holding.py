"""When a request must wait for its worker, and which held requests may go now."""

from collections.abc import Iterator, Sequence

from router.core.errors import RouterError
from router.fleet.worker import Target
from router.policy.decision import Decision
from router.scheduling.chooser import Chooser
from router.scheduling.held import HeldRequest, PendingChoice
from router.scheduling.queue import HoldingQueue

BACKED_UP_SECONDS = 0.2
_CHOICE_SECONDS = 0.5
_MOST_DECISIONS = 64
_TARGETS_PER_PASS = 4096


def decisions_per_pass(targets: int) -> int:
    """A decision may visit every target, and a pass must not stall the event loop."""
    return min(_MOST_DECISIONS, 1 + _TARGETS_PER_PASS // max(1, targets))


def is_backed_up(decision: Decision, now: float) -> bool:
    """Whether the request would only queue inside its worker, where nothing can reorder it."""
    leg = decision.prefill or decision
    load = leg.target.load
    if load.backlog(now) > BACKED_UP_SECONDS:
        return True
    # Tokens in flight only estimate the memory in use. The estimate is believed unless the worker
    # is known to have started every request that it has.
    uncached = leg.context.tokens - leg.overlap_tokens
    return load.unstarted > 0 and load.distinct_tokens + uncached > load.capacity_tokens


class HoldingPass:
    """One walk down a model's held requests, in order, offering each the workers that are free.

    A request that keeps waiting blocks later ones from its worker, so it cannot starve.
    """

    def __init__(self, chooser: Chooser, base_model: str, now: float) -> None:
        self._chooser = chooser
        self._base_model = base_model
        self._now = now
        self._waiting_seconds: dict[Target, float] = {}
        self._offers_left = self._renewals_left = _MOST_DECISIONS
        self.is_cut_short = False
        try:
            model = chooser.fleet.model(base_model)
            self._offers_left = self._renewals_left = decisions_per_pass(len(model.targets))
            self._has_servers = bool(model.servers)
            self._free = self._free_among(chooser.fleet.reachable_from(model))
        except RouterError:
            self._has_servers = False
            self._free = frozenset[Target]()

    def outcomes(self, queue: HoldingQueue) -> Iterator[tuple[HeldRequest, Decision | RouterError]]:
        """The caller counts each decision's load before it takes the next."""
        for held in queue.by_model.get(self._base_model, ()):
            # With no server at all the walk goes on, so that each request gets its refusal.
            if self._has_servers and not self._free:
                return
            if not self._keeps_choice(held):
                if not self._offers_left:
                    self.is_cut_short = True
                    return
                self._offers_left -= 1
                if outcome := self._offer(held):
                    yield held, outcome
                    self._free = self._free_among(list(self._free))
                    continue
            assert held.choice is not None
            target, seconds, _, _ = held.choice
            self._waiting_seconds[target] = self._waiting_seconds.get(target, 0.0) + seconds
            if target in self._free:
                self._free -= {target}

    def _free_among(self, targets: Sequence[Target]) -> frozenset[Target]:
        return frozenset(t for t in targets if t.load.backlog(self._now) <= BACKED_UP_SECONDS)

    def _keeps_choice(self, held: HeldRequest) -> bool:
        choice = held.choice
        if choice is None or not self._has_servers or choice.target in self._free:
            return False
        # Only the first few old choices are renewed, so that those far back get their offers too.
        if self._now - choice.made_at >= _CHOICE_SECONDS and self._renewals_left:
            self._renewals_left -= 1
            self._offers_left += 1
            return False
        is_bound = held.submission.question.bound_to == choice.target.worker.id
        return is_bound or self._free <= choice.declined

    def _offer(self, held: HeldRequest) -> Decision | RouterError | None:
        """None if it goes on waiting."""
        try:
            decision = self._chooser.decide_held(
                held.submission.question, self._now, self._waiting_seconds, self._free
            )
        except RouterError as error:
            return error
        leg = decision.prefill or decision
        if leg.target in self._waiting_seconds or is_backed_up(decision, self._now):
            held.choice = PendingChoice(leg.target, leg.seconds, self._free, self._now)
            return None
        return decision
