"""SGLang's prefill and decode workers, which get a request at the same time."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from tests.support.engines import (
    CHAT,
    COMPLETIONS,
    SSE,
    answer,
    hang,
    hang_up,
    stream_for_ever,
    without_events,
)
from tests.support.events import stored_prompt
from tests.support.router import PATIENCE_SECONDS, eventually, free_port

PROMPT = list(range(200))
BODY = {"model": "demo", "prompt": PROMPT, "max_tokens": 9}
PATHS = [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages"]


@pytest.fixture
def start_sglang(start_worker):
    """Like the real ones, a worker answers only once another has come to the same room."""
    rooms = {}

    async def meet(request):
        room = (await request.json())["bootstrap_room"]
        await rooms.setdefault(room, asyncio.Barrier(2)).wait()
        return web.json_response({"usage": {"prompt_tokens": 200}})

    async def start(mode, **info):
        info |= {"model_path": "demo", "disaggregation_mode": mode}
        routes = dict.fromkeys(PATHS, meet) | {"/server_info": answer(info)}
        return await start_worker(routes=without_events("sglang") | routes)

    return start


@pytest.fixture
async def prefill(start_sglang):
    return await start_sglang("prefill", disaggregation_bootstrap_port=9123)


@pytest.fixture
async def decode(start_sglang):
    return await start_sglang("decode")


@pytest.fixture
async def router(start_router, prefill, decode):
    return await start_router(prefill, decode)


async def test_both_get_the_same_body_with_a_new_room(router, prefill, decode):
    assert [w["role"] for w in (await router.workers()).values()] == ["prefill", "decode"]
    body = b'{"z": 1.10, "bootstrap_host": "theirs", "model": "demo", "max_tokens": 9}'
    rooms = set()
    for path in PATHS:
        reply = await router.post(path, body)
        assert (reply.status, reply.worker) == (200, decode.id)
        assert reply.headers["x-kvrouter-prefill-worker"] == prefill.id
        (first,), (second,) = prefill.sent_to(path), decode.sent_to(path)
        assert first.body == second.body
        assert first.body.startswith(
            b'{"z":1.10,"bootstrap_host":"127.0.0.1","model":"demo","max_tokens":9,'
            b'"bootstrap_port":9123,'
        )
        rooms.add(first.json["bootstrap_room"])
    assert len(rooms) == 4 and all(0 < room < 2**63 for room in rooms)
    assert await router.active() == 0


async def test_the_room_and_the_header_name_the_same_prefill_rank(
    start_router, start_sglang, decode
):
    events = {"endpoint_port_base": min(free_port(), 65000), "dp_size": 3}
    prefill = await start_sglang("prefill", kv_events=events)
    router = await start_router(prefill, decode, policy="round-robin")
    for _ in range(6):
        assert (await router.post(COMPLETIONS, BODY)).status == 200
    ranks = [int(seen.headers["x-data-parallel-rank"]) for seen in prefill.sent_to(COMPLETIONS)]
    bodies = [seen.json for seen in decode.sent_to(COMPLETIONS)]
    assert set(ranks) == {0, 1, 2}
    assert [body["bootstrap_room"] % 3 for body in bodies] == ranks
    assert [body["disagg_prefill_dp_rank"] for body in bodies] == ranks
    assert "x-data-parallel-rank" not in decode.sent_to(COMPLETIONS)[0].headers


@pytest.mark.parametrize("leg", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("fault", "status"), [(answer(status=400), 400), (answer(status=500), 500), (hang_up, 502)]
)
async def test_when_one_fails_the_other_is_closed(router, prefill, decode, leg, fault, status):
    {"prefill": prefill, "decode": decode}[leg].routes[COMPLETIONS] = fault
    assert (await router.post(COMPLETIONS, BODY)).status == status
    await eventually(lambda: prefill.in_flight == decode.in_flight == 0)
    assert all("bootstrap_room" in seen.json for seen in decode.sent_to(COMPLETIONS))
    assert await router.active() == 0


async def test_a_retry_takes_another_room(start_router, start_sglang, prefill, decode):
    broken = await start_sglang("prefill")
    broken.routes[COMPLETIONS] = answer(status=500)
    router = await start_router(broken, prefill, decode, policy="round-robin")
    while not broken.sent_to(COMPLETIONS):
        assert (await router.post(COMPLETIONS, BODY)).status == 200
    rooms = [w.sent_to(COMPLETIONS)[-1].json["bootstrap_room"] for w in (broken, prefill, decode)]
    assert rooms[0] != rooms[1] == rooms[2]


async def test_a_prefill_that_fails_late_cuts_the_reply(router, prefill, decode):
    async def fail_when_told(request):
        await told.wait()
        return web.Response(status=500)

    told = asyncio.Event()
    prefill.routes[COMPLETIONS] = fail_when_told
    decode.routes[COMPLETIONS] = stream_for_ever
    stream = await router.http.post(COMPLETIONS, json=BODY | {"stream": True})
    told.set()
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    await eventually(lambda: decode.in_flight == 0)


async def test_the_prefills_reply_ends_its_load_and_a_client_that_leaves_ends_both(
    router, prefill, decode
):
    for prefill_route, load in ((hang, 2), (answer(), 1)):
        prefill.routes[COMPLETIONS] = prefill_route
        decode.routes[COMPLETIONS] = hang
        asking = asyncio.create_task(router.post(COMPLETIONS, BODY))
        await eventually(lambda: decode.in_flight)
        await router.until(router.active, load)
        asking.cancel()
        await eventually(lambda: prefill.in_flight == decode.in_flight == 0)
        await router.until(router.active, 0)


async def test_a_decoder_never_serves_alone(router, prefill, decode):
    await router.push(decode.id, stored_prompt(PROMPT[:192]))
    assert (await router.route(PROMPT, "demo"))["prefill"] == prefill.id
    for fields in ({"n": 2}, {"echo": True, "logprobs": 1}):
        reply = await router.post(COMPLETIONS, json.dumps(BODY | fields))
        assert (reply.status, reply.json["error"]["code"]) == (400, "cannot_split")
    await prefill.stop()
    await router.until_state(prefill.id, "unhealthy")
    reply = await router.post(COMPLETIONS, BODY)
    assert (reply.status, "without a prefill worker" in reply.message) == (503, True)
    assert decode.sent_to(COMPLETIONS) == []


async def test_what_cannot_be_split_goes_to_a_worker_that_does_both(
    start_router, start_worker, prefill, decode
):
    whole = await start_worker()
    router = await start_router(prefill, decode, whole)
    assert {(await router.post(COMPLETIONS, BODY | {"n": 2})).worker for _ in range(4)} == {
        whole.id
    }
    assert {(await router.post(COMPLETIONS, BODY)).status for _ in range(4)} == {200}


@pytest.mark.parametrize(("code", "statuses"), [(503, {200}), (400, {200, 400})])
async def test_an_error_inside_a_prefills_stream_counts_as_its_status(
    start_router, start_sglang, prefill, decode, code, statuses
):
    async def refuse(request):
        event = b'data: {"error":{"message":"No.","code":%d}}\n\ndata: [DONE]\n\n' % code
        return web.Response(body=event, headers=SSE)

    refusing = await start_sglang("prefill")
    refusing.routes[COMPLETIONS] = refuse
    router = await start_router(refusing, prefill, decode, policy="round-robin")
    async with asyncio.timeout(PATIENCE_SECONDS):
        replies = [await router.post(COMPLETIONS, BODY | {"stream": True}) for _ in range(2)]
    assert refusing.sent_to(COMPLETIONS) and {reply.status for reply in replies} == statuses
    await eventually(lambda: decode.in_flight == 0)
