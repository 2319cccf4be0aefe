"""One walk down a model's held requests, which offers each the workers that are open."""

from collections.abc import Iterator

from router.errors import RouterError
from router.fleet.model import Model
from router.fleet.worker import Target
from router.scheduling.chooser import Chooser
from router.scheduling.decision import Decision
from router.scheduling.gate import WorkerGate
from router.scheduling.held import HeldRequest, PendingChoice
from router.scheduling.queue import HoldingQueue
from router.scheduling.warmth import least_prefill_seconds

REFRESH_SECONDS = 0.5
"""How often slow estimates are renewed, and with them each held request's choice."""
# A decision may visit every target, and a walk must not stall the event loop.
_MOST_DECISIONS, _MOST_VISITS = 64, 4096
Outcome = Decision | RouterError


class Walk:
    """Owns one pass over a queue, in order.

    A request that keeps waiting claims the workers that it waits for, so it cannot starve.
    """

    def __init__(self, chooser: Chooser, model: Model, gate: WorkerGate, now: float) -> None:
        self._chooser = chooser
        self._model = model
        self._gate = gate
        self._now = now
        self._free = frozenset(filter(gate.is_free, chooser.fleet.reachable_from(model)))
        self._waiting_seconds: dict[Target, float] = {}
        self._offers_left = min(_MOST_DECISIONS, 1 + _MOST_VISITS // len(model.targets))
        self._renewals_left = self._offers_left
        self.is_cut_short = False

    def outcomes(self, queue: HoldingQueue, name: str) -> Iterator[tuple[HeldRequest, Outcome]]:
        """The caller counts each decision's load before it takes the next."""
        gate = self._gate
        while gate.is_admission_on and self._offers_left and (held := queue.take_maybe_warm(name)):
            outcome = self._look_up(held)
            if isinstance(outcome, RouterError) or gate.is_bypassed_by(outcome):
                yield held, outcome
                self._note_sent(outcome)
        # With no worker to wait for, the walk goes on so that each request gets its refusal.
        has_workers = bool(self._model.servers or self._model.resting)
        for held in queue.by_model.get(name, ()):
            if has_workers and not self._free:
                return
            if not (has_workers and self._keeps_choice(held)):
                if not self._offers_left:
                    self.is_cut_short = True
                    return
                if result := self._offer(held):
                    yield held, result
                    self._note_sent(result)
                    continue
            assert held.choice is not None
            target, seconds, claimed, _, _ = held.choice
            self._waiting_seconds[target] = self._waiting_seconds.get(target, 0.0) + seconds
            if not claimed.isdisjoint(self._free):
                self._free -= claimed
                self._offers_left += 1  # Every walk repeats this offer, so it must not end one.

    def _note_sent(self, outcome: Outcome) -> None:
        if isinstance(outcome, Decision):
            targets = (outcome.target, outcome.first_leg.target)
            self._free -= {target for target in targets if not self._gate.is_free(target)}

    def _keeps_choice(self, held: HeldRequest) -> bool:
        choice = held.choice
        if choice is None or not choice.claimed.isdisjoint(self._free):
            return False
        # Only the first few old choices are renewed, so that those far back get their offers too.
        if self._now - choice.made_at >= REFRESH_SECONDS and self._renewals_left:
            self._renewals_left -= 1
            self._offers_left += 1
            return False
        is_bound = held.waiter.question.bound_to == choice.target.worker.id
        return is_bound or self._free <= choice.declined

    def _offer(self, held: HeldRequest) -> Outcome | None:
        """None if it goes on waiting."""
        gate, question, now = self._gate, held.waiter.question, self._now
        decision = self._look_up(held)
        if isinstance(decision, RouterError) or gate.is_bypassed_by(decision):
            return decision
        leg, waited = decision.first_leg, now - held.first_held_at
        if leg.target in self._free and gate.admits(decision, waited):
            return decision
        claimed = frozenset([leg.target])
        if decision.must_wait:
            claimed -= self._free  # A worker whose salt is being tried can serve other tenants.
        # The policy's choice stands if that worker is only busy. If it is full, any other will do.
        elif gate.is_admission_on and not gate.has_room(leg.target, leg.uncached_tokens):
            usable = self._free.intersection(self._chooser.prefill_candidates(question, now))
            needs = (held.uncached_tokens, held.seconds, waited)
            if open_targets := {target for target in usable if gate.is_open(target, *needs)}:
                other = self._chooser.decide(question, now, prefer=open_targets, may_wait=True)
                if other.first_leg.target in open_targets and gate.admits(other, waited):
                    return other
            self._model.traffic.cache_full_at = now
            claimed |= usable
        held.choice = PendingChoice(leg.target, leg.seconds, claimed, self._free, now)
        return None

    def _look_up(self, held: HeldRequest) -> Outcome:
        """The caches have changed since the request arrived."""
        self._offers_left -= 1
        try:
            decision = self._chooser.decide_held(
                held.waiter.question, self._now, self._waiting_seconds, self._free
            )
        except RouterError as error:
            return error
        context = decision.context
        had, block_size = context.tokens - held.uncached_tokens, self._model.shape.block_size
        context.traffic.note_found(had, context.best_tokens, block_size, self._now)
        held.uncached_tokens = context.tokens - context.best_tokens
        held.seconds = least_prefill_seconds(context)
        return decision
