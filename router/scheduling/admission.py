"""The admission rule: cold requests enter only as fast as the caches can take them.

docs/agents.md explains it. It keeps an overloaded fleet from evicting every session in turn.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator

from indexer.events.model import Tier
from router.core.errors import RouterError
from router.fleet.model import Model
from router.fleet.worker import Target
from router.policy.decision import Decision, Question
from router.policy.eviction import SMALLEST_FULL_TOKENS
from router.scheduling.chooser import Chooser
from router.scheduling.held import HeldRequest
from router.scheduling.holding import BACKED_UP_SECONDS
from router.scheduling.queue import HoldingQueue
from router.scheduling.warmth import is_warm, least_prefill_seconds

IN_FLIGHT_SHARE = 0.5  # The rest of a cache keeps the sessions that are waiting on a tool.
_TURN_PREFILLS = 3.0  # A full worker still gives cold requests about a third of its time.
_TARGETS_PER_PASS = 4096  # A decision may visit every target, and a pass must stay short.
_MOST_DECISIONS = 64


def cache_tokens(target: Target) -> int | None:
    """The GPU cache's size. If the worker does not say, it is what it holds when it evicts."""
    if stated := target.worker.capacity_tokens:
        return stated
    index = target.index
    if index.eviction_age.oldest_at == -math.inf:
        return None
    held = len(index.main_group.tiers[Tier.GPU]) * index.shape.block_size
    return held if held >= SMALLEST_FULL_TOKENS else None


def _limits_of(question: Question) -> Hashable:
    """Questions that are alike in this can use the same workers."""
    salted_api = question.api if question.tenant.cache_salt else None
    needs = (question.may_split, question.needs_url, question.why_unfit, salted_api)
    return (question.model, question.bound_to, needs, *question.exclude)


class Gate:
    """Tells which of a model's targets are open to a cold request, at one moment."""

    def __init__(self, model: Model, replicas: int, now: float) -> None:
        self._replicas = replicas
        self._now = now
        self._traffic = model.traffic
        # A session that is decoding elsewhere will come back to its prefill worker's cache.
        self._decoding_tokens = 0.0
        if model.prefillers:
            decoding = sum(target.load.distinct_tokens for target in model.servers)
            self._decoding_tokens = decoding / len(model.prefillers)

    def is_free(self, target: Target) -> bool:
        return target.load.backlog(self._now) <= BACKED_UP_SECONDS

    def is_open(self, target: Target, uncached: int, seconds: float, waited: float) -> bool:
        """For a free target. `seconds` is the request's prefill, and `waited` its time held."""
        in_flight: float = target.load.distinct_tokens
        if self._decoding_tokens and target.worker.spec.role == "prefill":
            in_flight += self._decoding_tokens
        if not in_flight:
            return True
        capacity = cache_tokens(target)
        if capacity is None or in_flight + uncached <= IN_FLIGHT_SHARE * capacity:
            return True
        # Each replica takes its own part of a worker's time, so they need not agree on turns.
        since_last = (self._now - target.load.cold_sent_at) / self._replicas
        if min(waited, since_last) >= _TURN_PREFILLS * seconds:
            return True
        self._traffic.cache_full_at = self._now
        return False

    def admits(self, decision: Decision, waited: float) -> bool:
        leg = decision.prefill or decision
        uncached = leg.context.prompt.length - leg.overlap_tokens
        return self.is_free(leg.target) and self.is_open(leg.target, uncached, leg.seconds, waited)


class AdmissionPass:
    """One walk down a model's cold requests, which sends each head to the cheapest open worker.

    A request that keeps waiting blocks later ones from every worker that it could use.
    """

    def __init__(self, chooser: Chooser, model: Model, replicas: int, now: float) -> None:
        self._chooser = chooser
        self._model = model
        self._gate = Gate(model, replicas, now)
        self._now = now
        self._decisions_left = min(_MOST_DECISIONS, 1 + _TARGETS_PER_PASS // len(model.targets))
        self.is_cut_short = False

    def outcomes(self, queue: HoldingQueue) -> Iterator[tuple[HeldRequest, Decision | RouterError]]:
        """The caller counts each decision's load before it takes the next."""
        base = self._model.base
        while self._may_decide() and (held := queue.take_maybe_warm(base)):
            if outcome := self._offer(held, ()):
                yield held, outcome
        free = set(filter(self._gate.is_free, [*self._model.servers, *self._model.prefillers]))
        if free and not self.is_cut_short:
            yield from self._heads(queue.by_model.get(base, ()), free)

    def _heads(
        self, waiting: Iterable[HeldRequest], free: set[Target]
    ) -> Iterator[tuple[HeldRequest, Decision | RouterError]]:
        blocked: set[Hashable] = set()
        for held in waiting:
            question = held.submission.question
            limits = _limits_of(question)
            if limits in blocked:
                continue
            if not self._may_decide():
                return
            try:
                eligible = self._chooser.prefill_candidates(question, self._now)
            except RouterError as error:
                yield held, error
                continue
            waited = self._now - held.first_held_at
            open_targets = {
                target
                for target in free.intersection(eligible)
                if self._gate.is_open(target, held.uncached_tokens, held.seconds, waited)
            }
            if open_targets and (outcome := self._offer(held, open_targets)):
                yield held, outcome
                free = set(filter(self._gate.is_free, free))
            else:
                blocked.add(limits)
                free.difference_update(eligible)
            if not free:
                return

    def _may_decide(self) -> bool:
        self.is_cut_short = not self._decisions_left
        self._decisions_left = max(0, self._decisions_left - 1)
        return not self.is_cut_short

    def _offer(
        self, held: HeldRequest, open_targets: Collection[Target]
    ) -> Decision | RouterError | None:
        """None if it goes on waiting. The caches have changed since it was last looked up."""
        question = held.submission.question
        try:
            decision = self._chooser.decide(question, self._now)
            context = decision.context
            if is_warm(context):
                return decision
            held.uncached_tokens = context.prompt.length - context.best_tokens
            held.seconds = least_prefill_seconds(context)
            if not open_targets:
                return None
            if (decision.prefill or decision).target not in open_targets:
                decision = self._chooser.decide(question, self._now, prefer=open_targets)
        except RouterError as error:
            return error
        return decision if self._gate.admits(decision, self._now - held.first_held_at) else None
