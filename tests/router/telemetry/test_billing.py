"""A token counter holds only real counts, and estimates stand apart."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.engines import CHAT, COMPLETIONS, SSE, answer, hang, without_events, words
from tests.support.router import eventually

PROMPT = {"model": "demo", "prompt": list(range(100))}
COUNTERS = ("prompt", "estimated_prompt", "output", "estimated_output")


async def counted(router):
    await router.until(lambda: router.metric("request_outcomes_total"), 1)
    return [await router.metric(f"request_{name}_tokens_total") for name in COUNTERS]


@pytest.mark.parametrize(("usage", "counts"), [(True, [100, 0, 24, 0]), (False, [100, 0, 0, 5])])
async def test_a_streams_events_are_no_token_count(start_router, start_worker, usage, counts):
    router = await start_router(await start_worker())
    options = {"stream": True, "stream_options": {"include_usage": usage}}
    await router.post(COMPLETIONS, PROMPT | options)
    assert await counted(router) == counts


async def test_a_prompt_known_only_by_its_text_is_an_estimate(start_router, start_worker):
    worker = await start_worker(routes=without_events("llamacpp") | {CHAT: answer()})
    router = await start_router(worker)
    await router.chat(words(100))
    prompt, estimated, *_ = await counted(router)
    assert prompt == 0 < estimated
    for name in ("prompt_tokens_total", "routed_prompt_tokens_total"):
        assert await router.metric(name) == 0
        assert await router.metric(name.replace("prompt", "estimated_prompt")) == estimated


@pytest.mark.parametrize(
    ("event", "counts"),
    [(b"{}", [100, 0, 0, 38]), (b'{"usage":{"completion_tokens":40}}', [100, 0, 40, 0])],
)
async def test_a_stream_that_its_client_left_counts(start_router, start_worker, event, counts):
    async def generate(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        await response.write(b"data: %b\n\n" % event * 40)
        await hang(request)

    router = await start_router(await start_worker(routes={COMPLETIONS: generate}))
    stream = await router.http.post(COMPLETIONS, json=PROMPT | {"stream": True})
    for _ in range(40):
        await stream.content.readuntil(b"\n\n")
    stream.close()
    assert await counted(router) == counts


async def test_an_unstreamed_request_that_its_client_left_counts(start_router, start_worker):
    worker = await start_worker(routes={COMPLETIONS: hang})
    router = await start_router(worker)
    leaving = asyncio.create_task(router.post(COMPLETIONS, PROMPT))
    await eventually(lambda: worker.in_flight)
    leaving.cancel()
    assert await counted(router) == [100, 0, 0, 0]


async def test_a_request_that_a_worker_refused_counts_nothing(start_router, start_worker):
    router = await start_router(await start_worker(routes={COMPLETIONS: answer(status=400)}))
    await router.post(COMPLETIONS, PROMPT)
    assert await counted(router) == [0, 0, 0, 0]


MESSAGE = {"model": "demo", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9}


def message_start(**usage):
    data = json.dumps({"type": "message_start", "message": {"usage": usage}})
    return f"event: message_start\ndata: {data}\n\n".encode()


async def test_sglangs_late_refusal_of_a_message_counts_nothing(start_router, start_worker):
    async def refuse(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        await response.write(message_start(input_tokens=0, output_tokens=0))
        await has_begun.wait()
        await response.write(b'event: error\ndata: {"error":{"type":"overloaded_error"}}\n\n')
        return response

    has_begun = asyncio.Event()
    router = await start_router(await start_worker(routes={"/v1/messages": refuse}))
    stream = await router.http.post("/v1/messages", json=MESSAGE | {"stream": True})
    has_begun.set()
    await stream.read()
    assert await counted(router) == [0, 0, 0, 0]
    assert await router.metric("request_first_token_seconds_count") == 0


async def test_a_stream_that_its_client_left_keeps_its_cached_tokens(start_router, start_worker):
    async def generate(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        await response.write(message_start(input_tokens=4, cache_read_input_tokens=96))
        await response.write(b"event: content_block_start\ndata: {}\n\n")
        await hang(request)

    router = await start_router(await start_worker(routes={"/v1/messages": generate}))
    stream = await router.http.post("/v1/messages", json=MESSAGE | {"stream": True})
    stream.close()
    assert await counted(router) == [100, 0, 0, 0]
    assert await router.metric("request_cached_tokens_total") == 96


async def test_a_usage_in_a_tools_input_is_not_counted(start_router, start_worker):
    call = {"type": "tool_use", "input": {"usage": {"cache_read_input_tokens": 5000}}}
    reply = {"content": [call], "usage": {"input_tokens": 100, "output_tokens": 9}}
    router = await start_router(await start_worker(routes={"/v1/messages": answer(reply)}))
    await router.post("/v1/messages", MESSAGE)
    assert await counted(router) == [100, 0, 9, 0]
    assert await router.metric("request_cached_tokens_total") == 0
