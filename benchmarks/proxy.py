"""The proxy's CPU a request and a streamed chunk, beside vllm-router and sglang-router."""

import asyncio
import random
import sys
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import aiohttp
import msgspec

from benchmarks.backend import CHUNKS, MODEL
from benchmarks.decisions import KVROUTER
from benchmarks.processes import serving, wait_until

_CHAT = "/v1/chat/completions"
_JSON = {"content-type": "application/json"}
_BACKEND_PORTS, _PORT = (8091, 8092), 8090
_STREAMS, _STREAM_ROUNDS = 64, 5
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
        for _ in range(_STREAM_ROUNDS):
            async with http.post(_CHAT, data=msgspec.json.encode(body), headers=_JSON) as response:
                assert (await response.read()).count(b"data: ") == CHUNKS + 1

    async with aiohttp.ClientSession(url, raise_for_status=True) as http:
        await asyncio.gather(*(client(body | {"stream": True}) for body in chats(200, _STREAMS)))


def _costs(server):
    small, large = chats(200), chats(32 << 10)
    wait_until(lambda: server.call(_CHAT, small[0]), "a worker to join")
    server.load(_CHAT, small + large, seconds=5)  # tokenizers load, and caches fill
    figures = {
        "small_us": server.load(_CHAT, small).cpu_us,
        "large_us": server.load(_CHAT, large).cpu_us,
    }
    before = server.cpu_seconds
    asyncio.run(_stream(server.url))
    per_stream = 1e6 * (server.cpu_seconds - before) / (_STREAMS * _STREAM_ROUNDS)
    return figures | {"chunk_us": (per_stream - figures["small_us"]) / CHUNKS}


def measure(peer_python):
    urls = [f"http://127.0.0.1:{port}" for port in _BACKEND_PORTS]
    commands = {"kvrouter": [*KVROUTER, *(part for url in urls for part in ("--worker", url))]}
    if peer_python:
        flags = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--log-level", "error"]
        flags += ["--policy", "cache_aware", "--worker-urls", *urls]
        commands["vllm-router"] = [Path(peer_python).with_name("vllm-router"), *flags]
        commands["sglang-router"] = [peer_python, "-m", "sglang_router.launch_router", *flags]
    results, root = {}, str(Path(__file__).parents[1])
    with ExitStack() as stack:
        for port in _BACKEND_PORTS:
            stack.enter_context(
                serving([sys.executable, "-m", "benchmarks.backend"], port, PYTHONPATH=root)
            )
        for name, command in commands.items():
            with serving(command, _PORT) as server:
                results[name] = _costs(server)
                if name == "kvrouter":
                    _check_tokenized_locally(server.call("/metrics"))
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
