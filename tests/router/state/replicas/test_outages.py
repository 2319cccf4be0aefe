"""Redis emptied, killed or frozen at awkward moments."""

import asyncio

import pytest

from tests.support.events import batch, removed_prompt, stored_prompt
from tests.support.router import eventually

PROMPT = list(range(70_000, 70_100))
OTHER = list(range(500, 600))


@pytest.fixture
def start_replica(start_router, redis_server):
    return lambda *workers: start_router(*workers, redis_url=redis_server.url, snapshot_seconds=600)


async def until_overlap(routers, tokens, expected):
    for router in routers:
        await router.until(lambda router=router: router.overlap(tokens), {"a": expected})


async def test_a_replica_that_joins_an_emptied_redis_gets_what_was_pushed(
    start_replica, redis_server
):
    first = await start_replica({"id": "a", "model": "m"})
    await first.push("a", stored_prompt(PROMPT[:64]), seq=0)
    redis_server.client.flushall()
    late = await start_replica({"id": "a", "model": "m"})
    await until_overlap([late], PROMPT, 64)
    await late.push("a", stored_prompt(PROMPT, start=4), seq=1)
    await until_overlap([first, late], PROMPT, 96)
    assert await late.problems("a") == {}


@pytest.mark.slow
@pytest.mark.parametrize("numbered", [True, False])
async def test_replicas_agree_although_redis_is_emptied_after_every_push(
    start_replica, redis_server, numbered
):
    routers = [await start_replica({"id": "a", "model": "m"}) for _ in range(3)]
    for turn in range(6):
        router, prompt = routers[turn % 3], range(1000 * turn, 1000 * turn + 100)
        await router.push("a", stored_prompt(prompt), **({"seq": turn} if numbered else {}))
        redis_server.client.flushall()
        await until_overlap(routers, prompt, 96)
    for turn in range(6):
        await until_overlap(routers, range(1000 * turn, 1000 * turn + 100), 96)


async def test_replicas_that_go_on_without_having_seen_a_removal_are_put_right(
    start_replica, redis_server
):
    routers = [await start_replica({"id": "a", "model": "m"}) for _ in range(3)]
    first, second, _ = routers
    await first.push("a", stored_prompt(PROMPT))
    await until_overlap(routers, PROMPT, 96)
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-publish")
    await first.push("a", *removed_prompt(PROMPT, start=4))
    redis_server.client.flushall()
    await second.push("a", stored_prompt(OTHER))
    redis_server.client.execute_command("ACL", "SETUSER", "default", "+publish")
    await until_overlap(routers, PROMPT, 64)
    await until_overlap(routers, OTHER, 96)


async def test_an_emptied_redis_gets_its_snapshots_back_at_once(start_replica, redis_server):
    router = await start_replica({"id": "a", "model": "m"})
    await router.push("a", stored_prompt(PROMPT))
    redis_server.client.flushall()
    await eventually(lambda: bool(redis_server.client.keys("*:snapshot:*")))


async def test_a_late_repeat_from_before_a_restart_changes_nothing(start_replica, start_router):
    routers = [await start_replica({"id": "a", "model": "m"}) for _ in range(2)]
    routers.append(alone := await start_router({"id": "a", "model": "m"}))
    for router in (routers[0], alone):
        await router.push("a", stored_prompt(PROMPT), seq=0, epoch="old")
        await router.push("a", stored_prompt(OTHER), seq=0, epoch="new")
    for router in routers:
        assert (await router.push("a", stored_prompt(PROMPT), seq=0, epoch="old"))["applied"] == 0
    for router in routers:
        assert (await router.overlap(PROMPT), await router.overlap(OTHER)) == ({"a": 0}, {"a": 96})


@pytest.mark.slow
async def test_a_release_made_while_redis_is_down_reaches_the_owner(start_replica, redis_server):
    first, second = [await start_replica({"id": "a", "model": "m"}) for _ in range(2)]
    id = (await first.route(PROMPT, reserve=True))["reservation"]
    await second.until(second.active, 1)
    redis_server.kill()
    await second.ok("DELETE", f"/v1/reservations/{id}")
    await second.until(lambda: second.metric("router_problem", code="redis_down"), 1)
    redis_server.start()
    await first.until(first.active, 0)


@pytest.mark.slow
async def test_what_a_frozen_redis_refused_is_refused_together_and_for_good(
    start_replica, redis_server
):
    router = await start_replica({"id": "a", "model": "m"})
    await router.push("a", stored_prompt(OTHER))
    calls = [("/v1/workers/a/events", batch(stored_prompt(PROMPT))) for _ in range(40)]
    calls += [("/v1/workers", {"id": f"w{n}", "model": "m"}) for n in range(40)]
    with redis_server.frozen():
        async with asyncio.timeout(30):  # waiting in turn would take 80 s
            replies = await asyncio.gather(*(router.post(*call) for call in calls))
    assert {reply.status for reply in replies} == {503}
    await eventually(lambda: router.push("a"))
    assert await router.overlap(PROMPT) == {"a": 0}


@pytest.mark.slow
async def test_a_start_waits_for_a_frozen_redis_once_and_not_once_a_worker(
    start_replica, redis_server
):
    with redis_server.frozen():
        router = await start_replica(*({"id": f"w{n}", "model": "m"} for n in range(40)))
        assert await router.metric("snapshots_total", outcome="restore_failed") == 1
