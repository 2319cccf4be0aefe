import asyncio

from tests.support.engines import COMPLETIONS, answer, hang
from tests.support.router import eventually

LONG = 400_000  # tokens: by the router's first guess, over a minute of prefill


def ask(router, length, first=0):
    body = {"model": "demo", "prompt": list(range(first, first + length)), "stream": True}
    return asyncio.create_task(router.post(COMPLETIONS, body))


async def backed_up(start_router, start_worker, **settings):
    worker = await start_worker(routes={COMPLETIONS: hang})
    router = await start_router(worker, **settings)
    blocker = ask(router, LONG)
    await eventually(lambda: worker.in_flight == 1)
    worker.routes[COMPLETIONS] = answer()
    return router, worker, blocker


async def test_held_requests_go_shortest_first(start_router, start_worker):
    router, worker, blocker = await backed_up(start_router, start_worker)
    held = []
    for length in (100_000, 50):
        held.append(ask(router, length, first=length))
        await router.until(lambda: router.metric("held_requests"), len(held))
    blocker.cancel()
    assert [reply.status for reply in await asyncio.gather(*held)] == [200, 200]
    assert [len(seen.json["prompt"]) for seen in worker.sent_to(COMPLETIONS)] == [LONG, 50, 100_000]


async def test_a_full_queue_and_a_long_wait_are_refused(start_router, start_worker):
    router, _, blocker = await backed_up(start_router, start_worker, max_held=1, max_wait_seconds=1)
    replies = await asyncio.gather(ask(router, 50, 1), ask(router, 50, 2))
    waits = {r.json["error"]["code"]: int(r.headers["retry-after"]) for r in replies}
    assert {r.status for r in replies} == {429}
    assert 1 <= waits["queue_timeout"] <= 2 and 10 <= waits["queue_full"] <= 20
    blocker.cancel()


async def test_a_client_that_leaves_while_held_reaches_no_worker(start_router, start_worker):
    router, worker, blocker = await backed_up(start_router, start_worker)
    held = ask(router, 50, 1)
    await router.until(lambda: router.metric("held_requests"), 1)
    held.cancel()
    await router.until(lambda: router.metric("held_requests"), 0)
    blocker.cancel()
    await router.until(router.active, 0)
    assert len(worker.sent_to(COMPLETIONS)) == 1


async def test_holding_can_be_switched_off(start_router, start_worker):
    router, _, blocker = await backed_up(start_router, start_worker, hold=False)
    assert (await ask(router, 50, 1)).status == 200
    blocker.cancel()
