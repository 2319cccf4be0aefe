"""Runs several policies over one trace, each on a fleet of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from router.simulation.clients import ClientMix
from router.simulation.engine import HARDWARE, Hardware
from router.simulation.results import Result
from router.simulation.run import NothingCounted, Simulation
from router.simulation.sessions import ClosedLoop, sessions_of
from router.simulation.workload import Arrival, OpenLoop, arrivals_of, pooled_hit_rate
from router.telemetry.trace import TRACE_BLOCK, TraceRequest

_FEW_SESSIONS = 10
ShowProgress = Callable[[str], AbstractContextManager[Callable[[float], None]]]
"""Takes a run's title, and gives what is then told the share of the run that is done."""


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
    speed: float = 1.0
    clients: ClientMix = ClientMix()
    network_gbits: float | None = None
    """Set where workers pull from each other."""
    replace_seconds: float | None = None

    @property
    def hardware(self) -> Hardware:
        preset = HARDWARE[self.preset].at_speed(self.speed)
        cache_tokens = self.cache_tokens or preset.cache_tokens
        return preset._replace(cache_tokens=cache_tokens, cpu_tokens=self.cpu_tokens)


@dataclass(frozen=True, slots=True)
class Comparison:
    setup: Setup
    users: int | None
    """None where requests arrive at the trace's times."""
    arrivals: Sequence[Arrival]
    pooled_hit_rate: float
    results: dict[str, Result]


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
    setup: Setup,
    requests: list[TraceRequest],
    names: Sequence[str],
    users: Sequence[int],
    progress: ShowProgress,
) -> list[Comparison]:
    """One comparison for each count of users, or with none a replay of the trace's times."""
    if users:
        if all(request.session_id is None for request in requests):
            raise BadOption(
                f"--users plays sessions, and no line of {setup.trace} has a session_id."
            )
        sessions = sessions_of(requests)
        loops = {count: partial(ClosedLoop, sessions, count, setup.seconds) for count in users}
        return [_compare(setup, names, count, loop, progress) for count, loop in loops.items()]
    if any(request.timestamp is None for request in requests):
        raise BadOption(f"{setup.trace} has lines with no timestamp. Play it with --users N.")
    arrivals = arrivals_of(requests, setup.rate)
    return [_compare(setup, names, None, partial(OpenLoop, arrivals), progress)]


def _compare(
    setup: Setup,
    names: Sequence[str],
    users: int | None,
    new_workload: Callable[[], OpenLoop | ClosedLoop],
    progress: ShowProgress,
) -> Comparison:
    hardware = setup.hardware
    results = {}
    arrivals: Sequence[Arrival] = []
    for number, name in enumerate(names, 1):
        load = f" with {users:,} users" if users else ""
        workload = new_workload()
        simulation = Simulation(
            name,
            [hardware] * setup.workers,
            hold=setup.hold,
            admission=setup.admission,
            client_of=setup.clients.client_of,
            network_gbits=setup.network_gbits,
            replace_seconds=setup.replace_seconds,
        )
        try:
            with progress(f"Simulating {name}{load} ({number} of {len(names)})") as show:
                results[name] = simulation.play(workload, show)
        except NothingCounted:
            raise BadOption(
                f"With {users:,} users, no turn was served from the last three quarters of "
                f"{setup.seconds:,g} s. Raise --seconds, or --give-up if it is set."
                if users
                else "Every client gave up before its reply. Raise --give-up."
            ) from None
        arrivals = arrivals or workload.counted
    tokens = setup.workers * max(hardware.cache_tokens, hardware.cpu_tokens)
    return Comparison(setup, users, arrivals, pooled_hit_rate(arrivals, tokens), results)
