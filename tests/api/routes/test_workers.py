import json

import pytest
from aiohttp import web

from tests.support.engines import CHAT, answer, without_events, words
from tests.support.events import stored_prompt
from tests.support.router import eventually, free_port
from tests.support.tools import CAPTURES

PROMPT = list(range(100))
HTTP = CAPTURES / "vllm" / "http"


async def test_a_worker_is_added_changed_and_removed(router):
    added = await router.post("/v1/workers", {"id": "a", "model": "m"})
    assert added.status == 201
    expected = {
        "id": "a",
        "url": None,
        "model": "m",
        "state": "ready",
        "active_requests": 0,
        "blocks": 0,
        "ranks": {"0": {"last_seq": None, "blocks": 0}},
        "problems": [],
    }
    assert {name: added.json[name] for name in expected} == expected
    assert (await router.post("/v1/workers", {"id": "a", "model": "m"})).status == 409
    await router.push("a", stored_prompt(PROMPT))

    assert (await router.ok("PUT", "/v1/workers/a", {"draining": True}))["state"] == "draining"
    assert (await router.post("/v1/route", {"model": "m", "token_ids": PROMPT})).status == 503
    await router.ok("PUT", "/v1/workers/a", {"model": "m", "draining": False})
    assert (await router.route(PROMPT))["overlap_tokens"] == 96

    assert [(await router.call("DELETE", "/v1/workers/a")).status for _ in range(2)] == [204, 404]
    assert await router.metric("index_nodes") == 0
    assert 'worker="a"' not in (await router.get("/metrics")).body.decode()
    await router.add("a")
    assert await router.overlap(PROMPT) == {"a": 0}


async def test_put_creates_and_is_idempotent(router):
    statuses = []
    for _ in range(2):
        statuses.append((await router.call("PUT", "/v1/workers/ns/a", {"model": "m"})).status)
        await router.push("ns/a", stored_prompt(PROMPT[:32]))
    assert statuses == [201, 200]
    assert await router.overlap(PROMPT) == {"ns/a": 32}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"id": "a"}, "`url`"),
        ({"url": "tcp://127.0.0.1:5557"}, "`events`"),
        ({"url": "http://127.0.0.1:99999"}, "url"),
        ({"url": "http://user:secret@127.0.0.1:1"}, "api_key"),
        ({"id": "a", "model": "m", "event": "x"}, "`event`"),
        ({"id": "a", "model": "m", "events": "127.0.0.1:5557"}, "tcp://HOST:PORT"),
        ({"id": "a", "model": "m", "events": "tcp://*:5557"}, "bind:"),
        ({"id": "a\r\nb", "model": "m"}, "printable"),
        ({"id": "a", "model": "m", "role": "boss"}, "prefill"),
        (b"{", "not JSON"),
        (b'{"id": "\\ud800", "model": "m"}', "id"),
    ],
    ids=str,
)
async def test_a_bad_worker_is_refused_with_the_cause(router, body, cause):
    reply = await router.post("/v1/workers", body)
    assert reply.status == 400
    assert cause in reply.message
    assert "secret" not in reply.message
    assert await router.workers() == {}


@pytest.mark.parametrize("spelling", ["{}", "http://{}/", "http://{}/v1", " http://{}/v1/ "])
async def test_a_live_engine_needs_only_its_url_however_pasted(router, start_worker, spelling):
    worker = await start_worker(block_size=32)
    added = await router.ok("POST", "/v1/workers", {"url": spelling.format(worker.id)})
    assert (added["url"], added["model"], added["state"]) == (worker.url, "demo", "ready")
    assert (added["block_size"], added["events"]) == (32, [worker.engine.publisher.endpoint])
    assert (await router.post("/v1/workers", {"url": worker.url})).status == 409


async def test_probes_a_recorded_vllm(start_router, start_worker):
    async def metrics(request):
        return web.Response(text=(HTTP / "metrics.txt").read_text())

    models = json.loads((HTTP / "v1_models.json").read_text())
    models["data"][0] |= {"id": "base", "root": "base"}
    models["data"].insert(1, models["data"][0] | {"id": "alias"})
    worker = await start_worker(routes={"/v1/models": answer(models), "/metrics": metrics})
    router = await start_router(worker)
    found = await router.worker(worker.id)
    assert (found["engine"], found["block_size"], found["aliases"]) == ("vllm", 32, ["alias"])
    listed = {card["id"]: card["parent"] for card in (await router.ok("GET", "/v1/models"))["data"]}
    assert listed == {"base": None, "alias": None, "adapter-a": "base", "adapter-b": "base"}

    publisher = worker.engine.publisher
    publisher.publish(
        [stored_prompt(PROMPT, 32), stored_prompt(PROMPT[:32], 32, seed=1, lora_name="adapter-a")]
    )
    await router.until_applied(worker.id, 0)
    by_name = {name: (await router.overlap(PROMPT, name))[worker.id] for name in listed}
    assert by_name == {"base": 96, "alias": 96, "adapter-a": 32, "adapter-b": 0}


