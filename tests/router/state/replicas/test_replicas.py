import asyncio
import subprocess

import pytest

from indexer.kernel.packed import pack_tokens
from router.errors import CannotStart
from tests.support.engines import answer, without_events, words
from tests.support.events import removed_prompt, stored_prompt
from tests.support.redis_server import RedisServer
from tests.support.router import eventually, free_port, until_passes
from tests.support.tools import need

PROMPT = list(range(70_000, 70_100))


@pytest.fixture
def start_replica(start_router, redis_server):
    return lambda *workers, **settings: start_router(
        *workers, redis_url=redis_server.url, **settings
    )


@pytest.fixture
async def pair(start_replica):
    first, second = await start_replica(), await start_replica()
    await first.add("a")
    await second.worker("a")
    return first, second


async def until_ids(router, *ids):
    async def read():
        return sorted(await router.workers())

    await router.until(read, sorted(ids))


async def test_the_registry_is_shared(pair):
    first, second = pair
    assert (await second.post("/v1/workers", {"id": "a", "model": "m"})).status == 409
    await second.ok("PUT", "/v1/workers/a", {"draining": True})
    await first.until_state("a", "draining")
    await first.ok("DELETE", "/v1/workers/a")
    await until_ids(second)


async def test_of_two_racing_registrations_one_wins(pair):
    for id in "bcdef":
        replies = await asyncio.gather(
            *(r.post("/v1/workers", {"id": id, "model": "m"}) for r in pair)
        )
        assert sorted(reply.status for reply in replies) == [201, 409]


async def test_pushes_to_any_replica_reach_all_as_keys_only(pair, start_replica, redis_server):
    for block in range(6):
        event = stored_prompt(
            PROMPT[: 16 * block + 16], start=block, cache_salt=None if block else "tenant-secret"
        )
        assert (await pair[block % 2].push("a", event, seq=block))["applied"] == 1
    assert (await pair[0].push("a", event, seq=5))["applied"] == 0
    await pair[0].push("a", *removed_prompt(PROMPT, start=5), seq=6)
    late = await start_replica()
    assert await late.overlap(PROMPT, cache_salt="tenant-secret") == {"a": 80}
    for router in pair:
        await router.until_applied("a", 6)
        assert await router.overlap(PROMPT, cache_salt="tenant-secret") == {"a": 80}
    await pair[0].stop()
    stored = redis_server.everything()
    assert b"KVROUTER" in stored
    assert b"tenant-secret" not in stored
    assert pack_tokens(PROMPT[:2]) not in stored


async def test_one_replica_saves_and_a_newcomer_restores(start_replica, start_publisher):
    publisher, routers = (
        start_publisher(replay=False),
        [await start_replica(snapshot_seconds=0.1) for _ in range(2)],
    )
    await routers[0].add("a", events=publisher.endpoint)
    await eventually(publisher.subscribed.is_set)
    await routers[0].until_applied("a", publisher.publish(stored_prompt(PROMPT)))
    await routers[0].until(lambda: routers[0].metric("snapshots_total", outcome="saved"), 1)
    assert await routers[1].metric("snapshots_total", outcome="saved") == 0
    assert await (await start_replica()).overlap(PROMPT) == {"a": 96}


async def test_batches_that_left_redis_unread_are_a_gap(pair, start_replica, redis_server):
    await pair[0].push("a", stored_prompt(PROMPT))
    await pair[0].push("a", stored_prompt(range(16), seed=1))
    for router in pair:
        await router.stop()
    redis_server.client.delete(*redis_server.client.keys("*:snapshot*"))
    (stream,) = redis_server.client.keys("*:events:*")
    redis_server.client.xtrim(stream, 1, approximate=False)
    late = await start_replica()
    assert (await late.overlap(PROMPT), await late.overlap(range(17))) == ({"a": 0}, {"a": 16})
    assert "events_lost" in await late.problems("a")


async def test_a_reservation_is_seen_and_released_on_another_replica(pair):
    first, second = pair
    path = "/v1/reservations/" + (await first.route(PROMPT, reserve=True))["reservation"]
    await second.until(second.active, 1)
    assert (await second.route(PROMPT, explain=True))["reason"] == "predicted"
    assert (await second.post(f"{path}/first-token")).status == 204
    assert [(await second.call("DELETE", path)).status for _ in range(2)] == [204, 404]
    await first.until(first.active, 0)


