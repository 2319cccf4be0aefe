import asyncio
import json
import tracemalloc

import pytest

from api.commands.status import print_status
from tests.support.engines import COMPLETIONS
from tests.support.events import cleared, stored_prompt

SESSION = list(range(100_000))


def cold(number, tokens=100_000):
    return [100_000 + number] * tokens


async def reserve(router, tokens, model="m"):
    body = {"model": model, "token_ids": tokens, "reserve": True, "wait": True}
    return await router.post("/v1/route", body)


async def release(router, reply):
    await router.ok("DELETE", f"/v1/reservations/{reply.json['reservation']}")


async def until_held(router, count):
    await router.until(lambda: router.metric("held_requests"), count)


@pytest.fixture
async def full(start_router):
    """A router whose one worker has a returning session in flight, in over half of its cache."""
    router = await start_router()
    await router.add("a", capacity_tokens=150_000)
    for _ in range(5):
        await release(router, await reserve(router, SESSION))
    await router.push("a", stored_prompt(SESSION), cleared())  # The session loses its blocks.
    await release(router, await reserve(router, SESSION))
    await router.push("a", stored_prompt(SESSION))
    running = await reserve(router, SESSION)
    await router.ok("POST", f"/v1/reservations/{running.json['reservation']}/first-token")
    return router, running


async def test_a_cold_question_waits_and_the_router_says_why(full, capsys):
    router, running = full
    waiting = asyncio.create_task(reserve(router, cold(1, 200_000)))
    await router.until(lambda: router.metric("caches_oversubscribed", model="m"), 1)
    assert await router.metric("cold_requests", model="m") == 1
    assert await router.metric("saturation", model="m") > 1
    await print_status(router.url, None)
    assert "a CPU tier of about" in capsys.readouterr().out
    assert "held_seconds" not in running.json
    await release(router, running)
    assert (await waiting).json["held_seconds"] > 0


async def test_a_caller_that_leaves_gives_up_its_place(full):
    router, running = full
    waiting = asyncio.create_task(reserve(router, cold(1, 200_000)))
    await until_held(router, 1)
    waiting.cancel()
    await until_held(router, 0)
    await release(router, running)
    assert await router.metric("active_requests", worker="a") == 0


async def test_a_wait_ends_in_a_429(start_router):
    router = await start_router(max_wait_seconds=0.1)
    await router.add("a")
    await router.back_up(cold(1))
    refusal = await reserve(router, cold(2))
    assert refusal.status == 429 and refusal.headers["retry-after"] in ("1", "2")


async def test_a_waiting_question_keeps_no_more_than_it_is_charged(router):
    await router.add("a")
    await router.back_up(cold(1, 500_000))
    image = {"type": "image_url", "image_url": {"url": "A" * (8 << 20)}}
    chat = {"model": "m", "messages": [{"role": "user", "content": [image]}]}
    body = json.dumps(chat | {"reserve": True, "wait": True}).encode()
    tracemalloc.start()
    try:
        waiting = asyncio.create_task(router.post("/v1/route", body))
        await until_held(router, 1)
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept_bytes < await router.metric("memory_used_bytes") + (4 << 20)
    waiting.cancel()


async def test_wait_needs_reserve(router):
    await router.add("a")
    reply = await router.post("/v1/route", {"model": "m", "token_ids": [1], "wait": True})
    assert (reply.status, "reserve" in reply.json["error"]["message"]) == (400, True)


async def test_a_held_reply_says_how_long_it_was_held(start_router, start_worker):
    router = await start_router(await start_worker())
    body = {"model": "demo", "prompt": [1, 2, 3]}
    blocking = await router.back_up(cold(1), "demo")
    waiting = asyncio.create_task(router.post(COMPLETIONS, body))
    await until_held(router, 1)
    await router.ok("DELETE", blocking)
    assert float((await waiting).headers["x-kvrouter-held-seconds"]) >= 0
    assert "x-kvrouter-held-seconds" not in (await router.post(COMPLETIONS, body)).headers
