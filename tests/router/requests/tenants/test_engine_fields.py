"""No field or header lets one tenant read, cancel or pass another's work inside an engine."""

import json

import pytest

from tests.support.engines import COMPLETIONS, answer, without_events

TENANTS = [
    {"name": "a", "keys": ["a"]},
    {"name": "plain", "keys": ["plain"], "isolated": False},
    {"name": "urgent", "keys": ["urgent"], "priority": -1},
]
COUNTLESS = {"many": [[]] * 400_000}


@pytest.fixture
def start(start_router, start_worker):
    async def start(engine="vllm", tenants=TENANTS):
        routes = {COMPLETIONS: answer()} | without_events(engine)
        worker = await start_worker(routes=routes)
        router = await start_router(worker, tenants=tenants)

        async def send(key, headers=None, **fields):
            """Return what the worker got, or the refusal."""
            body = json.dumps({"model": "demo", "prompt": "x", **fields})
            reply = await router.post(COMPLETIONS, body, headers, key=key)
            return worker.sent_to(COMPLETIONS)[-1] if reply.status == 200 else reply

        return send

    return start


async def test_a_tenant_cannot_choose_sglangs_request_id(start):
    send = await start("sglang")
    for key in ("a", "plain"):
        for more in ({}, COUNTLESS):
            seen = await send(key, {"x-override-rid": "resp_"}, rid="resp_", **more)
            assert "rid" not in seen.json and "x-override-rid" not in seen.headers


async def test_without_tenants_the_fields_pass(start):
    send = await start(tenants=[])
    fields = {"rid": "r", "priority": -5, "extra_key": "k", "session_params": {"id": "s"}}
    assert fields.items() <= (await send(None, **fields)).json.items()


async def test_an_extra_key_cannot_spell_a_tenants_salt(start):
    send = await start("sglang")
    salt = (await send("a")).json["cache_salt"]
    for cut in (0, 4):
        body = (await send("plain", cache_salt=salt[:cut], extra_key=salt[cut:])).json
        assert body["extra_key"] and body["cache_salt"] + body["extra_key"] != salt


@pytest.mark.parametrize(
    ("engine", "kept"),
    [("vllm", {"a": [None, 5], "urgent": [-5, 5]}), ("sglang", {"a": [None, None]})],
)
async def test_only_an_urgent_tenant_passes_others_in_an_engines_queue(start, engine, kept):
    send = await start(engine)
    for key, expected in kept.items():
        assert [(await send(key, priority=n)).json.get("priority") for n in (-5, 5)] == expected


async def test_the_same_holds_for_vllms_priority_header(start):
    send = await start()
    seen = [await send(key, {"x-vllm-priority": "-5"}) for key in ("a", "plain", "urgent")]
    assert [each.headers.get("x-vllm-priority") for each in seen] == [None, None, "-5"]


async def test_a_tenant_cannot_choose_a_transcriptions_id(start_router, start_worker):
    path = "/v1/audio/transcriptions"
    worker = await start_worker(routes={path: answer()})
    router = await start_router(worker, tenants=TENANTS)
    headers = {"content-type": "multipart/form-data; boundary=x", "x-request-id": "theirs"}
    assert (await router.post(path, b"", headers, key="plain")).status == 200
    assert worker.sent_to(path)[0].headers["x-request-id"] != "theirs"


async def test_a_background_rollout_cannot_pass_a_tenants_limit(start_router, start_worker):
    worker = await start_worker(routes={"/generate": answer()} | without_events("sglang"))
    limited = {"name": "a", "keys": ["a"], "max_requests": 1, "isolated": False}
    router = await start_router(worker, tenants=[limited])
    for background, status in ((False, 200), (True, 403)):
        body = {"input_ids": [1, 2], "background": background}
        assert (await router.post("/generate", body, key="a")).status == status


async def test_what_reaches_past_a_salt_is_refused_with_the_way_out(start):
    send = await start()
    for fields in (
        {"ec_transfer_params": {"id": 1}},
        {"vllm_xargs": {"kv_transfer_params": "x"}},
        {"vllm_xargs": {"kv_cache_report_mode": "full"}},
        {"custom_params": {"supernode_peer": "elsewhere"}},
        {"session_params": {"id": "theirs"}} | COUNTLESS,
        {"custom_logit_processor": "code"},
    ):
        reply = await send("plain", **fields)
        assert reply.status == 403 and "`isolated: false`" in reply.message
    assert (await send("a", vllm_xargs={"own": 1})).json["vllm_xargs"] == {"own": 1}