async def test_a_prefix_in_flight_on_two_replicas_takes_room_once(start_replica):
    first, second = [await start_replica() for _ in range(2)]
    await first.add("sized", "big", capacity_tokens=10_240)
    await second.until(lambda: second.metric("saturation", model="big"), 0)
    for router in (first, second):
        await router.route(list(range(1024)), "big", reserve=True)
    for router in (first, second):
        await router.until(lambda r=router: r.metric("active_requests", worker="sized"), 2)
        assert await router.metric("saturation", model="big") == 0.1


async def test_a_release_may_overtake_its_reservation(pair):
    first, second = pair
    for _ in range(20):
        id = (await first.route(PROMPT, reserve=True))["reservation"]
        assert (await second.call("DELETE", f"/v1/reservations/{id}")).status == 204
    for router in pair:
        await router.until(router.active, 0)


async def test_affinity_and_responses_follow_a_conversation_across_replicas(
    start_replica, start_worker
):
    routes = without_events("llamacpp") | {"/v1/responses": answer({"id": "resp_1"})}
    workers = [await start_worker(routes=routes) for _ in range(3)]
    first, second = await start_replica(*workers), await start_replica(*workers)
    made_on = (await first.post("/v1/responses", {"model": "demo", "input": "hi"})).worker
    home = (await first.chat(words(100))).worker

    async def second_knows():
        body = {
            "model": "demo",
            "messages": [{"role": "user", "content": words(200)}],
            "explain": True,
        }
        answered = await second.ok("POST", "/v1/route", body)
        assert (answered["worker"], answered["reason"]) == (home, "text_prefix")

    await until_passes(second_knows)
    continued = await second.post(
        "/v1/responses", {"model": "demo", "input": "on", "previous_response_id": "resp_1"}
    )
    assert (continued.worker, continued.headers["x-kvrouter-reason"]) == (
        made_on,
        "previous_response",
    )


async def test_routing_outlives_redis_and_all_converges_after(pair, start_replica, redis_server):
    first, second = pair
    await first.push("a", stored_prompt(PROMPT), seq=0)
    await second.until_applied("a", 0)
    redis_server.kill()
    for router in pair:
        assert (await router.route(PROMPT, reserve=True))["overlap_tokens"] == 96
        assert (await router.post("/v1/workers", {"id": "b", "model": "m"})).status == 503
        assert (await router.post("/v1/workers/a/events?seq=1", [0, []])).status == 503
        assert (await router.get("/readyz")).status == 200
        assert await router.metric("router_problem", code="redis_down") == 1

    redis_server.start()
    await eventually(lambda: second.add("b"))
    await eventually(lambda: first.push("a", *removed_prompt(PROMPT, start=4), seq=1))
    for router in pair:
        await router.until(lambda router=router: router.overlap(PROMPT), {"a": 64, "b": 0})
        await router.until(router.active, 2)
    await until_ids(await start_replica(), "a", "b")


async def test_a_replica_starts_while_redis_is_down(start_replica, redis_server):
    redis_server.kill()
    router = await start_replica({"id": "a", "model": "m"})
    assert (await router.route(PROMPT))["worker"] == "a"


async def test_password_and_tls(start_router, tmp_path, cleanup):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=redis"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([need("openssl"), *request.split(), *names], check=True, capture_output=True)
    tls = [
        "--tls-port",
        str(port),
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    ]
    cleanup.callback(RedisServer(tmp_path, *tls, password="hunter2").kill)
    url = f"rediss://:%s@127.0.0.1:{port}?ssl_ca_certs={certificate}"
    assert (await (await start_router(redis_url=url % "hunter2")).add("a"))["id"] == "a"

    refused = await (await start_router(redis_url=url % "hunter3")).post(
        "/v1/workers", {"id": "b", "model": "m"}
    )
    assert (refused.status, "password" in refused.message, "hunter" in refused.message) == (
        503,
        True,
        False,
    )


@pytest.mark.parametrize(
    "url", ["127.0.0.1:6379", "redis://:hunter2@127.0.0.1:port", "redis://127.0.0.1:1?colour=red"]
)
async def test_a_bad_url_is_refused_without_its_password(start_router, url):
    with pytest.raises(CannotStart, match="--redis-url") as refusal:
        await start_router(redis_url=url)
    assert "hunter2" not in str(refusal.value)
