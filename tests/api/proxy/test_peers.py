"""Pulls from a peer, as clients and workers meet them."""

import json

import pytest

from api.commands.remote import describe_handover
from tests.support.engines import CHAT, COMPLETIONS, answer, words
from tests.support.events import stored_prompt
from tests.support.peers import TURN, leave_on_a, specs_of, start_peers
from tests.support.router import eventually

SOURCE = "x-kvrouter-source-worker"


@pytest.fixture
async def pair(start_worker):
    return await start_peers(start_worker)


@pytest.fixture
async def router(start_router, pair):
    return await start_router(*specs_of(*pair))


def cached(reply):
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_a_drained_workers_session_is_warm_on_its_peer(router, pair):
    messages = [{"role": "user", "content": words(100)}]
    body = b'{ "model":"demo", "top_p":1.00,\n "messages":%b }\n' % json.dumps(messages).encode()
    await leave_on_a(router, body, CHAT)
    handover = (await router.worker("a"))["handover"]
    assert (handover["tokens"], handover["can_stop"]) == (102, False)
    reply = await router.post(CHAT, body)
    assert (reply.worker, reply.headers[SOURCE]) == ("b", "a")
    assert (reply.headers["x-kvrouter-reason"], reply.overlap, cached(reply)) == (
        "peer_hit",
        96,
        96,
    )
    (seen,) = pair[1].sent_to(CHAT)
    assert seen.body.startswith(body[:-2])
    assert seen.json["kv_transfer_params"]["remote_kv_source"]["remote_host"] == "127.0.0.1"
    assert await router.metric("exact_replies_total", worker="b") == 1
    assert await router.metric("pulled_tokens_total", worker="b") == 96

    async def can_stop():
        return (await router.worker("a"))["handover"]["can_stop"]

    await eventually(can_stop)
    assert (await router.worker("b"))["handover"] is None


async def test_a_prompt_of_whole_blocks_is_pulled_to_its_last_token(router):
    body = TURN | {"prompt": list(range(96))}
    await leave_on_a(router, body)
    reply = await router.post(COMPLETIONS, body)
    assert reply.overlap == cached(reply) == 96


async def test_a_null_field_is_replaced_and_not_repeated(router, pair):
    await leave_on_a(router)
    assert cached(await router.post(COMPLETIONS, TURN | {"kv_transfer_params": None})) == 96
    assert pair[1].sent_to(COMPLETIONS)[0].body.count(b"kv_transfer_params") == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"prompt_logprobs": 1},
        {"cache_salt": "other"},
        {"kv_transfer_params": {"do_remote_decode": True}},
        {"vllm_xargs": {"kv_transfer_params": "{}"}},
    ],
)
async def test_a_request_that_cannot_pull_goes_on_unchanged(router, pair, fields):
    await leave_on_a(router)
    reply = await router.post(COMPLETIONS, TURN | fields)
    assert (reply.overlap, SOURCE in reply.headers) == (0, False)
    assert pair[1].sent_to(COMPLETIONS)[0].json == TURN | fields


async def test_a_tenant_pulls_only_its_own_blocks_and_names_no_source(start_router, pair):
    tenants = [{"name": name, "keys": [f"{name}-key"]} for name in ("one", "two")]
    router = await start_router(*specs_of(*pair), tenants=tenants, admin_key="admin")
    await leave_on_a(router, key="one-key")
    named = {"kv_transfer_params": {"remote_kv_source": {"remote_port": pair[0].port}}}
    assert (await router.post(COMPLETIONS, TURN | named, key="two-key")).status == 403
    assert SOURCE not in (await router.post(COMPLETIONS, TURN, key="two-key")).headers
    assert cached(await router.post(COMPLETIONS, TURN, key="one-key")) == 96


async def test_a_stopped_source_is_not_named_even_before_a_check(start_router, pair):
    router = await start_router(*specs_of(*pair), probe_seconds=60)
    await leave_on_a(router)
    await pair[0].stop()

    async def is_forgotten():
        return "source" not in await router.route(range(100), "demo", explain=True)

    await eventually(is_forgotten)
    assert (await router.post(COMPLETIONS, TURN)).status == 200


