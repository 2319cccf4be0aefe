"""Responses and reservations belong to the tenant that made them, on every replica."""

import asyncio

import pytest

from tests.support.engines import answer

TENANTS = [{"name": "a", "keys": ["a"], "cache_salt": "secret"}, {"name": "b", "keys": ["b"]}]
RESPONSES = "/v1/responses"
STORED = f"{RESPONSES}/resp_1"


@pytest.fixture
async def worker(start_worker):
    paths = (RESPONSES, STORED, f"{STORED}/cancel")
    return await start_worker(routes=dict.fromkeys(paths, answer({"id": "resp_1"})))


@pytest.fixture
def start(start_router, worker):
    return lambda **more: start_router(
        worker, tenants=TENANTS, api_key="api", admin_key="admin", **more
    )


async def reach(router, key):
    follow_up = {"input": "And then?", "previous_response_id": "resp_1", "store": False}
    calls = [("POST", RESPONSES, follow_up), ("GET", STORED), ("POST", f"{STORED}/cancel")]
    replies = await asyncio.gather(
        *(router.call(*c, key=key) for c in [*calls, ("DELETE", STORED)])
    )
    return {reply.status for reply in replies}


@pytest.mark.parametrize("owner", ["a", "api"])
async def test_a_response_is_its_tenants_on_every_replica(start, redis_server, owner):
    first, second = [await start(redis_url=redis_server.url) for _ in range(2)]
    assert (await first.post(RESPONSES, {"input": "Hello"}, key=owner)).status == 200
    assert await reach(second, owner) == {200}
    await first.stop()
    later = await start(redis_url=redis_server.url)
    others = [reach(r, key) for r in (second, later) for key in {"a", "b", "api"} - {owner}]
    assert await asyncio.gather(*others) == [{404}] * 4
    assert await reach(later, owner) == {200}


async def test_a_response_whose_owner_is_forgotten_is_nobodys(start, worker):
    router = await start()
    assert await asyncio.gather(*(reach(router, key) for key in ("a", "api"))) == [{404}] * 2
    assert not [seen for seen in worker.seen if seen.path.startswith(RESPONSES)]


async def test_a_client_cannot_choose_its_responses_id(start):
    router = await start()
    reply = await router.post(RESPONSES, {"input": "x", "request_id": "resp_1"}, key="b")
    assert (reply.status, "x-request-id" in reply.message) == (403, True)


async def test_a_reservation_is_its_tenants_on_every_replica(start, redis_server):
    first, second = [await start(redis_url=redis_server.url) for _ in range(2)]
    question = {"model": "demo", "token_ids": [1, 2, 3], "reserve": True}
    id = (await first.post("/v1/route", question, key="a")).json["reservation"]
    path = f"/v1/reservations/{id}"
    await second.until(second.active, 1)
    for router in (first, second):
        for key in ("b", "api"):
            assert (await router.call("DELETE", path, key=key)).status == 404
            assert (await router.post(f"{path}/first-token", key=key)).status == 404
    assert await first.active() == 1
    assert (await second.call("DELETE", path, key="a")).status == 204
    await first.until(first.active, 0)
