"""Questions that are answered straight from the HTTP parser, and those that only look like it."""

import asyncio
import json
import re

import pytest


def question(tokens, key="api"):
    body = json.dumps({"model": "m", "token_ids": tokens}).encode()
    head = f"POST /v1/route HTTP/1.1\r\nContent-Length: {len(body)}\r\nx-api-key: {key}\r\n\r\n"
    return head.encode() + body


@pytest.fixture
async def connect(start_router, cleanup):
    async def connect(**settings):
        router = await start_router(api_key="api", admin_key="admin", **settings)
        await router.add("a")
        reader, writer = await asyncio.open_connection("127.0.0.1", router.url.rpartition(":")[2])
        cleanup.callback(writer.close)

        async def ask(*pieces, replies=1):
            for piece in pieces:
                writer.write(piece)
                await router.get("/healthz")  # Each piece is then read by itself.
            answers = []
            for _ in range(replies):
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(re.search(rb"length: (\d+)", head)[1]))
                answers.append(json.loads(body).get("prompt_tokens") or int(head.split()[1]))
            return answers

        return ask, reader

    return connect


@pytest.mark.parametrize(
    ("pieces", "answers"),
    [
        ([question(list(range(150)))], [150]),
        ([question([1], key="bad")], [401]),
        ([question([-1])], [400]),
        ([question(list(range(500)))], [413]),
        ([question([1, 2])[:-3], question([1, 2])[-3:]], [2]),
        ([question([1, 2]) + question([1, 2, 3])], [2, 3]),
        ([question([1, 2]) + question([1, 2, 3])[:9], question([1, 2, 3])[9:]], [2, 3]),
    ],
    ids=["longer", "other key", "bad", "too large", "split", "pipelined", "both"],
)
async def test_each_question_is_judged_by_itself(connect, pieces, answers):
    ask, _ = await connect(max_body_bytes=1000)
    for _ in range(2):
        for _ in range(3):
            assert await ask(question([7])) == [1]
        assert await ask(*pieces, replies=len(answers)) == answers


@pytest.mark.slow
async def test_a_connection_is_kept_while_it_asks_and_closed_when_it_stops(connect):
    ask, reader = await connect(keep_alive_seconds=3)
    for _ in range(20):
        assert await ask(question([7])) == [1]
        await asyncio.sleep(0.2)
    assert await asyncio.wait_for(reader.read(), 30) == b""


async def test_a_refused_question_is_counted_once(start_router):
    router = await start_router(memory_budget_bytes=1 << 20)
    await router.add("a")
    asked = {"model": "m", "token_ids": [1], "reserve": True}
    refusals = 0
    while refusals < 10:
        refusals += (await router.post("/v1/route", asked)).status == 429
    assert await router.metric("memory_refusals_total") == 10
    assert await router.metric("requests_total", route="route", status="429") == 10