async def test_a_pull_that_misses_is_no_error_and_is_counted(router):
    await leave_on_a(router)
    await router.ok("PUT", "/v1/workers/a", {"peer": {"group": "g", "port": 1}})
    reply = await router.post(COMPLETIONS, TURN)
    assert (reply.status, reply.headers[SOURCE], cached(reply)) == (200, "a", 0)
    assert await router.metric("pull_failures_total", worker="b", cause="missed") == 1
    assert "--peer-port" in (await router.problems("b"))["pulls_failing"]


async def test_a_retry_on_a_worker_without_peers_sends_the_clients_own_body(
    router, pair, start_worker
):
    await leave_on_a(router)
    pair[1].routes[COMPLETIONS] = answer(status=500)
    alone = await start_worker()
    await router.add("c", "demo", url=alone.url)
    reply = await router.post(COMPLETIONS, TURN)
    assert "kv_transfer_params" in pair[1].sent_to(COMPLETIONS)[0].json
    assert (reply.worker, SOURCE in reply.headers) == ("c", False)
    assert alone.sent_to(COMPLETIONS)[0].json == TURN


@pytest.mark.parametrize("options", [{}, {"reserve": True}, {"reserve": True, "wait": True}])
async def test_a_question_is_answered_with_the_port_of_the_sources_rank(start_router, options):
    router = await start_router()
    for id in "ab":
        await router.add(id, draining=id == "a", peer={"group": "g", "host": f"{id}.test"})
    blocks = stored_prompt(range(100))
    await router.push("a", blocks, blocks | {"medium": "CPU"}, rank=2)
    await router.push("b", stored_prompt(range(500, 600)))
    found = await router.route(range(101), **options)
    source = found["kv_transfer_params"]["remote_kv_source"]
    assert (found["worker"], found["source"], found["reason"]) == ("b", "a", "peer_hit")
    assert (source["remote_host"], source["remote_port"]) == ("a.test", 5712)


@pytest.mark.parametrize(
    ("peer", "cause"),
    [({"port": 5710}, "group"), ({"group": "g", "port": 0}, "port"), ({"group": "g"}, "host")],
)
async def test_a_bad_peer_is_refused_by_name(start_router, peer, cause):
    reply = await (await start_router()).post(
        "/v1/workers", {"id": "a", "model": "m", "peer": peer}
    )
    assert reply.status == 400
    assert cause in reply.message


async def test_an_engine_that_cannot_pull_says_so(router):
    await router.ok("PUT", "/v1/workers/b", {"engine": "other"})
    assert "peer_ignored" in await router.problems("b")


@pytest.mark.parametrize("has_snapshot", [False, True])
async def test_a_restarted_router_waits_for_sessions_that_it_did_not_see(
    start_router, pair, tmp_path, has_snapshot
):
    state = {"state_dir": tmp_path} if has_snapshot else {}
    first = await start_router(*specs_of(*pair), **state)
    await leave_on_a(first)
    await first.stop()
    second = await start_router(*specs_of(*pair), **state)

    async def has_blocks():
        return (await second.worker("a"))["tiers"].get("cpu")

    await eventually(has_blocks)
    a, b = [await second.ok("PUT", f"/v1/workers/{id}", {"draining": True}) for id in "ab"]
    assert not a["handover"]["can_stop"] and 200 < a["handover"]["seconds_left"] <= 300
    assert "sessions that this router did not see" in describe_handover(a)
    assert b["handover"]["can_stop"]


async def test_a_replica_waits_for_sessions_that_were_asked_of_another(
    start_router, pair, redis_server
):
    asked, other = [
        await start_router(*specs_of(*pair), redis_url=redis_server.url) for _ in range(2)
    ]
    await other.ok("PUT", "/v1/workers/a", {"draining": True})
    assert (await other.worker("a"))["handover"]["can_stop"]
    await other.ok("PUT", "/v1/workers/a", {"draining": False})
    await other.ok("PUT", "/v1/workers/b", {"draining": True})
    await asked.until_state("b", "draining")
    assert (await asked.route(TURN["prompt"], "demo"))["worker"] == "a"
    await other.ok("PUT", "/v1/workers/a", {"draining": True})

    async def must_wait():
        return not (await other.worker("a"))["handover"]["can_stop"]

    await eventually(must_wait)
