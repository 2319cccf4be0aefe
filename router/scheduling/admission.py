"""The admission rule: cold requests enter only as fast as the caches can take them.

docs/agent-traffic.md explains it. It keeps an overloaded fleet from evicting every session in turn.
"""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate

from indexer.events.model import Tier
from router.core.errors import RouterError
from router.fleet.model import Model
from router.fleet.worker import Target
from router.policy.decision import Decision, Question
from router.policy.eviction import SMALLEST_FULL_TOKENS
from router.scheduling.candidates import context_needed
from router.scheduling.chooser import Chooser
from router.scheduling.held import HeldRequest
from router.scheduling.holding import BACKED_UP_SECONDS, decisions_per_pass
from router.scheduling.queue import HoldingQueue
from router.scheduling.warmth import is_warm, least_prefill_seconds

IN_FLIGHT_SHARE = 0.5  # The rest of a cache keeps the sessions that are waiting on a tool.
_OVERRUN_SHARE = 0.8  # With more in flight, a cache evicts the blocks of its queued requests.
_TURN_PREFILLS = 3.0  # A full worker still gives cold requests about a third of its time.


def cache_tokens(target: Target) -> int | None:
    """The GPU cache's size. If the worker does not say, it is what it holds when it evicts."""
    if stated := target.worker.capacity_tokens:
        return stated
    index = target.index
    if not _has_evicted(target):
        return None
    held = len(index.main_group.tiers[Tier.GPU]) * index.shape.block_size
    return held if held >= SMALLEST_FULL_TOKENS else None


def is_crowded(model: Model, waiting: Iterable[HeldRequest], arriving_tokens: int) -> bool:
    """Whether requests ask for half of the caches. Below that, plain holding does better."""
    room: float = -arriving_tokens
    # One rare, very long prompt fits nowhere, and says nothing of the others.
    usual_tokens = min(arriving_tokens, model.traffic.prompt_tokens)
    full = 0
    for target in model.servers:
        capacity = cache_tokens(target) or 0
        in_flight = target.load.distinct_tokens
        room += IN_FLIGHT_SHARE * capacity - in_flight
        full += in_flight + usual_tokens > IN_FLIGHT_SHARE * capacity
    if 2 * full >= len(model.servers):
        return True
    lengths = (held.submission.question.prompt.length for held in waiting)
    return any(tokens > room for tokens in accumulate(lengths, initial=0))


def passes(decision: Decision) -> bool:
    """Whether a request goes to its worker at once, whatever else is waiting."""
    return is_warm(decision.context) and not _is_overrun((decision.prefill or decision).target)


def _is_overrun(target: Target) -> bool:
    """Its own requests fill its cache, so a warm one would lose its blocks in the queue."""
    load = target.load
    if not load.unstarted or not _has_evicted(target):
        return False
    return load.distinct_tokens > _OVERRUN_SHARE * (cache_tokens(target) or math.inf)


def _has_evicted(target: Target) -> bool:
    return target.index.eviction_age.oldest_at > -math.inf


def _limits_of(question: Question, model: Model) -> Hashable:
    """Questions that are alike in this can use the same workers."""
    salted_api = question.api if question.tenant.cache_salt else None
    too_short = bisect_left(model.context_lengths, context_needed(question))
    needs = (question.may_split, question.needs_url, question.why_unfit, salted_api, too_short)
    return (question.model, question.bound_to, needs, *question.exclude)


