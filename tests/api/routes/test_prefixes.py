import asyncio

import pytest

from api.commands.demo.engine import tokens_of
from router.simulation.cache import PrefixCache
from tests.support.engines import CHAT, COMPLETIONS, answer, hang, without_events, words
from tests.support.events import cleared
from tests.support.router import eventually, until_passes

PREFIX = {"id": "rules", "model": "demo", "prompt": words(100), "copies": 2}


async def until_held_by(router, count):
    async def check():
        holders = (await router.ok("GET", "/v1/prefixes/rules"))["workers"]
        assert len(holders) == count
        return holders

    return await eventually(check)


def warmings(*workers):
    return [seen for worker in workers for seen in worker.sent_to(COMPLETIONS)]


async def test_a_prefix_is_kept_on_so_many_workers_through_a_cache_reset(
    start_router, start_worker
):
    workers = {worker.id: worker for worker in [await start_worker() for _ in range(3)]}
    router = await start_router(*workers.values())
    assert [(await router.post("/v1/prefixes", PREFIX)).status for _ in range(2)] == [201, 409]
    holder = workers[(await until_held_by(router, 2))[0]]
    assert [seen.json["max_tokens"] for seen in warmings(*workers.values())] == [1, 1]

    holder.engine.cache = PrefixCache(holder.engine.cache.capacity)
    holder.engine.publisher.publish([cleared()])
    await eventually(lambda: len(warmings(*workers.values())) == 3)
    await until_held_by(router, 2)
    assert (
        b"w99"
        not in (await router.get("/v1/prefixes")).body + (await router.get("/dashboard/data")).body
    )

    assert [(await router.call("DELETE", "/v1/prefixes/rules")).status for _ in range(2)] == [
        204,
        404,
    ]


async def test_a_new_worker_is_warmed_before_it_takes_traffic(start_router, start_worker):
    router = await start_router(first := await start_worker())
    await router.ok("POST", "/v1/prefixes", PREFIX)
    await until_held_by(router, 1)
    go_on, newcomer = asyncio.Event(), await start_worker()

    async def slowly(request):
        await go_on.wait()
        return await newcomer.generate(request)

    newcomer.routes[COMPLETIONS] = slowly
    assert (await router.ok("POST", "/v1/workers", {"url": newcomer.url}))["state"] == "warming"
    assert {(await router.chat(f"hi {n}")).worker for n in range(4)} == {first.id}
    go_on.set()
    await router.until_state(newcomer.id, "ready")
    assert (await router.route(tokens_of(PREFIX), "demo", exclude=[first.id]))[
        "overlap_tokens"
    ] == 96


async def test_warming_yields_to_real_traffic(start_router, start_worker):
    busy, idle = await start_worker(routes={CHAT: hang}), await start_worker()
    router = await start_router(busy, idle)
    await router.route(range(400_000), "demo", reserve=True, exclude=[idle.id])
    await router.ok("POST", "/v1/prefixes", PREFIX)
    await router.ok("POST", "/v1/prefixes", PREFIX | {"id": "later", "prompt": words(100, "x")})
    await eventually(lambda: len(warmings(idle)) == 2)
    assert warmings(busy) == []


async def test_an_engine_without_events_is_warmed_and_a_failure_is_shown(
    start_router, start_worker
):
    quiet = await start_worker(routes=without_events("llamacpp"))
    broken = await start_worker(
        routes=without_events("llamacpp") | {COMPLETIONS: answer(status=400)}
    )
    router = await start_router(quiet, broken)
    await router.ok("POST", "/v1/prefixes", PREFIX)
    assert await until_held_by(router, 1) == [quiet.id]

    async def shows_failure():
        assert "answered 400" in str((await router.ok("GET", "/v1/prefixes/rules"))["problems"])

    await until_passes(shows_failure)


async def test_one_replica_warms_and_the_prefix_outlives_it(
    start_router, start_worker, redis_server
):
    workers = [await start_worker() for _ in range(3)]
    replicas = [await start_router(*workers, redis_url=redis_server.url) for _ in range(2)]
    await replicas[1].ok("POST", "/v1/prefixes", PREFIX)
    for replica in replicas:
        await until_held_by(replica, 2)
    assert [await replica.metric("warmings_total") for replica in replicas] == [2, 0]
    for replica in replicas:
        await replica.stop()
    await until_held_by(await start_router(*workers, redis_url=redis_server.url), 2)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"model": "other"}, 404),
        ({"copies": 0}, 400),
        ({"prompt": None}, 400),
        ({"token_ids": [1]}, 400),
        ({"prompt": "\ud800"}, 400),
        ({"prompt": None, "messages": [{"content": "\ud800"}]}, 400),
    ],
    ids=ascii,
)
async def test_a_bad_prefix_is_refused(router, change, status):
    await router.add("a", "demo")
    assert (await router.post("/v1/prefixes", PREFIX | change)).status == status
    assert await router.ok("GET", "/v1/prefixes") == {"prefixes": []}


@pytest.mark.slow
async def test_a_request_outlasts_a_warming_that_never_ends(start_router, start_worker):
    worker = await start_worker(routes={COMPLETIONS: hang})
    router = await start_router({"id": "a", "model": "demo", "draining": True})
    await router.ok("POST", "/v1/prefixes", PREFIX)
    assert (await router.ok("POST", "/v1/workers", {"url": worker.url}))["state"] == "warming"
    assert (await router.chat("hi")).status == 200


async def test_an_engine_without_events_is_warmed_again_when_it_comes_back(
    start_router, start_worker
):
    worker = await start_worker(routes=without_events("llamacpp"))
    router = await start_router(worker, prefix_refresh_seconds=200)
    await router.ok("POST", "/v1/prefixes", PREFIX)
    await until_held_by(router, 1)
    worker.routes["/health"] = answer(status=503)
    await router.until_state(worker.id, "unhealthy")
    del worker.routes["/health"]
    await router.until_state(worker.id, "ready")
    assert len(warmings(worker)) == 2
