"""A conversation returns to its worker, whatever happens to its tokens."""

import asyncio
import random

import pytest
from aiohttp import web

from api.commands.demo.engine import tokens_of
from tests.support.engines import CHAT, answer, words
from tests.support.router import eventually

SESSIONS = 8
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
SYSTEM = {"role": "system", "content": words(300, "shared")}


@pytest.fixture
async def workers(start_worker):
    return [await start_worker() for _ in range(3)]


def serve(workers, path, handler):
    for worker in workers:
        worker.routes[path] = handler


async def shifted_tokens(request):
    """As many tokens as the engine's, but right only in the blocks that all sessions share."""
    tokens = tokens_of(await request.json())
    return web.json_response({"tokens": tokens[:288] + [token + 1 for token in tokens[288:]]})


async def too_many_tokens(request):
    return web.json_response({"tokens": [7] * 5 + tokens_of(await request.json())})


async def play(router, turn, last=None):
    """One turn of every session, in an order of its own. Return each session's worker."""
    homes = {}
    for session in random.Random(turn).sample(range(SESSIONS), SESSIONS):
        messages = [SYSTEM, {"role": "user", "content": words(200, f"s{session}-")}]
        for number in range(turn):
            messages.append({"role": "assistant", "content": words(9, f"a{number}-")})
            messages.append({"role": "user", "content": words(20, f"u{number}-")})
        if last:
            messages[-1] = {"role": "user", "content": last}
        homes[session] = (await router.chat(messages)).worker
    return homes


async def spread_out(router):
    """Play the first turns with the shared system prompt on every worker, so that they differ."""
    for worker in await router.workers():
        url = (await router.worker(worker))["url"]
        body = {"model": "demo", "messages": [SYSTEM]}
        async with router.http.post(url + CHAT, json=body) as response:
            assert response.status == 200
        await router.until_applied(worker, 0)
    homes = await play(router, 0)
    assert len(set(homes.values())) > 1
    return homes


async def test_when_replies_show_the_tokens_to_be_wrong(start_router, workers):
    serve(workers, "/tokenize", too_many_tokens)
    router = await start_router(*workers, prediction_seconds=0)
    homes = await play(router, 0)
    assert [await play(router, 1), await play(router, 2)] == [homes, homes]


async def test_when_only_the_lack_of_events_shows_the_tokens_to_be_wrong(start_router, workers):
    def without_usage(worker):
        async def handler(request):
            await worker.generate(request)
            return web.json_response({})

        return handler

    for worker in workers:
        worker.routes |= {"/tokenize": shifted_tokens, CHAT: without_usage(worker)}
    router = await start_router(*workers, prediction_seconds=0)
    homes = await spread_out(router)

    async def expected_home(session):
        messages = [SYSTEM, {"role": "user", "content": words(200, f"s{session}-")}]
        messages += [{"role": "assistant", "content": "a"}, {"role": "user", "content": "u"}]
        body = {"model": "demo", "messages": messages, "explain": True}
        route = await router.ok("POST", "/v1/route", body)
        return route["worker"] if route["overlap_tokens"] > 400 else None

    async def expected_homes():
        return {session: await expected_home(session) for session in homes}

    await asyncio.sleep(1)  # Until they expire, the first turns' predictions also lead home.
    await router.until(expected_homes, homes)
    assert await play(router, 1) == homes


async def test_when_the_source_of_tokens_fails_and_comes_back(start_router, workers):
    router = await start_router(*workers)
    homes = await spread_out(router)
    serve(workers, "/tokenize", answer(status=400))
    assert await play(router, 1) == homes
    for worker in workers:
        del worker.routes["/tokenize"]
    assert await play(router, 2) == homes
    assert await router.metric("tokenizations_total", source="text") == SESSIONS


async def test_when_an_image_joins(start_router, workers):
    router = await start_router(*workers)
    homes = await spread_out(router)
    serve(workers, CHAT, answer())
    assert await play(router, 1, last=[{"type": "text", "text": "see"}, IMAGE]) == homes


async def test_but_a_known_eviction_is_believed(start_router, start_worker):
    worker = await start_worker(capacity_blocks=40)
    router = await start_router(worker, prediction_seconds=0)
    first = [{"role": "user", "content": words(400, "first")}]
    await router.chat(first)
    await router.chat(words(630, "other"))
    later = [*first, {"role": "assistant", "content": "a"}, {"role": "user", "content": "u"}]

    async def is_cold():
        body = {"model": "demo", "messages": later, "explain": True}
        return (await router.ok("POST", "/v1/route", body))["overlap_tokens"] < 50

    await eventually(is_cold)
