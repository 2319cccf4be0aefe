"""Runs each policy over one trace, and shows how far it has got."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import Progress, TaskID

from router.core.errors import quoted
from router.simulation.engine import HARDWARE, Hardware
from router.simulation.results import Result
from router.simulation.run import POLICY_NAMES, Simulation
from router.simulation.workload import Arrival, OpenLoop, arrivals_of, pooled_hit_rate
from router.telemetry.trace import read_trace


class BadOption(ValueError):
    pass


class Setup(NamedTuple):
    trace: Path
    workers: int
    rate: float | None
    preset: str
    cache_tokens: int | None
    hold: bool

    @property
    def hardware(self) -> Hardware:
        preset = HARDWARE[self.preset]
        return preset._replace(cache_tokens=self.cache_tokens or preset.cache_tokens)


class Column(NamedTuple):
    title: str
    of: Callable[[Result], float]
    format: Callable[[float], str]


def _seconds(value: float) -> str:
    return f"{value:.3f} s" if value < 10 else f"{value:.1f} s"


HIT_RATE = Column("Hit rate", lambda result: result.hit_rate, "{:.1%}".format)
TTFT_MEAN = Column("TTFT mean", lambda result: result.ttft_mean_s, _seconds)
TTFT_P50 = Column("TTFT p50", lambda result: result.ttft_p50_s, _seconds)
TTFT_P99 = Column("TTFT p99", lambda result: result.ttft_p99_s, _seconds)
TPOT = Column("TPOT mean", lambda result: 1000 * result.tpot_mean_s, "{:.1f} ms".format)
REJECTED = Column("Rejected", lambda result: result.rejected, "{:,.0f}".format)
COLUMNS = (HIT_RATE, TTFT_MEAN, TTFT_P50, TTFT_P99, TPOT, REJECTED)


@dataclass(frozen=True, slots=True)
class Comparison:
    setup: Setup
    arrivals: Sequence[Arrival]
    pooled_hit_rate: float
    results: dict[str, Result]

    @property
    def summary(self) -> str:
        setup, count, span = self.setup, len(self.arrivals), self.arrivals[-1].at
        rate = f"{count / span:.4g} a second" if span else "all at once"
        return (
            f"Simulated: {count:,} requests, {rate}, on {setup.workers:,} workers "
            f"({setup.preset}, {setup.hardware.cache_tokens:,} cache tokens each)."
        )

    @property
    def notes(self) -> list[str]:
        notes = [
            f"One cache as large as the whole fleet's would hit {self.pooled_hit_rate:.1%}.",
            "TTFT is time to first token, with time held in the router. "
            "TPOT is time per output token.",
        ]
        if any(result.rejected for result in self.results.values()):
            notes.append(
                "Rejected requests are left out of the other figures, which flatters a policy "
                "that rejects. Lower --rate, add workers, or compare with --no-hold."
            )
        return notes


def policy_names(listed: str | None) -> list[str]:
    if listed is None:
        return list(POLICY_NAMES)
    names = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
    for name in names or [listed]:
        if name not in POLICY_NAMES:
            raise BadOption(f"{quoted(name)} is no policy. Use {', '.join(POLICY_NAMES)}.")
    return names


def compare(setup: Setup, names: Sequence[str]) -> Comparison:
    arrivals = arrivals_of(read_trace(setup.trace), setup.rate)
    console, results = Console(stderr=True, markup=False, highlight=False), {}
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for number, name in enumerate(names, 1):
            step = f"Simulating {name} ({number} of {len(names)})"
            if not console.is_terminal:
                console.print(step)
            task = progress.add_task(step, total=1)
            simulation = Simulation(name, [setup.hardware] * setup.workers, hold=setup.hold)
            results[name] = simulation.play(OpenLoop(arrivals), partial(_show, progress, task))
            progress.remove_task(task)
    pooled = pooled_hit_rate(arrivals, setup.workers * setup.hardware.cache_tokens)
    return Comparison(setup, arrivals, pooled, results)


def _show(progress: Progress, task: TaskID, share: float) -> None:
    progress.update(task, completed=share)
