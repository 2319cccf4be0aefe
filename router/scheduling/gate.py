"""Whether a worker is open to a request. Only what has been seen closes one.

A worker is closed while it has a queue, and to a request that its cache has no room for.
docs/agent-traffic.md explains the admission rule, which keeps half of each cache for idle sessions.
"""

import math
from collections.abc import Iterable
from itertools import accumulate

from indexer import Tier
from router.fleet.load.backlog import QUEUE_SECONDS
from router.fleet.load.speed import OVERHEAD_SECONDS
from router.fleet.model import Model
from router.fleet.worker import Target
from router.scheduling.decision import Decision
from router.scheduling.held import HeldRequest
from router.scheduling.policy.eviction import SMALLEST_FULL_TOKENS
from router.scheduling.warmth import is_warm

IN_FLIGHT_SHARE = 0.5  # The rest of a cache keeps the sessions that are waiting on a tool.
_OVERRUN_SHARE = 0.8  # With more in flight, a cache evicts the blocks of its queued requests.
_TURN_PREFILLS = 3.0  # A full worker still gives cold requests about a third of its time.


def cache_tokens(target: Target) -> int | None:
    """The GPU cache's size. If the worker does not say, it is what it holds when it evicts."""
    if stated := target.worker.capacity_tokens:
        return stated
    index = target.index
    if not has_evicted(target):
        return None
    held = len(index.main_group.tiers[Tier.GPU]) * index.shape.block_size
    return held if held >= SMALLEST_FULL_TOKENS else None


def session_tokens(target: Target) -> int | None:
    """How much it keeps of its sessions. One that only leaves the GPU is soon loaded again."""
    index, on_gpu = target.index, cache_tokens(target)
    tier = index.main_group.tiers.get(Tier.CPU)
    # A tier that announces no evictions seems larger than it is.
    if not (on_gpu and tier) or index.store_only_since is not None:
        return on_gpu
    return max(on_gpu, len(tier) * index.shape.block_size)


def is_crowded(model: Model, waiting: Iterable[HeldRequest], arriving_tokens: int) -> bool:
    """Whether requests ask for half of the caches. Below that, plain holding does better."""
    room: float = -arriving_tokens
    # One rare, very long prompt fits nowhere, and says nothing of the others.
    usual_tokens = min(arriving_tokens, model.traffic.prompt_tokens)
    full = 0
    for target in model.servers:
        capacity = session_tokens(target) or 0
        in_flight = target.load.distinct_tokens
        room += IN_FLIGHT_SHARE * capacity - in_flight
        full += in_flight + usual_tokens > IN_FLIGHT_SHARE * capacity
    if 2 * full >= len(model.servers):
        return True
    lengths = (held.waiter.question.prompt.length for held in waiting)
    return any(tokens > room for tokens in accumulate(lengths, initial=0))


def _is_in_service(decision: Decision) -> bool:
    return not decision.must_wait and decision.target.worker.state == "ready"


def has_evicted(target: Target) -> bool:
    return target.index.eviction_age.oldest_at > -math.inf


def _is_overrun(target: Target) -> bool:
    """Its own requests fill its cache, so a warm one would lose its blocks in the queue."""
    load = target.load
    if not (load.has_queue and has_evicted(target)):
        return False
    return load.distinct_tokens > _OVERRUN_SHARE * (session_tokens(target) or math.inf)


class WorkerGate:
    """Tells which of a model's targets are open to a request, at one moment."""

    __slots__ = ("_decoding_tokens", "_least_seconds", "_now", "_replicas", "is_admission_on")

    def __init__(self, model: Model, replicas: int, now: float) -> None:
        self._replicas = replicas
        self._now = now
        self.is_admission_on = model.traffic.is_admission_on(now)
        # A worker must have enough queued to last while the router learns of a prefill's end.
        pace = model.traffic.pace
        self._least_seconds = 2 * max(pace.overhead_seconds, OVERHEAD_SECONDS * pace.decode)
        # A session that is decoding elsewhere will come back to its prefill worker's cache.
        self._decoding_tokens = 0.0
        if model.prefillers and self.is_admission_on:
            decoding = sum(target.load.distinct_tokens for target in model.servers)
            self._decoding_tokens = decoding / len(model.prefillers)

    def is_free(self, target: Target) -> bool:
        """Whether it is in service, and has no queue that a request should wait out."""
        if target.worker.state != "ready":
            return False
        if self.is_admission_on:  # The caches are seen to be full, so estimates may set the pace.
            return target.load.own_backlog(self._now) <= QUEUE_SECONDS
        return not target.load.is_backed_up(self._now, self._least_seconds)

    def has_room(self, target: Target, uncached: int) -> bool:
        load = target.load
        in_flight: float = load.distinct_tokens
        if not self.is_admission_on:
            return in_flight + uncached <= load.capacity_tokens or not load.has_queue
        if self._decoding_tokens and target.worker.role == "prefill":
            in_flight += self._decoding_tokens
        room = IN_FLIGHT_SHARE * (session_tokens(target) or math.inf)
        return not in_flight or in_flight + uncached <= room

    def is_open(self, target: Target, uncached: int, seconds: float, waited: float) -> bool:
        """For a free target. `seconds` is the request's prefill, and `waited` its time held."""
        if self.has_room(target, uncached):
            return True
        # Each replica takes its own part of a worker's time, so they need not agree on turns.
        since_last = (self._now - target.load.cold_sent_at) / self._replicas
        has_turn = min(waited, since_last) >= _TURN_PREFILLS * seconds
        return self.is_admission_on and has_turn and not _is_overrun(target)

    def admits(self, decision: Decision, waited: float) -> bool:
        leg = decision.first_leg
        is_free = self.is_free(leg.target) and _is_in_service(decision)
        return is_free and self.is_open(leg.target, leg.uncached_tokens, leg.seconds, waited)

    def is_bypassed_by(self, decision: Decision) -> bool:
        """Whether a request goes to its worker at once, whatever else is waiting."""
        if not (self.is_admission_on and _is_in_service(decision)):
            return False
        return is_warm(decision.context) and not _is_overrun(decision.first_leg.target)
