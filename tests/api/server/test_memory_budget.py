"""One budget covers bodies, held requests and reservations, and all of it comes back."""

import asyncio

import pytest

from router.scheduling.memory import default_budget_bytes
from tests.support.engines import CHAT, hang, stream_for_ever
from tests.support.router import eventually

BUDGET = 4 << 20


def chat(size):
    messages = [{"role": "user", "content": "Hello"}]
    return {"model": "demo", "stream": True, "messages": messages, "padding": "a" * size}


@pytest.fixture
async def open_chat(cleanup):
    """Starts a chat in the background, and ends it with the test."""

    def start(router, size):
        task = asyncio.create_task(router.post(CHAT, chat(size)))
        cleanup.push_async_callback(asyncio.gather, task, return_exceptions=True)
        cleanup.callback(task.cancel)
        return task

    return start


async def test_past_the_budget_large_requests_get_429_and_small_ones_pass(
    start_router, start_worker, open_chat
):
    worker = await start_worker(routes={CHAT: hang})
    router = await start_router(worker, memory_budget_bytes=BUDGET)
    chats = [open_chat(router, 300_000) for _ in range(20)]
    done, _ = await asyncio.wait(chats, timeout=30, return_when=asyncio.FIRST_COMPLETED)
    reply = done.pop().result()
    assert (reply.status, reply.json["error"]["code"]) == (429, "memory_full")
    assert reply.headers["retry-after"]
    await eventually(lambda: worker.in_flight)
    assert 300_000 < await router.metric("memory_used_bytes") <= BUDGET
    assert await router.metric("router_problem", code="memory_full") == 1
    assert (await router.post("/v1/overlap", {"model": "demo", "token_ids": [1]})).status == 200
    for task in chats:
        task.cancel()
    await router.until(lambda: router.metric("memory_used_bytes"), 0)


async def test_a_body_is_dropped_once_its_reply_has_begun(start_router, start_worker, open_chat):
    worker = await start_worker(routes={CHAT: stream_for_ever})
    router = await start_router(worker, memory_budget_bytes=BUDGET, hold=False)

    async def is_dropped():
        return await router.metric("memory_used_bytes") < 500_000

    for count in range(1, 9):
        open_chat(router, 600_000)
        await eventually(lambda count=count: worker.in_flight == count)
        await eventually(is_dropped)


async def test_a_body_of_unknown_length_is_charged_as_it_comes(start_router):
    router = await start_router(memory_budget_bytes=BUDGET)

    async def pieces():
        for _ in range(80):
            yield b" " * (64 << 10)

    reply = await router.post("/v1/route", pieces())
    assert (reply.status, "memory_budget_bytes" in reply.message) == (413, True)
    assert await router.metric("memory_used_bytes") == 0


async def test_reservations_fill_the_budget_and_can_still_be_released(start_router):
    router = await start_router(memory_budget_bytes=1 << 20)
    await router.add("a")
    question = {"model": "m", "token_ids": [1] * 8000, "reserve": True}
    ids = []
    while (reply := await router.post("/v1/route", question)).status == 200:
        ids.append(reply.json["reservation"])
        assert len(ids) < 500
    assert (reply.status, reply.json["error"]["code"]) == (429, "memory_full")
    assert len(ids) > 1_048_576 // 32_000  # More than would fit with their prompts.
    for id in ids:
        await router.ok("POST", f"/v1/reservations/{id}/first-token")
        await router.ok("DELETE", f"/v1/reservations/{id}")
    assert await router.metric("memory_used_bytes") == 0


@pytest.mark.parametrize(("gib", "mib"), [(1, 256), (2, 512), (4, 512), (16, 2048)])
def test_the_default_budget_follows_the_memory_limit(gib, mib):
    assert default_budget_bytes(gib << 30) == mib << 20
