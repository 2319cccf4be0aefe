"""`kvrouter demo --agents`: too many agents for the caches, without admission and with it."""

import asyncio
import random
import statistics
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import aiohttp
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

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

    agents: int
    admission: bool
    waits: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def title(self) -> str:
        return f"{self.agents} agents, admission {'on' if self.admission else 'off'}"

    def start_counting(self) -> None:
        self.waits.clear()
        self.prompt_tokens = self.cached_tokens = 0

    async def play(self, http: aiohttp.ClientSession, rng: random.Random) -> None:
        def tokens(count: int) -> list[int]:
            return rng.choices(range(50_000), k=count)

        prompt = tokens(rng.randrange(_FIRST_TOKENS[0], _LONGEST_TOKENS))
        await asyncio.sleep(rng.uniform(0, _RAMP_SECONDS))
        while True:
            await self._take_turn(http, prompt)
            is_over = len(prompt) >= _LONGEST_TOKENS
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
        self.cached_tokens += usage["prompt_tokens_details"]["cached_tokens"]


async def show_cliff(port: int) -> None:
    crowds = [Crowd(_FEW_AGENTS, False), Crowd(_MANY_AGENTS, False), Crowd(_MANY_AGENTS, True)]
    print(
        f"Three routers, each in front of {_WORKERS} simulated workers. Every agent resends a "
        "growing prompt.\nThe dashboards:",
        flush=True,
    )
    async with AsyncExitStack() as stack:
        sessions = []
        for crowd in crowds:
            fleet = simulated_fleet(
                _WORKERS, _BUILD, port if crowd.admission else 0, admission=crowd.admission
            )
            router, _ = await stack.enter_async_context(fleet)
            sessions.append(await stack.enter_async_context(aiohttp.ClientSession(router.url)))
            print(f"  {crowd.title:26}{router.url}", flush=True)
        async with asyncio.TaskGroup() as group:
            agents = [
                group.create_task(crowd.play(http, random.Random(number)))
                for crowd, http in zip(crowds, sessions, strict=True)
                for number in range(crowd.agents)
            ]
            await _count(crowds)
            for agent in agents:
                agent.cancel()
        _print_table(crowds)


async def _count(crowds: list[Crowd]) -> None:
    print(f"\nFilling the caches for {_UNCOUNTED_SECONDS:.0f} s.", flush=True)
    await asyncio.sleep(_UNCOUNTED_SECONDS)
    for crowd in crowds:
        crowd.start_counting()
    for step in range(1, round(_COUNTED_SECONDS / _REPORT_SECONDS) + 1):
        await asyncio.sleep(_REPORT_SECONDS)
        turns = ", ".join(str(len(crowd.waits)) for crowd in crowds)
        print(f"Turns after {step * _REPORT_SECONDS:.0f} s: {turns}", flush=True)


def _print_table(crowds: list[Crowd]) -> None:
    table = Table("Simulated", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("Turns/s", "Hit rate", "Median wait", "Longest wait"):
        table.add_column(title, justify="right")
    for crowd in crowds:
        waits = crowd.waits or [0.0]
        table.add_row(
            crowd.title,
            f"{len(crowd.waits) / _COUNTED_SECONDS:.1f}",
            f"{crowd.cached_tokens / max(1, crowd.prompt_tokens):.0%}",
            f"{statistics.median(waits):.2f} s",
            f"{max(waits):.1f} s",
        )
    Console(highlight=False).print(table)
    print(
        "Without admission, too many sessions evict each other in turn. With it, cached sessions\n"
        "keep running while the others wait in the router, so the longest wait grows."
    )
