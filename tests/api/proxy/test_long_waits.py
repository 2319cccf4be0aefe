"""Waits that a client can outlast: paused engines, keep-alives, and refusals in streams."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import FormData, web

from api.proxy import keep_alive
from tests.support.engines import CHAT, SSE, answer, ending_when, hang, without_events
from tests.support.router import eventually
from tests.support.tools import CAPTURES

HELLO = {"model": "demo", "messages": [{"role": "user", "content": "Hello"}]}
MAX_WAIT = "x-kvrouter-max-wait-seconds"
ASLEEP = 'vllm:engine_sleep_state{sleep_state="awake"} 0\n'


def page(text):
    async def handler(request):
        return web.Response(text=text)

    return handler


RESTS = {
    "paused vLLM": ({}, {"/is_paused": answer({"is_paused": True})}, "paused"),
    "sleeping vLLM": ({}, {"/metrics": page(ASLEEP)}, "sleeping"),
    "paused SGLang": (
        without_events("sglang") | {"/ready": answer()},
        {"/ready": answer(status=503), "/health": hang},
        "paused",
    ),
}


@pytest.fixture
def start_resting(start_router, start_worker):
    async def start(kind="paused vLLM", others=(), **settings):
        routes, resting, state = RESTS[kind]
        awake = {"/is_paused": answer({"is_paused": False})} | routes
        worker = await start_worker(routes=awake)
        router = await start_router(worker, *others, **settings)
        worker.routes |= resting
        await router.until_state(worker.id, state)

        def resume():
            for path in resting:
                del worker.routes[path]
            worker.routes |= awake

        return router, worker, resume

    return start


@pytest.fixture
def early_keep_alive(monkeypatch):
    monkeypatch.setattr(keep_alive, "BEGIN_SECONDS", 0.05)
    monkeypatch.setattr(keep_alive, "COMMENT_SECONDS", 0.02)


@pytest.mark.parametrize("kind", RESTS)
async def test_requests_wait_while_every_worker_rests(start_resting, kind):
    router, worker, resume = await start_resting(kind)
    waiting = asyncio.create_task(router.post(CHAT, HELLO))
    await router.until(lambda: router.metric("held_requests"), 1)
    assert await router.metric("saturation", model="demo") > 1
    # A plain question cannot wait here, but its request can wait in a paused engine.
    asked = await router.post("/v1/route", {"model": "demo", "token_ids": [1]})
    assert asked.status == (503 if "sleeping" in kind else 200)
    resume()
    assert (await waiting).status == 200
    assert await router.metric("worker_ejections_total") == 0
    assert len(worker.sent_to(CHAT)) == 1


async def test_an_sglang_that_was_paused_before_the_router_started_is_paused(
    start_router, start_worker
):
    async def times_out(request):
        await asyncio.sleep(0.7)
        return web.Response(status=503)

    paused = {"/ready": answer(status=503), "/health": times_out}
    worker = await start_worker(routes=without_events("sglang") | paused)
    router = await start_router()
    await router.ok("POST", "/v1/workers", {"url": worker.url})
    await router.until_state(worker.id, "paused")


async def test_held_requests_spread_over_workers_that_resume_together(start_router, start_worker):
    paused = {"/is_paused": answer({"is_paused": True})}
    workers = [await start_worker(routes=paused) for _ in range(2)]
    router = await start_router(*workers)
    bodies = ({"model": "demo", "prompt": [number] * 50} for number in range(8))
    waiting = [asyncio.create_task(router.post("/v1/completions", body)) for body in bodies]
    await router.until(lambda: router.metric("held_requests"), 8)
    for worker in workers:
        worker.routes["/is_paused"] = answer({"is_paused": False})
        await asyncio.sleep(0.3)
    served = [reply.headers["x-kvrouter-worker"] for reply in await asyncio.gather(*waiting)]
    assert [served.count(worker.id) for worker in workers] == [4, 4]


async def test_requests_go_past_a_paused_worker(start_resting, start_worker):
    other = await start_worker()
    router, _, _ = await start_resting(others=[other])
    replies = [await router.post(CHAT, HELLO) for _ in range(4)]
    assert {reply.headers["x-kvrouter-worker"] for reply in replies} == {other.id}


async def test_a_stream_survives_a_pause_that_would_count_as_a_stall(start_router, start_worker):
    resumed = asyncio.Event()
    counters = page("vllm:generation_tokens_total 7\nvllm:num_requests_running 1\n")
    routes = {CHAT: ending_when(resumed), "/is_paused": answer({"is_paused": False})}
    worker = await start_worker(routes=routes)
    router = await start_router(worker, stall_seconds=0.3)
    stream = await router.http.post(CHAT, json=HELLO | {"stream": True})
    worker.routes |= {"/is_paused": answer({"is_paused": True}), "/metrics": counters}
    await router.until_state(worker.id, "paused")
    await asyncio.sleep(1)
    resumed.set()
    assert (await stream.read()).endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(("given", "status"), [("0", 429), ("0.1", 429), ("-1", 400), ("1s", 400)])
@pytest.mark.parametrize("path", [CHAT, "/v1/route"])
async def test_a_header_shortens_the_wait(start_resting, path, given, status):
    router, _, _ = await start_resting()
    body = HELLO if path == CHAT else HELLO | {"reserve": True, "wait": True}
    async with router.http.post(path, json=body, headers={MAX_WAIT: given}) as reply:
        assert reply.status == status


async def test_a_header_cannot_lengthen_the_wait(start_resting):
    router, _, _ = await start_resting(max_wait_seconds=0.1)
    async with router.http.post(CHAT, json=HELLO, headers={MAX_WAIT: "9999"}) as reply:
        assert reply.status == 429


@pytest.mark.parametrize("yes", [True, 1, "true", "Yes"])
async def test_a_held_stream_gets_comments_and_then_its_reply(start_resting, early_keep_alive, yes):
    router, _, resume = await start_resting()
    stream = await router.http.post(CHAT, json=HELLO | {"stream": yes})
    assert (stream.status, stream.content_type) == (200, "text/event-stream")
    assert "x-kvrouter-worker" not in stream.headers and "x-request-id" in stream.headers
    for _ in range(3):
        assert (await stream.content.readuntil(b"\n\n")).startswith(b":")
    resume()
    events = [event for event in (await stream.read()).split(b"\n\n") if event[:1] != b":"]
    assert events[0].startswith(b"data: {") and events[-2:] == [b"data: [DONE]", b""]
    assert await router.metric("request_outcomes_total", status="200") == 1


async def read_stream(router, api, headers):
    how = {"api_key": "k", "max_retries": 0, "default_headers": headers}
    if api == "messages":
        client = anthropic.AsyncAnthropic(base_url=router.url, **how)
        call = client.messages.create(**HELLO, max_tokens=9, stream=True)
    else:
        client = openai.AsyncOpenAI(base_url=f"{router.url}/v1", **how)
        if api == "chat":
            call = client.chat.completions.create(**HELLO, stream=True)
        else:
            call = client.responses.create(model="demo", input="Hello", stream=True)
    async with client:
        return [event async for event in await call]


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_a_late_refusal_is_the_apis_own_error(start_resting, early_keep_alive, api):
    router, _, _ = await start_resting()
    with pytest.raises((openai.APIError, anthropic.APIError), match="No worker had room"):
        await read_stream(router, api, {MAX_WAIT: "0.3"})
    await router.until(lambda: router.metric("request_errors_total", code="queue_timeout"), 1)


async def test_a_workers_late_refusal_is_an_error_event_too(start_resting, early_keep_alive):
    router, worker, resume = await start_resting()
    worker.routes[CHAT] = answer({"error": {"message": "No such field."}}, status=400)
    asyncio.get_running_loop().call_later(0.3, resume)
    with pytest.raises(openai.APIError, match="No such field"):
        await read_stream(router, "chat", {})


FULL = '{"object":"error","message":"The request queue is full.","code":503}'
REFUSALS = {
    "chat": f'data: {{"error": {FULL}}}\n\ndata: [DONE]\n\n',
    "messages": 'event: message_start\ndata: {"type":"message_start"}\n\n'
    'event: error\ndata: {"type":"error","error":{"type":"overloaded_error","message":"x"}}\n\n',
    "responses": 'event: response.created\ndata: {"type":"response.created"}\n\n'
    'event: response.failed\ndata: {"type":"response.failed","response":'
    '{"error":{"code":"server_error","message":"The request queue is full."}}}\n\n',
}


def streaming(text, pause=0.0):
    async def handler(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        await asyncio.sleep(pause)
        for event in text.split("\n\n")[:-1]:
            await response.write(f"{event}\n\n".encode())
            await asyncio.sleep(0.005)
        return response

    return handler


@pytest.mark.parametrize("api", REFUSALS)
async def test_a_refusal_inside_a_stream_is_a_busy_reply(start_router, start_worker, api):
    path = CHAT if api == "chat" else f"/v1/{api}"
    good = (CAPTURES / f"sglang/{api}_stream.sse").read_text()
    full = await start_worker(routes={path: streaming(REFUSALS[api])})
    router = await start_router(full, await start_worker(routes={path: streaming(good)}))
    for _ in range(3):
        reply = await router.post(path, HELLO | {"input": "Hello", "stream": True})
        assert (reply.status, reply.body) == (200, good.encode())
    assert await router.metric("fallbacks_total", kind="worker_busy") == len(full.sent_to(path)) > 0
    assert (await router.worker(full.id))["state"] == "ready"


async def test_a_refusal_that_repeats_many_tools_is_a_busy_reply(start_router, start_worker):
    tools = [{"type": "function", "name": f"tool_{n}", "parameters": {}} for n in range(2000)]
    response = {"tools": tools, "error": json.loads(FULL) | {"code": "server_error"}}
    stream = "".join(
        f"event: response.{name}\ndata: {json.dumps({'response': response})}\n\n"
        for name in ("created", "in_progress", "failed")
    ).encode()

    async def refuse_once(request):
        worker.routes["/v1/responses"] = answer()
        reply = web.StreamResponse(headers=SSE)
        await reply.prepare(request)
        for start in range(0, len(stream), 40_000):
            await reply.write(stream[start : start + 40_000])
            await asyncio.sleep(0.005)
        return reply

    worker = await start_worker(routes={"/v1/responses": refuse_once})
    router = await start_router(worker)
    reply = await router.post("/v1/responses", {"model": "demo", "input": "Hi", "stream": True})
    assert reply.body == b"{}"
    assert await router.metric("fallbacks_total", kind="worker_busy") == 1


async def test_a_refusal_after_the_head_has_gone_is_no_success(start_router, start_worker):
    worker = await start_worker(routes={CHAT: streaming(REFUSALS["chat"], pause=1.2)})
    router = await start_router(worker)
    reply = await router.post(CHAT, HELLO | {"stream": True})
    assert (reply.status, reply.body) == (200, REFUSALS["chat"].encode())
    await router.until(lambda: router.metric("request_outcomes_total", status="503"), 1)
    assert await router.metric("replies_total") == 0


async def test_only_a_route_that_streams_is_kept_alive(start_resting, early_keep_alive):
    router, worker, resume = await start_resting()
    worker.routes["/v1/embeddings"] = answer({"data": []})
    form = FormData({"model": "demo", "stream": "true"})
    form.add_field("file", b"sound", filename="a.wav")
    body = {"model": "demo", "input": "Hello", "stream": True}
    embedding = asyncio.create_task(router.post("/v1/embeddings", body))
    await router.until(lambda: router.metric("held_requests"), 1)
    async with router.http.post(f"{router.url}/v1/audio/transcriptions", data=form) as audio:
        assert (await audio.content.readline()).startswith(b":")
    resume()
    assert (await embedding).json == {"data": []}


async def test_retry_after_is_jittered_and_outlasts_a_tenants_limit(start_router, start_worker):
    worker = await start_worker(routes={CHAT: hang})
    tenants = [{"name": "a", "keys": ["a"], "max_requests": 1, "isolated": False}]
    router = await start_router(worker, tenants=tenants, admin_key="admin")
    running = asyncio.create_task(router.post(CHAT, HELLO, key="a"))
    await eventually(lambda: worker.in_flight)
    waits = {
        int((await router.post(CHAT, HELLO, key="a")).headers["retry-after"]) for _ in range(20)
    }
    assert len(waits) > 1 and waits <= set(range(5, 11))
    running.cancel()


@pytest.mark.parametrize(("limit", "status"), [(1, 403), (None, 200)])
async def test_a_background_response_cannot_pass_a_tenants_limit(
    start_router, start_worker, limit, status
):
    worker = await start_worker(routes={"/v1/responses": answer({"id": "resp_1"})})
    tenants = [{"name": "a", "keys": ["a"], "max_requests": limit, "isolated": False}]
    router = await start_router(worker, tenants=tenants, admin_key="admin")
    body = {"model": "demo", "input": "Hello", "background": True}
    assert (await router.post("/v1/responses", body, key="a")).status == status


async def test_held_requests_give_their_memory_to_a_more_urgent_tenant(start_resting):
    tenants = [
        {"name": "chat", "keys": ["chat"], "isolated": False},
        {"name": "batch", "keys": ["batch"], "priority": 1, "isolated": False},
    ]
    router, _, resume = await start_resting(
        tenants=tenants, admin_key="admin", memory_budget_bytes=4 << 20
    )
    large = {"model": "demo", "messages": [{"role": "user", "content": "word " * 30_000}]}

    async def send(key):
        before = await router.metric("holds_total")
        sent = asyncio.create_task(router.post(CHAT, large, key=key))
        while not sent.done() and await router.metric("holds_total") == before:
            await asyncio.sleep(0.01)
        return sent

    batch = [await send("batch")]
    while not batch[-1].done():
        batch.append(await send("batch"))
    assert (await batch.pop()).json["error"]["code"] == "memory_full"
    chats = [await send("chat") for _ in range(3)]
    resume()
    assert [reply.status for reply in await asyncio.gather(*chats)] == [200] * 3
    statuses = [reply.status for reply in await asyncio.gather(*batch)]
    assert statuses[0] == 200 and statuses[-3:] == [429] * 3
