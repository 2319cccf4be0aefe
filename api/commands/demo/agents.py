"""`kvrouter demo --agents`: too many agents for the caches, without admission and with it."""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table

from api.commands.demo.fleet import simulated_fleet
from api.commands.demo.traffic import post_until_served
from api.commands.demo.worker import MODEL, Build

_WORKERS = 2
_BUILD = Build(capacity_blocks=256, block_size=32, token_seconds=8e-4, step_seconds=0.01)
_FEW_AGENTS = 12
_MANY_AGENTS = 48
_FIRST_TOKENS = (400, 600)
_GROWTH_TOKENS = 16
_LONGEST_TOKENS = 900
_PAUSE_SECONDS = (0.3, 1.2)
_RAMP_SECONDS = 4.0
_UNCOUNTED_SECONDS = 15.0
_COUNTED_SECONDS = 20.0
_REPORT_SECONDS = 5.0


@dataclass(slots=True)
class Crowd:
    """The agents on one fleet, and what their turns have met since counting began."""

    title: str
    agents: int
    grows_for_ever: bool = False
    waits: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    cold_turns: int = 0

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(1, self.prompt_tokens)

    @asynccontextmanager
    async def playing(self, url: str) -> AsyncIterator[None]:
        print(f"  {self.title:26}{url}", flush=True)
        async with aiohttp.ClientSession(url) as http, asyncio.TaskGroup() as group:
            seeds = map(random.Random, range(self.agents))
            agents = [group.create_task(self._play(http, rng)) for rng in seeds]
            yield
            for agent in agents:
                agent.cancel()

    async def _play(self, http: aiohttp.ClientSession, rng: random.Random) -> None:
        def tokens(count: int) -> list[int]:
            return rng.choices(range(50_000), k=count)

        prompt = tokens(rng.randrange(_FIRST_TOKENS[0], _LONGEST_TOKENS))
        await asyncio.sleep(rng.uniform(0, _RAMP_SECONDS))
        while True:
            await self._take_turn(http, prompt)
            is_over = len(prompt) >= _LONGEST_TOKENS and not self.grows_for_ever
            more = tokens(rng.randrange(*_FIRST_TOKENS) if is_over else _GROWTH_TOKENS)
            prompt = more if is_over else prompt + more
            await asyncio.sleep(rng.uniform(*_PAUSE_SECONDS))

    async def _take_turn(self, http: aiohttp.ClientSession, prompt: list[int]) -> None:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 4, "stream": True}
        body["stream_options"] = {"include_usage": True}
        sent_at = time.monotonic()
        events = await post_until_served(http, "/v1/completions", body)
        usage = msgspec.json.decode(events[-1])["usage"]
        self.waits.append(time.monotonic() - sent_at)
        self.prompt_tokens += usage["prompt_tokens"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        self.cached_tokens += cached
        self.cold_turns += 2 * cached < usage["prompt_tokens"]


def print_figures(crowds: list[Crowd], figures: Mapping[str, Callable[[Crowd], str]]) -> None:
    columns = (Column(title, justify="right") for title in figures)
    table = Table("Simulated", *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for crowd in crowds:
        table.add_row(crowd.title, *(figure(crowd) for figure in figures.values()))
    Console(highlight=False).print(table)


async def show_cliff(port: int) -> None:
    print(
        f"Three routers, each in front of {_WORKERS} simulated workers. Every agent resends a "
        "growing prompt.\nThe dashboards:",
        flush=True,
    )
    crowds = []
    async with AsyncExitStack() as stack:
        for agents, is_on in ((_FEW_AGENTS, False), (_MANY_AGENTS, False), (_MANY_AGENTS, True)):
            crowds.append(Crowd(f"{agents} agents, admission {'on' if is_on else 'off'}", agents))
            fleet = await stack.enter_async_context(
                simulated_fleet(_WORKERS, _BUILD, port if is_on else 0, admission=is_on)
            )
            await stack.enter_async_context(crowds[-1].playing(fleet.router.url))
        await _count(crowds)
    _print_table(crowds)


async def fill_caches(crowds: list[Crowd], seconds: float) -> None:
    print(f"\nFilling the caches for {seconds:.0f} s.", flush=True)
    await asyncio.sleep(seconds)
    for crowd in crowds:
        crowd.waits.clear()
        crowd.prompt_tokens = crowd.cached_tokens = crowd.cold_turns = 0


async def _count(crowds: list[Crowd]) -> None:
    await fill_caches(crowds, _UNCOUNTED_SECONDS)
    for step in range(1, round(_COUNTED_SECONDS / _REPORT_SECONDS) + 1):
        await asyncio.sleep(_REPORT_SECONDS)
        turns = ", ".join(str(len(crowd.waits)) for crowd in crowds)
        print(f"Turns after {step * _REPORT_SECONDS:.0f} s: {turns}", flush=True)


def _print_table(crowds: list[Crowd]) -> None:
    figures: dict[str, Callable[[Crowd], str]] = {
        "Turns/s": lambda crowd: f"{len(crowd.waits) / _COUNTED_SECONDS:.1f}",
        "Hit rate": lambda crowd: f"{crowd.hit_rate:.0%}",
        "Median wait": lambda crowd: f"{statistics.median(crowd.waits or [0]):.2f} s",
        "Longest wait": lambda crowd: f"{max(crowd.waits, default=0):.1f} s",
    }
    print_figures(crowds, figures)
    print(
        "Without admission, too many sessions evict each other in turn. With it, cached sessions\n"
        "keep running while the others wait in the router, so the longest wait grows."
    )
