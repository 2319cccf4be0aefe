"""The figures of one simulated run."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from router.simulation.engine import Job


@dataclass(slots=True)
class Result:
    """What the counted requests of one run experienced."""

    hit_rate: float
    tpot_mean_s: float
    rejected: int
    abandoned: int
    """Tries whose client gave up."""
    sorted_ttfts: list[float]
    served: list[int]
    """Requests, by worker."""
    turns_a_second: float
    slowdown: float
    """Elapsed time, pauses included, over the time alone on a worker with a perfect cache."""

    @classmethod
    def of(
        cls, jobs: Sequence[Job], rejected: int, abandoned: int, served: list[int], rate: float
    ) -> "Result":
        tpots = [(j.finished_at - j.first_token_at) / (j.output - 1) for j in jobs if j.output > 1]
        elapsed = sum(job.pause + job.finished_at - job.arrived_at for job in jobs)
        return cls(
            sum(job.cached for job in jobs) / sum(job.length for job in jobs),
            statistics.fmean(tpots) if tpots else 0.0,
            rejected,
            abandoned,
            sorted(job.first_token_at - job.arrived_at for job in jobs),
            served,
            rate,
            elapsed / sum(job.pause + job.ideal_seconds for job in jobs),
        )

    def ttft_at(self, quantile: float) -> float:
        return self.sorted_ttfts[math.ceil(quantile * len(self.sorted_ttfts)) - 1]

    @property
    def ttft_mean_s(self) -> float:
        return statistics.fmean(self.sorted_ttfts)

    @property
    def ttft_p50_s(self) -> float:
        return self.ttft_at(0.5)

    @property
    def ttft_p99_s(self) -> float:
        return self.ttft_at(0.99)

    @property
    def ttft_max_s(self) -> float:
        return self.sorted_ttfts[-1]
