"""Totals and samples of decisions, for the metrics and the dashboard."""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from router.decision import Decision
from router.evidence.popular import PopularPrefixes
from router.fleet.fleet import Fleet

HISTORY_STEP_SECONDS = 2.0
_HISTORY_POINTS = 450
_LATEST_DECISIONS = 30
_SHOWN_CANDIDATES = 8
_SAMPLE_SECONDS_PER_CANDIDATE = 0.005
_SAMPLE_BURST_SECONDS = 1.0


class Histogram:
    """prometheus_client's takes a lock and ten times as long, on the hottest path."""

    def __init__(self, *bounds: float) -> None:
        self.bounds: Sequence[float] = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Totals(NamedTuple):
    requests: float
    prompt_tokens: float
    predicted_tokens: float
    checked_requests: float
    checked_prompt_tokens: float
    checked_predicted_tokens: float
    actual_tokens: float
    engine_queried_tokens: float
    engine_hit_tokens: float


class Journal:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.reasons: Counter[str] = Counter()
        self.decision_seconds = Histogram(1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 1e-3, 2.5e-3, 0.01, 0.1)
        self.first_token_seconds = Histogram(0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
        self.latest: deque[dict[str, Any]] = deque(maxlen=_LATEST_DECISIONS)
        self.popular = PopularPrefixes(fleet)
        self.history: deque[dict[str, float]] = deque(maxlen=_HISTORY_POINTS)
        self.next_sample_at = 0.0
        """Costs take time to write down, so under load only some decisions are asked for them."""
        self._prompt_tokens = self._predicted_tokens = 0
        self._last_routed = (0, 0, 0)
        self._last_by_worker: dict[str, tuple[float, ...]] = {}

    def note(self, decision: Decision, now: float) -> None:
        leg = decision.prefill or decision
        self.reasons[decision.reason] += 1
        self._prompt_tokens += decision.situation.prompt.length
        self._predicted_tokens += leg.overlap_tokens
        if now >= self.next_sample_at:
            cost = _SAMPLE_SECONDS_PER_CANDIDATE * max(_SHOWN_CANDIDATES, len(leg.costs or ()))
            self.next_sample_at = max(self.next_sample_at, now - _SAMPLE_BURST_SECONDS) + cost
            self.latest.append(_summary(decision))
            self.popular.note(decision, now)

    def advance(self) -> None:
        """Close one step of the history."""
        routed = (self.reasons.total(), self._prompt_tokens, self._predicted_tokens)
        steps: list[float] = [new - old for new, old in zip(routed, self._last_routed, strict=True)]
        by_worker: dict[str, tuple[float, ...]] = {
            worker.identity: (
                *(a.checked, a.checked_prompt_tokens, a.checked_predicted_tokens, a.actual_tokens),
                *(a.engine_queried_tokens, a.engine_hit_tokens),
            )
            for worker in self._fleet.workers.values()
            for a in [worker.accuracy]
        }
        before, columns = self._last_by_worker, len(Totals._fields) - len(routed)
        steps += [
            sum(max(0, new[n] - before.get(id, [0] * columns)[n]) for id, new in by_worker.items())
            for n in range(columns)
        ]
        self._last_routed, self._last_by_worker = routed, by_worker
        self.history.append({"at": time.time(), **Totals(*steps)._asdict()})


def candidates_of(decision: Decision) -> list[dict[str, Any]]:
    """The chosen one first, then the cheapest."""
    ranked = sorted(
        (decision.costs or {}).items(),
        key=lambda item: (item[0] is not decision.target, item[1].get("total", 0.0)),
    )
    return [
        {
            "worker": target.worker.id,
            "dp_rank": target.rank,
            "overlap_tokens": decision.situation.reach(target)[0],
            "costs": costs,
        }
        for target, costs in ranked
    ]


def _summary(decision: Decision) -> dict[str, Any]:
    leg = decision.prefill or decision
    return {
        "at": time.time(),
        "model": decision.model,
        "worker": decision.target.worker.id,
        "dp_rank": decision.target.rank,
        "prefill": leg.target.worker.id if decision.prefill else None,
        "prompt_tokens": decision.situation.prompt.length,
        "overlap_tokens": leg.overlap_tokens,
        "reason": decision.reason,
        "candidates": candidates_of(leg)[:_SHOWN_CANDIDATES],
    }
