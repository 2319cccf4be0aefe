"""Priorities, from the tenants' list and from bodies, as clients meet them."""

import asyncio

import pytest

from tests.support.engines import COMPLETIONS, answer

TENANTS = [{"name": "chat", "keys": ["chat"]}, {"name": "batch", "keys": ["batch"], "priority": 1}]
TOKENS = 20_000  # By the router's first guess, each prompt backs its worker up.


@pytest.mark.parametrize("how", ["proxy", "route"])
async def test_an_urgent_request_passes_the_held_ones(start_router, start_worker, how):
    worker = await start_worker(routes={COMPLETIONS: answer()})
    router = await start_router(worker, tenants=TENANTS, admin_key="admin")
    blocker = await router.route(range(200_000), "demo", reserve=True)
    served = []

    async def ask(key, priority):
        tokens = [len(asks)] * TOKENS
        body = {"model": "demo", "priority": priority, "stream": True}
        if how == "proxy":
            await router.post(COMPLETIONS, body | {"prompt": tokens}, key=key)
            served[:] = [seen.json["priority"] for seen in worker.sent_to(COMPLETIONS)]
            return
        waiting = body | {"token_ids": tokens, "reserve": True, "wait": True}
        id = (await router.post("/v1/route", waiting, key=key)).json["reservation"]
        served.append(priority)
        await router.call("DELETE", f"/v1/reservations/{id}", key=key)

    asks = []
    for key, priority in (("batch", -9), ("chat", 1), ("chat", None), ("chat", "-1")):
        asks.append(asyncio.create_task(ask(key, priority)))
        await router.until(lambda: router.metric("held_requests"), len(asks))
    assert await router.metric("tenant_held_requests", tenant="chat") == 3
    await router.ok("DELETE", f"/v1/reservations/{blocker['reservation']}")
    await asyncio.gather(*asks)
    assert served == ["-1", None, 1, -9]
