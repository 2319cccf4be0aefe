"""Runs each policy over one trace, and shows how far it has got."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import Progress

from router.core.errors import quoted
from router.simulation.engine import HARDWARE, Hardware
from router.simulation.results import Result
from router.simulation.run import POLICY_NAMES, NothingCounted, Simulation
from router.simulation.sessions import ClosedLoop, Session, sessions_of
from router.simulation.workload import Arrival, OpenLoop, arrivals_of, pooled_hit_rate
from router.telemetry.trace import TRACE_BLOCK, TraceRequest

_MOST_USERS = 100_000
_FEW_SESSIONS = 10


class BadOption(ValueError):
    pass


class Setup(NamedTuple):
    trace: Path
    workers: int
    rate: float | None
    preset: str
    cache_tokens: int | None
    cpu_tokens: int
    hold: bool
    admission: bool
    seconds: float

    @property
    def hardware(self) -> Hardware:
        preset = HARDWARE[self.preset]
        cache_tokens = self.cache_tokens or preset.cache_tokens
        return preset._replace(cache_tokens=cache_tokens, cpu_tokens=self.cpu_tokens)


class Column(NamedTuple):
    title: str
    of: Callable[[Result], float]
    format: Callable[[float], str]
    is_more_better: bool = False


def _seconds(value: float) -> str:
    return f"{value:.3f} s" if value < 10 else f"{value:.1f} s"


TURNS = Column("Turns/s", lambda result: result.turns_a_second, "{:.2f}".format, True)
HIT_RATE = Column("Hit rate", lambda result: result.hit_rate, "{:.1%}".format, True)
TTFT_MEAN = Column("TTFT mean", lambda result: result.ttft_mean_s, _seconds)
TTFT_P50 = Column("TTFT p50", lambda result: result.ttft_p50_s, _seconds)
TTFT_P99 = Column("TTFT p99", lambda result: result.ttft_p99_s, _seconds)
TTFT_MAX = Column("TTFT max", lambda result: result.ttft_max_s, _seconds)
TPOT = Column("TPOT mean", lambda result: 1000 * result.tpot_mean_s, "{:.1f} ms".format)
SLOWDOWN = Column("Slowdown", lambda result: result.slowdown, "{:.2f}".format)
REJECTED = Column("Rejected", lambda result: result.rejected, "{:,.0f}".format)


@dataclass(frozen=True, slots=True)
class Comparison:
    setup: Setup
    users: int | None
    """None where requests arrive at the trace's times."""
    arrivals: Sequence[Arrival]
    pooled_hit_rate: float
    results: dict[str, Result]

    @property
    def columns(self) -> Sequence[Column]:
        if self.users:
            return (TURNS, HIT_RATE, TTFT_MEAN, TTFT_P50, TTFT_MAX, SLOWDOWN, REJECTED)
        return (HIT_RATE, TTFT_MEAN, TTFT_P50, TTFT_P99, TPOT, REJECTED)

    @property
    def summary(self) -> str:
        setup = self.setup
        if self.users:
            load = f"{self.users:,} users for {setup.seconds:,g} s"
        else:
            count = len(self.arrivals)
            span = self.arrivals[-1].at
            rate = f"{count / span:.4g} a second" if span else "all at once"
            load = f"{count:,} requests, {rate}"
        offload = f" and {setup.cpu_tokens:,} on the CPU" if setup.cpu_tokens else ""
        return (
            f"Simulated: {load}, on {setup.workers:,} workers "
            f"({setup.preset}, {setup.hardware.cache_tokens:,} cache tokens{offload} each)."
        )

    @property
    def notes(self) -> list[str]:
        if self.users:
            return [
                "TTFT is time to first token, from the first try: a rejected turn is sent again "
                "after a second. Slowdown is the users' elapsed time, pauses included, over their "
                "time alone with a perfect cache. The first quarter of the run is not counted."
            ]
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


def user_counts(listed: str | None) -> list[int]:
    if listed is None:
        return []
    try:
        counts = [int(part) for part in listed.split(",") if part.strip()]
    except ValueError:
        counts = []
    if not counts or not 1 <= min(counts) <= max(counts) <= _MOST_USERS:
        raise BadOption(f"--users takes numbers from 1 to {_MOST_USERS}, as in 64 or 64,96,128.")
    return list(dict.fromkeys(counts))


def warnings_about(requests: Sequence[TraceRequest], *, is_closed_loop: bool) -> Iterator[str]:
    """What would make the figures mislead."""
    count = len(requests)
    short = sum(request.input_length <= TRACE_BLOCK for request in requests)
    if 2 * short >= count:
        yield (
            f"{short:,} of {count:,} prompts are shorter than the simulator's blocks: only a "
            f"prompt of over {TRACE_BLOCK} tokens can hit here. Real engines would hit more."
        )
    if estimated := sum(request.estimated for request in requests):
        yield (
            f"The lengths of {estimated:,} of {count:,} prompts are estimates, because the router "
            "had only their text. Record with a tokenizer to get true lengths."
        )
    sessions = len({request.session_id for request in requests})
    if is_closed_loop and sessions < _FEW_SESSIONS:
        yield f"The trace has only {sessions} session(s), so all users behave much alike."


def compare(
    setup: Setup, requests: list[TraceRequest], names: Sequence[str], users: Sequence[int]
) -> list[Comparison]:
    """One comparison for each count of users, or with none a replay of the trace's times."""
    if users:
        if all(request.session_id is None for request in requests):
            raise BadOption(
                f"--users plays sessions, and no line of {setup.trace} has a session_id."
            )
        sessions = sessions_of(requests)
        return [_compare_sessions(setup, sessions, names, count) for count in users]
    if any(request.timestamp is None for request in requests):
        raise BadOption(f"{setup.trace} has lines with no timestamp. Play it with --users N.")
    arrivals = arrivals_of(requests, setup.rate)
    return [_compare(setup, names, None, lambda: OpenLoop(arrivals))]


def _compare_sessions(
    setup: Setup, sessions: Sequence[Session], names: Sequence[str], users: int
) -> Comparison:
    try:
        return _compare(setup, names, users, lambda: ClosedLoop(sessions, users, setup.seconds))
    except NothingCounted:
        raise BadOption(
            f"With {users:,} users, no turn began in the last three quarters of "
            f"{setup.seconds:,g} s. Raise --seconds."
        ) from None


def _compare(
    setup: Setup,
    names: Sequence[str],
    users: int | None,
    new_workload: Callable[[], OpenLoop | ClosedLoop],
) -> Comparison:
    hardware = setup.hardware
    results = {}
    arrivals: Sequence[Arrival] = []
    for number, name in enumerate(names, 1):
        load = f" with {users:,} users" if users else ""
        workload = new_workload()
        simulation = Simulation(
            name, [hardware] * setup.workers, hold=setup.hold, admission=setup.admission
        )
        with _progress(f"Simulating {name}{load} ({number} of {len(names)})") as show:
            results[name] = simulation.play(workload, show)
        arrivals = arrivals or workload.counted
    tokens = setup.workers * max(hardware.cache_tokens, hardware.cpu_tokens)
    return Comparison(setup, users, arrivals, pooled_hit_rate(arrivals, tokens), results)


@contextmanager
def _progress(step: str) -> Iterator[Callable[[float], None]]:
    console = Console(stderr=True, markup=False, highlight=False)
    if not console.is_terminal:
        console.print(step)
        yield lambda share: None
        return
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task(step, total=1)
        yield lambda share: progress.update(task, completed=share)
