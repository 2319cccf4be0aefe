"""A stored response is continued, fetched and cancelled only where it was made."""

import shutil

import msgspec
import pytest
from aiohttp import web
from redis.asyncio import Redis

from router.requests.responses.homes import Home, ResponseHomes
from router.state import homes as keeper
from tests.support.engines import answer
from tests.support.router import eventually
from tests.support.tools import ROOT

RESPONSES = "/v1/responses"
TENANTS = [{"name": "ann", "keys": ["ann-key"]}, {"name": "bob", "keys": ["bob-key"]}]


def store_responses(worker):
    """Each worker makes responses of one id, and knows no other."""
    id = f"resp_{worker.id.rpartition(':')[2]}"

    async def create(request):
        if (await request.json()).get("previous_response_id") not in (None, id):
            return web.json_response({}, status=404)
        for path in (f"{RESPONSES}/{id}", f"{RESPONSES}/{id}/cancel"):
            worker.routes.setdefault(path, answer({"id": id}))
        return web.json_response({"id": id})

    worker.routes[RESPONSES] = create
    return worker


@pytest.fixture
async def workers(start_worker):
    both = [store_responses(await start_worker()) for _ in range(2)]
    return {worker.id: worker for worker in both}


async def create(router, previous=None, **options):
    body = {"model": "demo", "input": "hi", "previous_response_id": previous}
    return await router.post(RESPONSES, body, **options)


async def assert_continued_at_home(router, made, **options):
    replies = [await create(router, made.json["id"], **options) for _ in range(3)]
    assert {(reply.status, reply.worker) for reply in replies} == {(200, made.worker)}


def forbid_search(workers, made):
    workers[made.worker].routes[f"{RESPONSES}/{made.json['id']}"] = answer(status=404)


async def test_it_is_fetched_cancelled_and_deleted_at_home(start_router, workers):
    router = await start_router(*workers.values())
    made = await create(router)
    path = f"{RESPONSES}/{made.json['id']}"
    assert (await router.post(f"{path}/cancel%0A")).status == 404
    for method, suffix in (("GET", "?stream=false"), ("POST", "/cancel"), ("DELETE", "")):
        reply = await router.call(method, path + suffix)
        assert (reply.status, reply.worker, reply.json) == (200, made.worker, made.json)
    assert (await router.get(f"{RESPONSES}/resp_unknown")).status == 404


@pytest.mark.parametrize("id", ["render", "a%3Fb", "a%20b", "%252e%252e"])
async def test_an_id_leads_to_no_other_route(start_router, workers, id):
    router = await start_router(*workers.values())
    assert (await router.post(f"{RESPONSES}/{id}/cancel")).status == 404
    await create(router, "../../reset_prefix_cache")
    posted = {seen.path for worker in workers.values() for seen in worker.seen}
    assert not [path for path in posted if "cancel" in path or "reset" in path]


@pytest.mark.parametrize("mishap", ["busy", "draining", "stopped", "removed"])
async def test_a_home_that_cannot_serve_gives_503(router, workers, mishap):
    for worker in workers.values():
        await router.ok("POST", "/v1/workers", {"url": worker.url})
        await router.until_state(worker.id, "ready")
    made = await create(router)
    home = workers.pop(made.worker)
    if mishap == "busy":
        home.routes[RESPONSES] = answer(status=503)
    elif mishap == "draining":
        await router.ok("PUT", f"/v1/workers/{home.id}", {"url": home.url, "draining": True})
        assert (await router.get(f"{RESPONSES}/{made.json['id']}")).status == 200
    elif mishap == "stopped":
        await home.stop()
    else:
        await router.ok("DELETE", f"/v1/workers/{home.id}")
    assert (await create(router, made.json["id"])).status == 503
    assert not workers.popitem()[1].sent_to(RESPONSES)


async def test_a_router_with_no_record_asks_the_workers(start_router, workers):
    made = await create(await start_router(*workers.values()))
    await assert_continued_at_home(await start_router(*workers.values()), made)
    router = await start_router(*workers.values())
    await workers[made.worker].stop()
    assert (await create(router, made.json["id"])).status == 503


async def test_a_restart_with_a_state_folder_keeps_homes_and_owners(
    start_router, workers, tmp_path
):
    settings = {"state_dir": tmp_path, "tenants": TENANTS}
    router = await start_router(*workers.values(), **settings)
    made = await create(router, key="ann-key")
    await router.stop()
    forbid_search(workers, made)
    router = await start_router(*workers.values(), **settings)
    id = made.json["id"]
    assert (await create(router, id, key="bob-key")).status == 404
    assert (await router.post(f"{RESPONSES}/{id}/cancel", key="bob-key")).status == 404
    await assert_continued_at_home(router, made, key="ann-key")


async def test_a_later_replica_knows_what_an_earlier_release_announced(
    start_router, workers, redis_server
):
    first = await start_router(*workers.values(), redis_url=redis_server.url)
    made = await create(first)
    forbid_search(workers, made)
    async with Redis.from_url(redis_server.url) as redis:
        announced = ["old", [["Responded", "resp_old", made.worker]]]
        await redis.publish("kvrouter:replicas:0", msgspec.msgpack.encode(announced))

        async def are_stored():
            return await redis.llen("kvrouter:responses") == 2

        await eventually(are_stored)
    await first.stop()
    later = await start_router(*workers.values(), redis_url=redis_server.url)
    await assert_continued_at_home(later, made)
    assert (await later.get(f"{RESPONSES}/resp_old")).worker == made.worker


async def test_the_stored_sample_opens_and_survives_its_cut_last_line(tmp_path):
    shutil.copy(ROOT / "tests/samples/responses-1.jsonl", tmp_path / "responses.jsonl")
    for _ in range(2):
        homes = ResponseHomes()
        saving = keeper.HomeKeeper(homes, keeper.HomeFile(tmp_path))
        await saving.sync()
        owners = {"resp_1": "search", "resp_2": "default", "resp_4": "search"}
        found = [await homes.worker_of(id, owner) for id, owner in owners.items()]
        homes.note("resp_4", "d", "search")
        await saving.sync()
    assert found == ["10.0.0.1:8000", "b", "d"]


async def test_the_file_keeps_the_latest_homes_and_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "MAX_RESPONSES", 10)
    file = keeper.HomeFile(tmp_path)
    lines = [msgspec.json.encode(Home(f"resp_{n}", "a")) for n in range(55)]
    for line in lines:
        await file.append([line])
    assert await keeper.HomeFile(tmp_path).read() == lines[40:]
