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
    blocker = await router.back_up(range(200_000), "demo")
    served = []

    async def ask(key, priority):
        number = len(asks)
        tokens = [number] * TOKENS
        body = {"model": "demo", "priority": priority, "stream": True}
        if how == "proxy":
            await router.post(COMPLETIONS, body | {"prompt": tokens, "user": str(number)}, key=key)
            served[:] = [int(seen.json["user"]) for seen in worker.sent_to(COMPLETIONS)]
            return
        waiting = body | {"token_ids": tokens, "reserve": True, "wait": True}
        id = (await router.post("/v1/route", waiting, key=key)).json["reservation"]
        served.append(number)
        await router.call("POST", f"/v1/reservations/{id}/first-token", key=key)
        await router.call("DELETE", f"/v1/reservations/{id}", key=key)

    asks = []
    for key, priority in (("batch", -9), ("chat", 1), ("chat", None), ("chat", "-1")):
        asks.append(asyncio.create_task(ask(key, priority)))
        await router.until(lambda: router.metric("held_requests"), len(asks))
    assert await router.metric("tenant_held_requests", tenant="chat") == 3
    await router.ok("POST", f"{blocker}/first-token")
    await asyncio.gather(*asks)
    assert served == [4, 3, 2, 1]
