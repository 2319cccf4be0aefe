"""The proxy's CPU a request and a streamed chunk, beside vllm-router and sglang-router."""

import asyncio
import random
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import aiohttp
import msgspec

from benchmarks.backend import CHUNKS, MODEL
from benchmarks.decisions import KVROUTER
from benchmarks.processes import serving, wait_until

_CHAT = "/v1/chat/completions"
_JSON = {"content-type": "application/json"}
_BACKEND_PORTS, _FIRST_PORT = (8091, 8092), 8093
_STREAMS, _ROUNDS = 64, 7
_ENGLISH = " ".join(" ".join(topics.values()).split())


def chats(size_bytes, count=100):
    """Each a different passage of Python's own manual, in turns of up to 4 KB."""
    rng, turn = random.Random(size_bytes), min(size_bytes, 4096)
    starts = [rng.randrange(len(_ENGLISH) - size_bytes) for _ in range(count)]
    return [
        {
            "model": MODEL,
            "messages": [
                {"role": "assistant" if n % 2 else "user", "content": _ENGLISH[at : at + turn]}
                for n, at in enumerate(range(start, start + size_bytes, turn))
            ],
        }
        for start in starts
    ]


async def _stream(url):
    async def client(body):
        async with http.post(_CHAT, data=msgspec.json.encode(body), headers=_JSON) as response:
            assert (await response.read()).count(b"data: ") == CHUNKS + 1

    async with aiohttp.ClientSession(url, raise_for_status=True) as http:
        await asyncio.gather(*(client(body | {"stream": True}) for body in chats(200, _STREAMS)))


def _one_round(server, small, large):
    figures = {
        "small_us": server.load(_CHAT, small, seconds=2).cpu_us,
        "large_us": server.load(_CHAT, large, seconds=2).cpu_us,
    }
    before = server.cpu_seconds
    asyncio.run(_stream(server.url))
    per_stream = 1e6 * (server.cpu_seconds - before) / _STREAMS
    return figures | {"chunk_us": (per_stream - figures["small_us"]) / CHUNKS}


def _medians(servers):
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    small, large = chats(200), chats(32 << 10)
    for server in servers.values():
        wait_until(partial(server.call, _CHAT, small[0]), "a worker to join")
        server.load(_CHAT, small + large, seconds=5)  # tokenizers load, and caches fill
    rounds = [
        {name: _one_round(s, small, large) for name, s in servers.items()} for _ in range(_ROUNDS)
    ]
    return {
        name: {figure: statistics.median(r[name][figure] for r in rounds) for figure in figures}
        for name, figures in rounds[0].items()
    }


def measure(peer_python):
    urls = [f"http://127.0.0.1:{port}" for port in _BACKEND_PORTS]
    commands = {"kvrouter": [*KVROUTER, *(part for url in urls for part in ("--worker", url))]}
    if peer_python:
        flags = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--log-level", "error"]
        flags += ["--policy", "cache_aware", "--worker-urls", *urls]
        commands["vllm-router"] = [Path(peer_python).with_name("vllm-router"), *flags]
        flags += ["--prometheus-port", "29001"]
        commands["sglang-router"] = [peer_python, "-m", "sglang_router.launch_router", *flags]
    root = str(Path(__file__).parents[1])
    with ExitStack() as stack:
        for port in _BACKEND_PORTS:
            stack.enter_context(
                serving([sys.executable, "-m", "benchmarks.backend"], port, PYTHONPATH=root)
            )
        servers = {
            name: stack.enter_context(serving(command, port))
            for port, (name, command) in enumerate(commands.items(), _FIRST_PORT)
        }
        results = _medians(servers)
        _check_tokenized_locally(servers["kvrouter"].call("/metrics"))
    return results


def _check_tokenized_locally(metrics):
    lines = (
        line.split() for line in metrics.splitlines() if line.startswith("kvrouter_tokenizations")
    )
    counts = {name: float(count) for name, count in lines}
    if sum(n for name, n in counts.items() if '"local"' in name) < 0.8 * sum(counts.values()):
        raise SystemExit(
            f"kvrouter did not tokenize locally, so the figure would flatter it: {counts}"
        )
