"""`kvrouter demo --restart`: every worker is replaced under load, without peers and with them."""

import asyncio
import statistics
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from api.commands.demo.agents import Crowd, fill_caches, print_figures
from api.commands.demo.fleet import DemoFleet, simulated_fleet
from api.commands.demo.worker import Build
from router.errors import RouterError

_WORKERS = 3
_AGENTS = 24
_ALONE = Build(capacity_blocks=1024, block_size=32, token_seconds=4e-4, step_seconds=0.01)
_BUILDS = {"Without peers": _ALONE, "With peers": replace(_ALONE, cpu_blocks=4096)}
_WARM_UP_SECONDS = 7.0
_DRAIN_SECONDS = 4.0


async def show_restart(port: int) -> None:
    print(
        f"Two routers, each in front of {_WORKERS} simulated workers and {_AGENTS} agents. Each "
        "worker in turn is replaced\nby an empty one, drained, and stopped. The dashboards:",
        flush=True,
    )
    crowds = [Crowd(title, _AGENTS, grows_for_ever=True) for title in _BUILDS]
    async with AsyncExitStack() as stack:
        fleets = []
        for crowd, build in zip(crowds, _BUILDS.values(), strict=True):
            starting = simulated_fleet(_WORKERS, build, port if build.cpu_blocks else 0)
            fleets.append(await stack.enter_async_context(starting))
            await stack.enter_async_context(crowd.playing(fleets[-1].router.url))
        await fill_caches(crowds, _WARM_UP_SECONDS)
        for number in range(1, _WORKERS + 1):
            print(f"Replacing worker-{number}.", flush=True)
            await asyncio.gather(*(_replace(fleet, f"worker-{number}") for fleet in fleets))
    _print_table(crowds)


async def _replace(fleet: DemoFleet, id: str) -> None:
    registry = fleet.router.service.registry
    await registry.create(await fleet.start_worker())
    with suppress(RouterError):  # Whoever tries the demo may have removed the worker.
        await registry.update(id, lambda _: {"draining": True})
        await asyncio.sleep(_DRAIN_SECONDS)
        await registry.delete(id)
    await fleet.stop_worker(id)


def _print_table(crowds: list[Crowd]) -> None:
    figures: dict[str, Callable[[Crowd], str]] = {
        "Turns": lambda crowd: str(len(crowd.waits)),
        "Cold turns": lambda crowd: str(crowd.cold_turns),
        "Hit rate": lambda crowd: f"{crowd.hit_rate:.0%}",
        "Mean wait": lambda crowd: f"{statistics.fmean(crowd.waits or [0]):.2f} s",
        "Longest wait": lambda crowd: f"{max(crowd.waits, default=0):.2f} s",
    }
    print_figures(crowds, figures)
    print(
        "Without peers, each session of a drained worker is computed anew. With them, its next\n"
        "turn pulls the session from the draining worker."
    )
