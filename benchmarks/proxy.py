"""The proxy's CPU for a small chat, an agent's turn and a streamed token, beside Rust routers."""

import asyncio
import random
import re
import statistics
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import aiohttp
import msgspec
import uvloop

from benchmarks.backend import CHUNKS, MODEL
from benchmarks.decisions import KVROUTER
from benchmarks.processes import serving, wait_until

_CHAT = "/v1/chat/completions"
_JSON = {"content-type": "application/json"}
_BACKEND_PORTS, _FIRST_PORT = (8091, 8092), 8093
_STREAMS, _SESSIONS, _TURNS, _ROUNDS = 128, 8, 10, 3
_TURNS_A_SECOND = 20
_ENGLISH = " ".join(" ".join(topics.values()).split())
_SENT_AT = re.compile(rb'"content":"(\d+)"')


def chats(size_bytes, count=100, rng=None):
    """Each a different passage of Python's own manual, in messages of up to 2 KB."""
    rng = rng or random.Random(size_bytes)
    return [_chat(_passages(rng, size_bytes)) for _ in range(count)]


def _passages(rng, size_bytes):
    """A number opens each, so that no cache has seen it."""
    length = min(size_bytes, 2000)
    starts = [rng.randrange(len(_ENGLISH) - length) for _ in range(size_bytes // length)]
    return [f"{rng.getrandbits(32)} {_ENGLISH[at : at + length]}" for at in starts]


def _chat(texts):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"model": MODEL, "messages": messages}


def _agent_turns(rng):
    """For each turn, every session's body. A session has 400 KB, and grows by 4 KB a turn."""
    sessions = [_passages(rng, 382_000) for _ in range(_SESSIONS)]
    for _ in range(1 + 2 * _TURNS):
        yield [msgspec.json.encode(_chat(texts)) for texts in sessions]
        for texts in sessions:
            texts += _passages(rng, 4000)


async def _send_all(http, bodies, connections=8, pause=0.0):
    waiting = iter(bodies)

    async def client():
        for body in waiting:
            async with http.post(_CHAT, data=body) as response:
                await response.read()
            await asyncio.sleep(pause)

    await asyncio.gather(*(client() for _ in range(connections)))


async def _stream_delays(http, rng):
    """How long each token took from the engine to the client, in milliseconds."""
    delays = []

    async def client(body):
        async with http.post(_CHAT, data=msgspec.json.encode(body | {"stream": True})) as response:
            async for data in response.content.iter_any():
                now = time.monotonic_ns()
                delays.extend((now - int(at)) / 1e6 for at in _SENT_AT.findall(data))

    await asyncio.gather(*map(client, chats(200, _STREAMS, rng)))
    assert len(delays) > 0.99 * _STREAMS * CHUNKS, "tokens were lost"
    return delays


async def _one_round(server, seed):
    async def cpu_us(work):
        before = server.cpu_seconds
        result = await work
        return 1e6 * (server.cpu_seconds - before), result

    rng = random.Random(seed)
    small = [msgspec.json.encode(body) for body in chats(200, 2000, rng)]
    first, *later = _agent_turns(rng)
    counted = [body for turn in later[:_TURNS] for body in turn]
    beside_streams = [body for turn in later[_TURNS:] for body in turn][: 2 * _TURNS_A_SECOND]
    connector = aiohttp.TCPConnector(limit=0)
    options = {"connector": connector, "headers": _JSON, "raise_for_status": True}
    async with aiohttp.ClientSession(server.url, **options) as http:
        small_us = (await cpu_us(_send_all(http, small)))[0] / len(small)
        await _send_all(http, first)
        turns_us, _ = await cpu_us(_send_all(http, counted))
        streams_us, calm = await cpu_us(_stream_delays(http, rng))
        disturbed, _ = await asyncio.gather(
            _stream_delays(http, rng), _send_all(http, beside_streams, 1, 1 / _TURNS_A_SECOND)
        )
    return {
        "small_us": small_us,
        "agent_turn_us": turns_us / len(counted),
        "token_us": (streams_us / _STREAMS - small_us) / CHUNKS,
        "delay_p50_ms": statistics.median(calm),
        "delay_p99_ms": statistics.quantiles(calm, n=100)[-1],
        "beside_agents_p50_ms": statistics.median(disturbed),
        "beside_agents_p99_ms": statistics.quantiles(disturbed, n=100)[-1],
    }


def _medians(servers):
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    for server in servers.values():
        wait_until(partial(server.call, _CHAT, chats(200, 1)[0]), "a worker to join")
    _, *rounds = [  # In the first round tokenizers load and caches fill.
        {name: uvloop.run(_one_round(server, seed)) for name, server in servers.items()}
        for seed in range(1 + _ROUNDS)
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
