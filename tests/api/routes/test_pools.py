import hashlib

from aiohttp import web

from tests.support.events import removed, stored
from tests.support.router import free_port, until_passes

PROMPT = list(range(100))
HASHES = [hashlib.sha256(bytes([n])).digest() for n in range(6)]


async def start_master(start_worker, holds):
    async def query(request):
        keys = request.query["keys"].split(",")
        return web.json_response({"data": {key: {"ok": holds(key)} for key in keys}})

    return (await start_worker(routes={"/batch_query_keys": query})).url


async def test_a_pool_helps_every_attached_worker_as_far_as_all_ranks_hold_it(router, start_worker):
    master = await start_master(
        start_worker, lambda key: not ("rank:1@pp" in key and key.endswith(HASHES[4].hex()))
    )
    for id in ("a", "b"):
        await router.add(id, pool={"master": master, "model": "weights", "tp_size": 2})
    await router.add("apart")
    await router.push("a", stored(HASHES, PROMPT[:96]), removed(HASHES[1:]))

    async def check():
        workers = (await router.ok("POST", "/v1/overlap", {"model": "m", "token_ids": PROMPT}))[
            "workers"
        ]
        assert {id: (w["tiers"], w.get("pool_load_tokens")) for id, w in workers.items()} == {
            "a": ({"gpu": 16, "pool": 64}, 48),
            "b": ({"gpu": 0, "pool": 64}, 64),
            "apart": ({"gpu": 0}, None),
        }

    await until_passes(check)
    answered = await router.route(PROMPT, explain=True)
    assert [candidate["worker"] for candidate in answered["candidates"]] == ["a", "b", "apart"]
    assert (answered["reason"], answered["overlap_tokens"]) == ("pool_hit", 64)


async def test_a_master_that_is_down_is_a_problem_and_fails_no_request(router):
    await router.add("a", pool={"master": f"http://127.0.0.1:{free_port()}", "model": "weights"})
    await router.push("a", stored(HASHES, PROMPT[:96]))
    assert (await router.route(PROMPT))["overlap_tokens"] == 96
    await router.until_problem("a", "pool_unreachable")
