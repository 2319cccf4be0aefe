"""The requests that wait in the router."""

import itertools
import math
from collections import Counter, OrderedDict

from indexer.kernel import HASH_BYTES, hashes_in, xxh3
from router.scheduling.decision import Decision, Question
from router.scheduling.held import HeldRequest, Waiter
from router.scheduling.shares import FairOrder
from router.scheduling.warmth import is_warm, least_prefill_seconds, warming_key

_MAX_KEPT_PLACES = 20_000
_PLACE_KEPT_SECONDS = 600.0
# A request lets later ones pass for this many times its own prefill, up to a limit.
_PATIENCE, _LONGEST_PATIENCE_SECONDS = 3.0, 20.0


def _name_of(question: Question, decision: Decision) -> int:
    prompt = question.prompt
    last_key = prompt.keys(decision.target.index.shape)[-HASH_BYTES:]
    names = f"{question.tenant.tag} {decision.model}".encode()
    return xxh3(names + last_key, xxh3(prompt.tokens, prompt.salt.hash))


def urgency_of(question: Question, decision: Decision) -> int:
    priority = question.priority
    return priority if decision.target.worker.serves_low_priority_first else -priority


class HoldingQueue:
    """Owns the held requests: one order for a base model, its aliases and its adapters."""

    def __init__(self) -> None:
        self.by_model: dict[str, FairOrder] = {}
        self._held: dict[Waiter, HeldRequest] = {}
        self._by_warming_key: dict[int, dict[Waiter, HeldRequest]] = {}
        self._maybe_warm: dict[str, dict[Waiter, HeldRequest]] = {}
        # When each prompt that left without a worker was first held, and when it left.
        self._kept_places: OrderedDict[int, tuple[float, float]] = OrderedDict()
        self._numbers = itertools.count()
        self._next_deadline = math.inf
        self.totals: Counter[str] = Counter()
        """Requests that were `held`, `refused`, `abandoned` by their client, and `resumed`."""

    @property
    def size(self) -> int:
        return len(self._held)

    def add(self, waiter: Waiter, decision: Decision, deadline: float, now: float) -> None:
        context = decision.context
        name = _name_of(waiter.question, decision)
        self.totals.update(held=1, resumed=name in self._kept_places)
        first_held_at, _ = self._kept_places.pop(name, (now, now))
        seconds = least_prefill_seconds(context)
        held = self._held[waiter] = HeldRequest(
            urgency_of(waiter.question, decision),
            first_held_at + min(_PATIENCE * seconds, _LONGEST_PATIENCE_SECONDS),
            next(self._numbers),
            waiter,
            decision.base_model,
            first_held_at=first_held_at,
            deadline=deadline,
            name=name,
            memory_bytes=waiter.memory_bytes,
            uncached_tokens=context.tokens - context.best_tokens,
            seconds=seconds,
            warming_key=warming_key(decision),
        )
        self._next_deadline = min(self._next_deadline, deadline)
        if held.base_model not in self.by_model:
            self.by_model[held.base_model] = FairOrder()
            self._maybe_warm[held.base_model] = {}
        self.by_model[held.base_model].add(held)
        if is_warm(context):
            self._maybe_warm[held.base_model][waiter] = held
        elif held.warming_key is not None:
            self._by_warming_key.setdefault(held.warming_key, {})[waiter] = held

    def remove(self, waiter: Waiter) -> HeldRequest | None:
        held = self._held.pop(waiter, None)
        if held is None:
            return None
        self._maybe_warm[held.base_model].pop(waiter, None)
        if held.warming_key in self._by_warming_key:
            siblings = self._by_warming_key[held.warming_key]
            siblings.pop(waiter, None)
            if not siblings:
                del self._by_warming_key[held.warming_key]
        order = self.by_model[held.base_model]
        order.remove(held)
        if not order:
            del self.by_model[held.base_model], self._maybe_warm[held.base_model]
        return held

    def remove_unserved(self, waiter: Waiter, cause: str, now: float) -> bool:
        """If its prompt comes back it stands where it stood, so a long wait is not begun again."""
        if held := self.remove(waiter):
            self.totals[cause] += 1
            self._kept_places.pop(held.name, None)
            self._kept_places[held.name] = (held.first_held_at, now)
            if len(self._kept_places) > _MAX_KEPT_PLACES:
                self._kept_places.popitem(last=False)
        return held is not None

    def has_place_for(self, question: Question, decision: Decision) -> bool:
        return bool(self._kept_places) and _name_of(question, decision) in self._kept_places

    def note_sent(self, sampled_keys: bytes) -> None:
        """A prompt has gone to a worker, which may make its waiting siblings warm."""
        if self._by_warming_key:
            for key in self._by_warming_key.keys() & hashes_in(sampled_keys):
                for waiter, held in self._by_warming_key.pop(key).items():
                    self._maybe_warm[held.base_model][waiter] = held

    def take_maybe_warm(self, base_model: str) -> HeldRequest | None:
        """A request that is worth looking up again, wherever it stands in the order."""
        candidates = self._maybe_warm.get(base_model)
        return candidates.pop(next(iter(candidates))) if candidates else None

    def overdue(self, now: float) -> list[HeldRequest]:
        if now < self._next_deadline:
            return []
        later = (held.deadline for held in self._held.values() if held.deadline > now)
        self._next_deadline = min(later, default=math.inf)
        return [held for held in self._held.values() if held.deadline <= now]

    def expire_places(self, now: float) -> None:
        places = self._kept_places
        while places and next(iter(places.values()))[1] < now - _PLACE_KEPT_SECONDS:
            places.popitem(last=False)
