"""What a comparison shows, in a table and in a report alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from router.simulation.comparison import Comparison
from router.simulation.results import Result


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
ABANDONED = Column("Gave up", lambda result: result.abandoned, "{:,.0f}".format)


def columns_of(comparison: Comparison) -> Sequence[Column]:
    has_left = any(result.abandoned for result in comparison.results.values())
    unserved = (REJECTED, ABANDONED) if has_left else (REJECTED,)
    if comparison.users:
        return (TURNS, HIT_RATE, TTFT_MEAN, TTFT_P50, TTFT_MAX, SLOWDOWN, *unserved)
    return (HIT_RATE, TTFT_MEAN, TTFT_P50, TTFT_P99, TPOT, *unserved)


def summary_of(comparison: Comparison) -> str:
    setup = comparison.setup
    if comparison.users:
        load = f"{comparison.users:,} users for {setup.seconds:,g} s"
    else:
        count = len(comparison.arrivals)
        span = comparison.arrivals[-1].at
        rate = f"{count / span:.4g} a second" if span else "all at once"
        load = f"{count:,} requests, {rate}"
    offload = f" and {setup.cpu_tokens:,} on the CPU" if setup.cpu_tokens else ""
    speed = f" at {setup.speed:g} times the speed" if setup.speed != 1 else ""
    pulls = f" Peers pull at {setup.network_gbits:g} Gbit/s." if setup.network_gbits else ""
    every = setup.replace_seconds
    replaced = f" One worker is replaced every {every:g} s." if every else ""
    return (
        f"Simulated: {load}, on {setup.workers:,} workers "
        f"({setup.preset}{speed}, {setup.hardware.cache_tokens:,} cache tokens{offload} each)."
        f"{pulls}{replaced}"
    )


def notes_of(comparison: Comparison) -> list[str]:
    if comparison.users:
        return [
            "TTFT is time to first token, from the first try: a rejected turn is sent again "
            "after a second. Slowdown is the users' elapsed time, pauses included, over their "
            "time alone with a perfect cache. The first quarter of the run is not counted."
        ]
    notes = [
        f"One cache as large as the whole fleet's would hit {comparison.pooled_hit_rate:.1%}.",
        "TTFT is time to first token, with time held in the router. TPOT is time per output token.",
    ]
    if any(result.rejected for result in comparison.results.values()):
        notes.append(
            "Rejected requests are left out of the other figures, which flatters a policy "
            "that rejects. Lower --rate, add workers, or compare with --no-hold."
        )
    if any(result.abandoned for result in comparison.results.values()):
        notes.append("Requests whose client gave up are left out of the other figures.")
    return notes
