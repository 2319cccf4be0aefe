"""Closed-loop agent sessions against real engines: direct, through kvrouter, and through others.

    python -m benchmarks.agents run --engine URL --users 8 20 >> results.jsonl
    python -m benchmarks.agents chart results.jsonl docs/images/agents.svg

Each user plays one session after another. A session's prompt starts at 400 to 600 tokens, and grows
by 24 a turn up to 900; --scale multiplies all three. The next turn follows the reply after a pause
of about 2 s. The first quarter of a run is not counted, and load goes on until every counted turn
has ended. Hits are the engines' own `cached_tokens`. The routers listen on loopback.
"""

import argparse
import asyncio
import json
import random
import socket
import statistics
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from api.commands.charts import bar_chart
from benchmarks.processes import serving, wait_until

_FIRST_TOKENS = (400, 600)
_GROWTH_TOKENS = 24
_LONGEST_TOKENS = 900
# With a space before it, each is one token in common vocabularies.
_WORDS = (  # noqa: SIM905
    "the of and to in is that for it as with was on be by at this from or have an they which one "
    "you had not but what all were when we there can more if out other new time up into year"
).split()
_OURS = "kvrouter"


@dataclass
class Turn:
    sent_at: float
    first_token_at: float = 0.0
    ended_at: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0


async def ask(http, body, turn):
    """A 429 is tried again after a second, and that time counts."""
    while True:
        async with http.post("/v1/completions", json=body) as reply:
            if reply.status != 429:
                if not reply.ok:
                    raise RuntimeError(f"{reply.url}: {reply.status} {await reply.text()}")
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        turn.first_token_at = turn.first_token_at or time.monotonic()
                        last_event = line
                break
        await asyncio.sleep(1)
    usage = json.loads(last_event[6:])["usage"]
    turn.prompt_tokens = usage["prompt_tokens"]
    turn.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    turn.ended_at = time.monotonic()


async def play(http, model, user, turns, options):
    # Every run gets the same lengths and pauses, but new words, so that it finds the caches cold.
    plan = random.Random(f"{options.seed} {user}")

    def words(count):
        return random.choices(_WORDS, k=round(count * options.scale))

    body = {"model": model, "max_tokens": options.output_tokens, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    prompt = words(plan.randrange(_FIRST_TOKENS[0], _LONGEST_TOKENS))
    await asyncio.sleep(plan.uniform(0, options.seconds / 8))
    while True:
        turns.append(turn := Turn(time.monotonic()))
        await ask(http, body | {"prompt": " ".join(prompt)}, turn)
        if len(prompt) < _LONGEST_TOKENS * options.scale:
            prompt += words(_GROWTH_TOKENS)
        else:
            prompt = words(plan.randrange(*_FIRST_TOKENS))
        await asyncio.sleep(min(30, plan.lognormvariate(0.7, 0.8)))


async def measure(url, users, options):
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
        async with http.get(f"{options.engine[0]}/v1/models") as reply:
            model = (await reply.json())["data"][0]["id"]
        turns = []
        end = time.monotonic() + options.seconds
        start = end - 0.75 * options.seconds
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(play(http, model, n, turns, options)) for n in range(users)]
            await asyncio.sleep(options.seconds)
            counted = [turn for turn in turns if start <= turn.sent_at < end]
            while not all(turn.ended_at for turn in counted):
                await asyncio.sleep(0.5)
            for task in tasks:
                task.cancel()
    if not counted:
        sys.exit("No turn began after the first quarter of the run. Raise --seconds.")
    waits = [turn.first_token_at - turn.sent_at for turn in counted]
    return {
        "turns_a_second": sum(start <= turn.ended_at < end for turn in turns) / (end - start),
        "hit_rate": sum(t.cached_tokens for t in counted) / sum(t.prompt_tokens for t in counted),
        "ttft_mean_s": statistics.fmean(waits),
        "ttft_p50_s": statistics.median(waits),
        "ttft_max_s": max(waits),
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def in_front(name, options):
    """Start a router with its defaults, and give its URL."""
    if name == "direct":
        yield options.engine[0]
        return
    if name == _OURS:
        command = [Path(sys.executable).with_name(_OURS), "serve"]
        command += [f"--worker={url}" for url in options.engine]
    else:
        is_sglang = name == "sglang-router"
        command = [options.sglang_router, "launch"] if is_sglang else [options.vllm_router]
        command += ["--policy", "cache_aware"]
        command += ["--worker-urls", *options.engine, "--prometheus-host", "127.0.0.1"]
        command += ["--prometheus-port", free_port()]
    with serving([*command, "--host", "127.0.0.1"], options.port or free_port()) as server:
        wait_until(lambda: server.call("/v1/models")["data"], f"{name} to find the engines")
        time.sleep(3)  # Every engine should have joined, and a tokenizer may be loading.
        yield server.url


def run(options):
    names = ["direct"] * (len(options.engine) == 1) + [_OURS]
    names += ["sglang-router"] * bool(options.sglang_router)
    names += ["vllm-router"] * bool(options.vllm_router)
    for users in options.users:
        for name in names:
            if options.only and name not in options.only:
                continue
            with in_front(name, options) as url:
                figures = asyncio.run(measure(url, users, options))
            line = {"setup": options.setup, "users": users, "through": name}
            print(json.dumps(line | {k: round(v, 3) for k, v in figures.items()}), flush=True)


def chart(options):
    """Runs that are repeated count with their mean."""
    rates = defaultdict(list)
    for line in options.results.read_text().splitlines():
        result = json.loads(line) if line.startswith("{") else {}
        if result.get("setup") == options.setup:
            rates[result["users"], result["through"]].append(result["turns_a_second"])
    if not rates:
        sys.exit(f"{options.results} has no run with the setup {options.setup!r}.")
    ordered = sorted(rates, key=lambda run: (run[0], run[1] == _OURS))
    bars = {
        f"{users} agents, {name}": statistics.fmean(rates[users, name]) for users, name in ordered
    }
    title = f"Turns a second on {options.setup} (higher is better)"
    options.image.write_text(bar_chart(title, bars, "{:.2f}".format, highlight=list(bars)[-1]))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    runner = commands.add_parser("run", help="print one JSON line for each run")
    runner.set_defaults(command=run)
    runner.add_argument("--engine", action="append", required=True, help="a URL; repeat it")
    runner.add_argument("--users", type=int, nargs="+", required=True)
    runner.add_argument("--seconds", type=float, default=180)
    runner.add_argument("--scale", type=float, default=1, help="try 100 on a GPU")
    runner.add_argument("--output-tokens", type=int, default=2, help="try 300 on a GPU")
    runner.add_argument("--seed", type=int, default=0, help="for the lengths and pauses")
    runner.add_argument("--port", type=int, help="for the routers; default: a free one")
    runner.add_argument("--sglang-router", metavar="COMMAND", help="its path, to run it too")
    runner.add_argument("--vllm-router", metavar="COMMAND", help="its path, to run it too")
    runner.add_argument("--only", action="append", metavar="NAME", help="`direct`, or a router")
    drawer = commands.add_parser("chart", help="draw one setup's turns a second")
    drawer.set_defaults(command=chart)
    drawer.add_argument("results", type=Path)
    drawer.add_argument("image", type=Path)
    for command in (runner, drawer):
        command.add_argument("--setup", default="one vLLM", help="names the engines in the results")
    options = parser.parse_args()
    options.command(options)


if __name__ == "__main__":
    main()