class Gate:
    """Tells which of a model's targets are open to a cold request, at one moment."""

    def __init__(self, model: Model, replicas: int, now: float) -> None:
        self._replicas = replicas
        self._now = now
        # A session that is decoding elsewhere will come back to its prefill worker's cache.
        self._decoding_tokens = 0.0
        if model.prefillers:
            decoding = sum(target.load.distinct_tokens for target in model.servers)
            self._decoding_tokens = decoding / len(model.prefillers)

    def is_free(self, target: Target) -> bool:
        return target.load.backlog(self._now) <= BACKED_UP_SECONDS

    def has_room(self, target: Target, uncached: int) -> bool:
        in_flight: float = target.load.distinct_tokens
        if self._decoding_tokens and target.worker.role == "prefill":
            in_flight += self._decoding_tokens
        if not in_flight:
            return True
        return in_flight + uncached <= IN_FLIGHT_SHARE * (cache_tokens(target) or math.inf)

    def is_open(self, target: Target, uncached: int, seconds: float, waited: float) -> bool:
        """For a free target. `seconds` is the request's prefill, and `waited` its time held."""
        if self.has_room(target, uncached):
            return True
        # Each replica takes its own part of a worker's time, so they need not agree on turns.
        since_last = (self._now - target.load.cold_sent_at) / self._replicas
        return min(waited, since_last) >= _TURN_PREFILLS * seconds and not _is_overrun(target)

    def admits(self, decision: Decision, waited: float) -> bool:
        leg = decision.prefill or decision
        uncached = leg.context.tokens - leg.overlap_tokens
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
        self._decisions_left = decisions_per_pass(len(model.targets))
        self._free: set[Target] = set()
        self._waiting_seconds: dict[Target, float] = {}
        self._has_progressed = False

    @property
    def is_cut_short(self) -> bool:
        return self._has_progressed and self._decisions_left <= 0

    def outcomes(self, queue: HoldingQueue) -> Iterator[tuple[HeldRequest, Decision | RouterError]]:
        """The caller counts each decision's load before it takes the next."""
        model = self._model
        while self._decisions_left > 0 and (held := queue.take_maybe_warm(model.name)):
            self._has_progressed = True
            outcome = self._look_up(held)
            if isinstance(outcome, RouterError) or passes(outcome):
                yield held, outcome
        self._free = set(filter(self._gate.is_free, self._chooser.fleet.reachable_from(model)))
        blocked: set[Hashable] = set()
        for held in queue.by_model.get(model.name, ()):
            if not self._free or self._decisions_left <= 0:
                return
            if result := self._offer(held, blocked):
                self._has_progressed = True
                yield held, result
                if isinstance(result, Decision):
                    self._note_sent((result.prefill or result).target)

    def _note_sent(self, target: Target) -> None:
        if not self._gate.is_free(target):
            self._free.discard(target)

    def _offer(self, held: HeldRequest, blocked: set[Hashable]) -> Decision | RouterError | None:
        """None if it goes on waiting."""
        question = held.submission.question
        if (limits := _limits_of(question, self._model)) in blocked:
            return None
        try:
            eligible = self._free.intersection(
                self._chooser.prefill_candidates(question, self._now)
            )
        except RouterError as error:
            return error
        waited = self._now - held.first_held_at
        is_open = self._gate.is_open
        open_targets = {
            t for t in eligible if is_open(t, held.uncached_tokens, held.seconds, waited)
        }
        if open_targets:
            decision = self._look_up(held)
            if isinstance(decision, RouterError) or passes(decision):
                return decision
            leg = decision.prefill or decision
            if leg.target not in open_targets:
                if self._is_worth_waiting_for(leg):
                    return None
                decision = self._chooser.decide(question, self._now, prefer=open_targets)
            if self._gate.admits(decision, waited):
                return decision
        if eligible:
            self._model.traffic.cache_full_at = self._now
        blocked.add(limits)
        self._free -= eligible
        return None

    def _is_worth_waiting_for(self, leg: Decision) -> bool:
        """The policy's choice stands if it has room and is only busy. It is then kept for this."""
        target = leg.target
        if not self._gate.has_room(target, leg.context.tokens - leg.overlap_tokens):
            return False
        self._waiting_seconds[target] = self._waiting_seconds.get(target, 0.0) + leg.seconds
        self._free.discard(target)
        return True

    def _look_up(self, held: HeldRequest) -> Decision | RouterError:
        """The caches have changed since the request arrived."""
        self._decisions_left -= 1
        try:
            decision = self._chooser.decide_held(
                held.submission.question, self._now, self._waiting_seconds, self._free
            )
        except RouterError as error:
            return error
        context = decision.context
        held.uncached_tokens = context.tokens - context.best_tokens
        held.seconds = least_prefill_seconds(context)
        return decision
