"""Totals and samples of decisions, for the metrics and the dashboard."""

import math
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.scheduling.decision import Decision
from router.scheduling.policy.balanced import BACKLOG_WEIGHT
from router.scheduling.policy.shortlist import LARGE_FLEET
from router.scheduling.popular import PopularPrefixes

HISTORY_STEP_SECONDS = 2.0
_HISTORY_POINTS = 450
_LATEST_DECISIONS = 30
_SHOWN_CANDIDATES = 8
_SAMPLE_SECONDS_PER_CANDIDATE = 0.005
_SAMPLE_BURST_SECONDS = 1.0
_HISTORY_COLUMNS = {
    "requests": "routed_requests",
    "prompt_tokens": "routed_prompt_tokens",
    "predicted_tokens": "routed_overlap_tokens",
    "checked_requests": "checked_replies",
    "checked_prompt_tokens": "checked_prompt_tokens",
    "checked_predicted_tokens": "checked_predicted_tokens",
    "actual_tokens": "actual_tokens",
    "engine_queried_tokens": "engine_queried_tokens",
    "engine_hit_tokens": "engine_hit_tokens",
}
_read_columns = attrgetter(*_HISTORY_COLUMNS.values())


class Histogram:
    """Counts values in buckets. prometheus_client's takes a lock, and ten times as long."""

    def __init__(self, *bounds: float) -> None:
        self.bounds: Sequence[float] = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class DecisionHistory:
    """Owns the totals, histograms and recent samples that describe the router's decisions."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.reasons: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter(retried=0)
        """The times that something was given up or tried again, by kind."""
        self.decision_seconds = Histogram(1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 1e-3, 2.5e-3, 0.01, 0.1)
        self.first_token_seconds = Histogram(0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
        self.latest: deque[dict[str, Any]] = deque(maxlen=_LATEST_DECISIONS)
        self.popular = PopularPrefixes(fleet)
        self.points: deque[dict[str, float]] = deque(maxlen=_HISTORY_POINTS)
        self.next_sample_at = 0.0
        """Costs take time to write down, so under load only some decisions are asked for them."""
        self._last_by_worker: dict[Worker, tuple[float, ...]] = {}
        self._last_retries = 0

    @property
    def takes_samples(self) -> bool:
        return self.next_sample_at < math.inf

    def note(self, decision: Decision, now: float) -> None:
        leg = decision.first_leg
        self.reasons[decision.reason] += 1
        counts = leg.target.worker.accuracy
        counts.routed_requests += 1
        counts.routed_prompt_tokens += decision.context.prompt.length
        if not decision.context.prompt.exact:
            counts.routed_estimated_tokens += decision.context.prompt.length
        counts.routed_overlap_tokens += leg.overlap_tokens
        if now >= self.next_sample_at:
            cost = _SAMPLE_SECONDS_PER_CANDIDATE * max(_SHOWN_CANDIDATES, len(leg.costs or ()))
            self.next_sample_at = max(self.next_sample_at, now - _SAMPLE_BURST_SECONDS) + cost
            self.latest.append(summary_of(decision))
            self.popular.note(decision, now)

    def advance(self) -> None:
        """Close one step of the history."""
        step, before = dict.fromkeys(_HISTORY_COLUMNS, 0.0), self._last_by_worker
        self._last_by_worker = {}
        for worker in self._fleet.workers.values():
            totals = self._last_by_worker[worker] = _read_columns(worker.accuracy)
            for column, total, old in zip(
                step, totals, before.get(worker, repeat(0)), strict=False
            ):
                step[column] += total - old
        retries = self.fallbacks["retried"] - self._last_retries
        self._last_retries += retries
        # Workers count every attempt, and one that has left has taken its count along.
        step["requests"] = max(0, step["requests"] - retries)
        self.points.append({"at": time.time(), "retries": retries, **step})


def candidates_of(decision: Decision) -> list[dict[str, Any]]:
    """The chosen one first, then the cheapest."""
    ranked = sorted(
        (decision.costs or {}).items(),
        key=lambda item: (item[0] is not decision.target, item[1].get("total", 0.0)),
    )
    candidates: list[dict[str, Any]] = [
        {
            "worker": target.worker.id,
            "dp_rank": target.rank,
            "overlap_tokens": decision.context.reach(target)[0],
            "costs": costs,
            "expected_seconds": _expected_seconds(costs),
        }
        for target, costs in ranked
    ]
    totals = [costs.get("total") for _, costs in ranked[:2]]
    if len(totals) == 2 and totals[0] is not None and totals[0] == totals[1]:
        candidates[0]["tie_break"] = _tie_break(decision, len(ranked))
    return candidates


def _expected_seconds(costs: Mapping[str, float]) -> float | None:
    """The time to its first token, without the weights and penalties that steer the choice."""
    return costs["backlog"] / BACKLOG_WEIGHT + costs["prefill"] if "total" in costs else None


def _tie_break(decision: Decision, candidates: int) -> str:
    if candidates > LARGE_FLEET:
        return "shortlist"
    return "prompt_hash" if decision.context.is_cached else "longest_idle"


def summary_of(decision: Decision) -> dict[str, Any]:
    leg = decision.first_leg
    return {
        "at": time.time(),
        "model": decision.model,
        "worker": decision.target.worker.id,
        "dp_rank": decision.target.rank,
        "prefill": leg.target.worker.id if decision.prefill else None,
        "prompt_tokens": decision.context.prompt.length,
        "overlap_tokens": leg.overlap_tokens,
        "reason": decision.reason,
        "candidates": candidates_of(leg)[:_SHOWN_CANDIDATES],
    }
