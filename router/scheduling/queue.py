"""The requests that wait in the router."""

import itertools
from collections import OrderedDict

from indexer.kernel import xxh3
from indexer.kernel.packed import HASH_BYTES, hashes_in
from router.config.options import RouterOptions
from router.core.errors import Overloaded
from router.policy.decision import Decision
from router.scheduling.held import HeldRequest
from router.scheduling.order import patience
from router.scheduling.shares import FairOrder, displaced_by
from router.scheduling.submission import Submission
from router.scheduling.warmth import is_warm, least_prefill_seconds, warming_key
from router.tenants.accounts import Accounts

_MAX_KEPT_PLACES = 20_000
_PLACE_KEPT_WAITS = 5  # Behind a load balancer, a retry may wait at other replicas first.
_TAIL_BYTES = 256


def _name_of(decision: Decision) -> int:
    prompt = decision.context.prompt
    last_key = prompt.keys(decision.target.index.shape)[-HASH_BYTES:]
    tail = prompt.tokens[-_TAIL_BYTES:]
    return xxh3(decision.model.encode() + last_key + tail, prompt.length ^ prompt.salt.hash)


def _urgency(submission: Submission, decision: Decision) -> int:
    priority = submission.question.priority
    return priority if decision.target.worker.serves_low_priority_first else -priority


class HoldingQueue:
    """Owns the held requests: one order for a base model, its aliases and its adapters."""

    def __init__(self, options: RouterOptions, accounts: Accounts) -> None:
        self._options = options
        self._accounts = accounts
        self.by_model: dict[str, FairOrder] = {}
        self._by_arrival: dict[Submission, HeldRequest] = {}
        self._by_warming_key: dict[int, dict[Submission, HeldRequest]] = {}
        self._maybe_warm: dict[str, dict[Submission, HeldRequest]] = {}
        # When each refused prompt was first held, and when it was refused.
        self._kept_places: OrderedDict[int, tuple[float, float]] = OrderedDict()
        self._numbers = itertools.count()
        self.held_total = 0
        self.refused_total = 0

    @property
    def size(self) -> int:
        return len(self._by_arrival)

    def __contains__(self, submission: Submission) -> bool:
        return submission in self._by_arrival

    def displaced_by(self, submission: Submission, decision: Decision) -> HeldRequest | None:
        """The request that must leave a full queue, so that this one can be added."""
        if self.size < self._options.max_held:
            return None
        urgency = _urgency(submission, decision)
        return displaced_by(submission.tenant, urgency, self.by_model.values())

    def add(self, submission: Submission, decision: Decision, now: float, *, is_cold: bool) -> None:
        if self.size >= self._options.max_held:
            self.refused_total += 1
            raise Overloaded(
                "queue_full",
                f"Every worker is backed up and {self.size} requests wait. "
                "Retry later, or add workers.",
            )
        context = decision.context
        name = _name_of(decision)
        first_held_at, _ = self._kept_places.pop(name, (now, now))
        seconds = least_prefill_seconds(context)
        held = HeldRequest(
            _urgency(submission, decision),
            first_held_at + patience(seconds, self._options.max_wait_seconds, is_cold=is_cold),
            next(self._numbers),
            submission,
            decision.base_model,
            held_at=now,
            first_held_at=first_held_at,
            name=name,
            uncached_tokens=context.tokens - context.best_tokens,
            seconds=seconds,
            warming_key=warming_key(decision),
        )
        if held.base_model not in self.by_model:
            self.by_model[held.base_model] = FairOrder()
            self._maybe_warm[held.base_model] = {}
        self.by_model[held.base_model].add(held)
        self._by_arrival[submission] = held
        if is_warm(context):
            self._maybe_warm[held.base_model][submission] = held
        elif held.warming_key is not None:
            self._by_warming_key.setdefault(held.warming_key, {})[submission] = held
        self.held_total += 1
        self._accounts.add(submission.tenant, held=1)

    def remove(self, submission: Submission) -> None:
        held = self._by_arrival.pop(submission, None)
        if held is None:
            return
        self._accounts.add(submission.tenant, held=-1)
        self._maybe_warm[held.base_model].pop(submission, None)
        if held.warming_key in self._by_warming_key:
            siblings = self._by_warming_key[held.warming_key]
            siblings.pop(submission, None)
            if not siblings:
                del self._by_warming_key[held.warming_key]
        order = self.by_model[held.base_model]
        order.remove(held)
        if not order:
            del self.by_model[held.base_model], self._maybe_warm[held.base_model]

    def note_sent(self, sampled_keys: bytes) -> None:
        """A prompt has gone to a worker, which may make its waiting siblings warm."""
        if self._by_warming_key:
            for key in self._by_warming_key.keys() & hashes_in(sampled_keys):
                for submission, held in self._by_warming_key.pop(key).items():
                    self._maybe_warm[held.base_model][submission] = held

    def take_maybe_warm(self, base_model: str) -> HeldRequest | None:
        """A request that is worth looking up again, wherever it stands in the order."""
        candidates = self._maybe_warm.get(base_model)
        return candidates.pop(next(iter(candidates))) if candidates else None

    def overdue(self, now: float) -> list[HeldRequest]:
        latest = now - self._options.max_wait_seconds
        return list(itertools.takewhile(lambda h: h.held_at <= latest, self._by_arrival.values()))

    def keep_place(self, held: HeldRequest, now: float) -> None:
        """If its prompt comes back it stands where it stood, so a large one cannot starve."""
        self._kept_places.pop(held.name, None)
        self._kept_places[held.name] = (held.first_held_at, now)
        if len(self._kept_places) > _MAX_KEPT_PLACES:
            self._kept_places.popitem(last=False)

    def has_place_for(self, decision: Decision) -> bool:
        return bool(self._kept_places) and _name_of(decision) in self._kept_places

    def expire_places(self, now: float) -> None:
        oldest = now - _PLACE_KEPT_WAITS * self._options.max_wait_seconds
        while self._kept_places and next(iter(self._kept_places.values()))[1] < oldest:
            self._kept_places.popitem(last=False)