async def test_follows_and_pins_each_rank_of_vllm(start_router, start_worker, start_publisher):
    ranks = [start_publisher(rank=rank) for rank in range(2)]
    sources = {
        str(n): {"endpoint": p.endpoint.replace("127.0.0.1", "*")} for n, p in enumerate(ranks)
    }
    worker = await start_worker(routes={"/kv_event_sources": answer(sources)})
    router = await start_router(worker)
    await eventually(ranks[1].subscribed.is_set)
    await router.until_applied(worker.id, ranks[1].publish(stored_prompt(PROMPT)), rank=1)
    reply = await router.post(
        "/v1/completions", {"model": "demo", "prompt": PROMPT}, {"X-data-parallel-rank": "0"}
    )
    assert reply.overlap == 96
    assert worker.sent_to("/v1/completions")[0].headers.getall("x-data-parallel-rank") == ["1"]


async def test_sglang_serves_a_model_beside_vllm(start_router, start_worker, start_publisher):
    publisher = start_publisher()
    events = {
        "endpoint_host": "*",
        "endpoint_port_base": int(publisher.endpoint.rpartition(":")[2]),
        "replay_endpoint_port_base": int(publisher.replay_endpoint.rpartition(":")[2]),
        "block_size": 1,
    }
    sglang = await start_worker(
        routes=without_events("sglang")
        | {"/server_info": answer({"kv_events": events}), "/metrics": answer(status=404)}
    )
    vllm = await start_worker()
    publisher.publish(stored_prompt(PROMPT[:41], 1))
    router = await start_router(sglang, vllm)
    vllm.engine.publisher.publish([stored_prompt(PROMPT[:41])])
    await router.until(lambda: router.overlap(PROMPT, "demo"), {sglang.id: 41, vllm.id: 32})
    assert (await router.worker(sglang.id))["engine"] == "sglang"


async def test_explicit_settings_serve_an_engine_too_old_to_tell(router, start_worker):
    worker = await start_worker(routes=without_events())
    publisher = worker.engine.publisher
    await router.add(
        "old", "demo", url=worker.url, events=publisher.endpoint, replay=publisher.replay_endpoint
    )
    await router.chat(words(100))
    await router.until_applied("old", 0)
    assert (await router.chat(words(100))).overlap == 96


async def test_one_router_serves_several_models(start_router, start_worker):
    first, second = await start_worker(model="one"), await start_worker(model="two")
    router = await start_router(first, second)
    assert [(await router.chat("hi", name)).worker for name in ("one", "two")] == [
        first.id,
        second.id,
    ]
    assert (await router.chat("hi", "three")).status == 404
    assert (await router.chat("hi", None)).status == 400


async def test_a_worker_that_is_down_at_start_joins_later(start_router, start_worker):
    id = f"127.0.0.1:{(port := free_port())}"
    router = await start_router(id)
    assert "refused" in (await router.problems(id))["unreachable"]
    assert (await router.chat("hi")).status == 503
    await start_worker(port)
    await router.until_state(id, "ready")
    assert (await router.chat("hi")).status == 200


async def test_health_checks_eject_and_readmit(start_router, start_worker):
    sick, well = await start_worker(), await start_worker()
    router = await start_router(sick, well)
    sick.routes["/health"] = answer(status=503)
    await router.until_state(sick.id, "unhealthy")
    assert {(await router.chat(f"hi {n}")).worker for n in range(6)} == {well.id}
    del sick.routes["/health"]
    await router.until_state(sick.id, "ready")


async def test_a_refused_key_is_a_problem_until_the_right_one_is_given(start_router, start_worker):
    worker = await start_worker(key="engine-key")
    router = await start_router(worker, worker_key="wrong", api_key="client-key", admin_key="admin")
    assert "--worker-key" in (await router.problems(worker.id))["key_refused"]
    changed = await router.call("PUT", f"/v1/workers/{worker.id}", {"api_key": "engine-key"})
    assert b"engine-key" not in changed.body
    await router.until_state(worker.id, "ready")
    assert (await router.chat("hi")).status == 200
    assert worker.sent_to(CHAT)[0].headers.getall("authorization") == ["Bearer engine-key"]


@pytest.mark.parametrize(
    "change", ["process_start_time_seconds 2", 'vllm:engine_sleep_state{sleep_state="awake"} 0']
)
async def test_a_silent_restart_or_sleep_drops_the_index(router, start_worker, change):
    page = ["process_start_time_seconds 1"]

    async def metrics(request):
        return web.Response(text="\n".join(page))

    worker = await start_worker(routes={"/metrics": metrics} | without_events())
    await router.add("a", "demo", url=worker.url)
    await router.push("a", stored_prompt(PROMPT))
    assert await router.overlap(PROMPT, "demo") == {"a": 96}
    page.append(change)
    await router.until(lambda: router.overlap(PROMPT, "demo"), {"a": 0})


async def test_load_from_elsewhere_is_avoided(start_router, start_worker):
    busy, idle = await start_worker(), await start_worker()
    busy.engine.running = 50
    router = await start_router(busy, idle)
    chosen = {(await router.route(range(n, n + 200), "demo"))["worker"] for n in range(4)}
    assert chosen == {idle.id}


async def test_a_name_that_is_not_ascii_is_safe_in_headers_and_labels(router, start_worker):
    await router.add('é "x" \\', "demo", url=(await start_worker()).url)
    assert (await router.chat("hi")).worker == '%C3%A9 "x" \\'
    assert await router.metric("replies_total", worker='é "x" \\') == 1
