"""A router as its users meet it: over HTTP, in this process or in one of its own."""

import asyncio
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import time
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.support.events import batch
from tests.support.tools import ROOT

COMMAND = [sys.executable, "-m", "api"]
PATIENCE_SECONDS = 30


async def eventually(condition, seconds=PATIENCE_SECONDS):
    """Retry until `condition` returns something true, and give that back. None is false."""

    async def is_true():
        result = await _called(condition)
        assert result, f"the condition stayed {result!r} (one that asserts needs `until_passes`)"
        return result

    return await until_passes(is_true, seconds)


async def until_passes(assertions, seconds=PATIENCE_SECONDS):
    """Retry until `assertions` raises no AssertionError, and give back what it returns."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = await _called(assertions)
            if result is False:
                raise TypeError("a condition needs `eventually`")
            return result
        except (AssertionError, aiohttp.ClientError):
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.02)


async def _called(function):
    result = function()
    return await result if inspect.isawaitable(result) else result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def clean_environment(**variables):
    return {k: v for k, v in os.environ.items() if not k.startswith("KVROUTER_")} | variables


async def run_command(*arguments, **variables):
    """Return the exit code, and all that was printed."""
    process = await asyncio.create_subprocess_exec(
        *COMMAND,
        *map(str, arguments),
        cwd=ROOT,
        env=clean_environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        async with asyncio.timeout(4 * PATIENCE_SECONDS):
            output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    return process.returncode, output.decode()


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def worker(self):
        return self.headers["x-kvrouter-worker"]

    @property
    def overlap(self):
        return int(self.headers["x-kvrouter-overlap-tokens"])

    @property
    def message(self):
        assert set(self.json["error"]) == {"message", "type", "code"}
        return self.json["error"]["message"]


class Client:
    def __init__(self, url, key=None):
        self.url, self.key = url, key
        self.http = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))

    async def call(self, method, path, body=None, headers=None, *, key=...):
        key = self.key if key is ... else key
        headers = ({"authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        sent = {"json": body} if isinstance(body, dict | list) else {"data": body}
        async with self.http.request(method, path, headers=headers, **sent) as response:
            return Reply(response.status, response.headers, await response.read())

    async def get(self, path, **options):
        return await self.call("GET", path, **options)

    async def post(self, path, body=None, headers=None, **options):
        return await self.call("POST", path, body, headers, **options)

    async def ok(self, method, path, body=None):
        reply = await self.call(method, path, body)
        assert reply.status < 300, reply.body
        return reply.json if reply.body else {}

    async def ready(self):
        await eventually(lambda: self.ok("GET", "/readyz"))
        return self

    async def add(self, id, model="m", **fields):
        return await self.ok("POST", "/v1/workers", {"id": id, "model": model, **fields})

    async def worker(self, id):
        return await self.ok("GET", f"/v1/workers/{id}")

    async def workers(self):
        return {w["id"]: w for w in (await self.ok("GET", "/v1/workers"))["workers"]}

    async def problems(self, id):
        return {p["code"]: p["message"] for p in (await self.worker(id))["problems"]}

    async def push(self, id, *events, rank=0, **query):
        path = f"/v1/workers/{id}/events?" + "&".join(f"{k}={v}" for k, v in query.items())
        return await self.ok("POST", path, batch(*events, rank=rank))

    async def route(self, tokens, model="m", **fields):
        return await self.ok(
            "POST", "/v1/route", {"model": model, "token_ids": list(tokens), **fields}
        )

    async def back_up(self, tokens, model="m"):
        """Leave a long prefill open, as a caller that has shown that it reports first tokens."""
        path = f"/v1/reservations/{(await self.route([1], model, reserve=True))['reservation']}"
        await self.ok("POST", f"{path}/first-token")
        await self.ok("DELETE", path)
        return f"/v1/reservations/{(await self.route(tokens, model, reserve=True))['reservation']}"

    async def overlap(self, tokens, model="m", **fields):
        body = {"model": model, "token_ids": list(tokens), **fields}
        return {
            id: w["tokens"]
            for id, w in (await self.ok("POST", "/v1/overlap", body))["workers"].items()
        }

    async def chat(self, content, model="demo", **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return await self.post(
            "/v1/chat/completions", {"model": model, "messages": messages, **fields}
        )

    async def active(self):
        return sum(worker["active_requests"] for worker in (await self.workers()).values())

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.get("/metrics")).body.decode())
        samples = [s for family in families for s in family.samples if s.name == f"kvrouter_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    async def until(self, read, expected):
        async def check():
            assert await read() == expected

        await until_passes(check)

    async def until_problem(self, id, code):
        async def check():
            problems = await self.problems(id)
            assert code in problems
            return problems[code]

        return await until_passes(check)

    async def until_applied(self, id, seq, rank=0):
        async def read():
            return (await self.worker(id))["ranks"].get(str(rank), {}).get("last_seq")

        await self.until(read, seq)

    async def until_state(self, id, state):
        async def read():
            return (await self.worker(id))["state"]

        await self.until(read, state)


class Process(Client):
    def __init__(self, log, *flags, key=None, **variables):
        self.port, self.log, self.flags, self.variables = free_port(), log, flags, variables
        super().__init__(f"http://127.0.0.1:{self.port}", key)
        self.process = None

    async def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", "--port", str(self.port), *map(str, self.flags)],
                cwd=ROOT,
                env=clean_environment(**self.variables),
                stderr=log,
            )
        return await self.ready()

    async def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        await eventually(lambda: self.process.poll() is not None)
        return self.process.returncode

    async def kill(self):
        await self.stop(signal.SIGKILL)
