"""The demo's worker, with a record of what it was sent and any route open to replacement."""

import asyncio
import json
from contextlib import AsyncExitStack
from typing import NamedTuple

from aiohttp import web

from api.commands.demo.worker import Build, SimulatedWorker
from router.membership.salt_check import TRIAL_ID_PREFIX

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SSE = {"content-type": "text/event-stream"}


def words(count, seed="w"):
    """So many tokens, to a worker that counts one a word."""
    return " ".join(f"{seed}{n}" for n in range(count))


def answer(body=None, status=200, **options):
    async def handler(request):
        return web.json_response(body or {}, status=status, **options)

    return handler


async def hang(request):
    await asyncio.Event().wait()


async def open_stream(request):
    response = web.StreamResponse(headers=SSE)
    await response.prepare(request)
    await response.write(b'data: {"choices":[]}\n\n')
    return response


def ending_when(go_on, last=b"data: [DONE]\n\n"):
    async def handler(request):
        response = await open_stream(request)
        await go_on.wait()
        await response.write_eof(last)
        return response

    return handler


async def stream_for_ever(request):
    await open_stream(request)
    await hang(request)


async def hang_up(request):
    request.transport.abort()
    await hang(request)


class Seen(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Worker(SimulatedWorker):
    """The router's own trials of the salt stand apart, in `trials` and `trial_routes`."""

    def __init__(
        self, context, model="demo", key=None, routes=None, trial_routes=None, peers=None, **build
    ):
        super().__init__(context, Build(**build), peers)
        self.model, self.key, self.routes = model, key, dict(routes or {})
        self.seen, self.in_flight = [], 0
        self.trials, self.trial_routes = [], dict(trial_routes or {})
        self._stack = AsyncExitStack()

        @web.middleware
        async def intercept(request, handler):
            return await self._intercept(request, handler)

        self.app.middlewares.append(intercept)

    @property
    def id(self):
        return self.url.removeprefix("http://")

    def sent_to(self, path):
        return [seen for seen in self.seen if seen.path == path]

    async def start(self, port=0):
        await self._stack.enter_async_context(self.running(port))
        return self

    async def stop(self):
        await self._stack.aclose()

    async def _intercept(self, request, handler):
        seen = Seen(request.path, request.headers, await request.read())
        if request.headers.get("x-request-id", "").startswith(TRIAL_ID_PREFIX):
            self.trials.append(seen)
            return await self.trial_routes.get(request.path, handler)(request)
        self.seen.append(seen)
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        counted = request.method == "POST" and request.path.startswith("/v1/")
        self.in_flight += counted
        try:
            return await self.routes.get(request.path, handler)(request)
        finally:
            self.in_flight -= counted


def without_events(owner="vllm", model="demo"):
    """Routes for an engine that names no event socket."""
    card = {"id": model, "owned_by": owner}
    return {"/v1/models": answer({"data": [card]}), "/kv_event_sources": answer(status=404)}
