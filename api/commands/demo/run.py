"""`kvrouter demo`."""

import asyncio
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from api.commands.demo.agents import show_cliff
from api.commands.demo.fleet import simulated_fleet
from api.commands.demo.restart import show_restart
from api.commands.demo.traffic import send_traffic
from api.commands.demo.worker import MODEL, Build, SimulatedWorker
from api.commands.serve import Running, listen
from api.server.settings import PREFIX
from router.errors import CannotStart
from router.options import PolicyName

_WORKERS = 4
_USUAL_PORT = 8080
_LIFELIKE = Build(token_seconds=1e-4, step_seconds=0.04)
_HURRIED = Build(token_seconds=1e-5, step_seconds=0.002)
_REPORT_SECONDS = 3.0


def _hit_rate(workers: Sequence[SimulatedWorker]) -> float:
    queried = sum(worker.engine.queried_tokens for worker in workers)
    return sum(worker.engine.hit_tokens for worker in workers) / max(1, queried)


def _usual_port() -> int:
    try:
        listen("127.0.0.1", _USUAL_PORT).close()
    except CannotStart:
        return 0
    return _USUAL_PORT


def _introduce(url: str) -> None:
    body = f'{{"model": "{MODEL}", "messages": [{{"role": "user", "content": "Hello"}}]}}'
    print(
        f"kvrouter is at {url} (the dashboard), in front of {_WORKERS} simulated workers. Try:\n\n"
        f"  curl -i {url}/v1/chat/completions -H 'content-type: application/json' -d '{body}'\n",
        flush=True,
    )


async def _report(router: Running, workers: Sequence[SimulatedWorker], goal: int | None) -> None:
    while True:
        await asyncio.sleep(_REPORT_SECONDS)
        progress = f"of {goal} requests" if goal else f"requests, hit rate {_hit_rate(workers):.1%}"
        print(f"{router.service.history.reasons.total():7} {progress}", flush=True)


async def _measure(policy: PolicyName, port: int, requests: int | None) -> float:
    build = _HURRIED if requests else _LIFELIKE
    async with simulated_fleet(_WORKERS, build, port, policy=policy) as fleet:
        router, workers = fleet.router, fleet.workers
        if policy == "balanced":
            _introduce(router.url)
        report = asyncio.create_task(_report(router, workers, requests))
        try:
            await send_traffic(router.url, requests, 0.0 if requests else 1.0)
        finally:
            report.cancel()
        return _hit_rate(workers)


async def _demo(requests: int | None, port: int) -> None:
    ours = await _measure("balanced", port, requests)
    print("Sending the same traffic to fresh workers by round-robin.", flush=True)
    blind = await _measure("round-robin", 0, requests)
    print(
        f"\nCached prompt tokens in {requests} requests, counted by the simulated workers:\n"
        f"  kvrouter     hit rate {ours:.1%}\n"
        f"  round-robin  hit rate {blind:.1%}"
    )


async def run_demo(requests: int | None, port: int | None, *, agents: bool, restart: bool) -> None:
    for variable in [name for name in os.environ if name.upper().startswith(PREFIX)]:
        del os.environ[variable]  # they describe a real fleet, which the demo must not join
    port = _usual_port() if port is None else port
    show = show_cliff if agents else show_restart if restart else partial(_demo, requests)
    demo = asyncio.create_task(show(port))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, demo.cancel)
    with suppress(asyncio.CancelledError):
        await demo
