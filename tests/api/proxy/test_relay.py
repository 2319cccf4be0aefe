import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from tests.support.engines import (
    CHAT,
    answer,
    ending_when,
    hang,
    hang_up,
    open_stream,
    stream_for_ever,
    without_events,
    words,
)
from tests.support.router import eventually

HELLO = {"model": "demo", "messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture
async def worker(start_worker):
    return await start_worker()


@pytest.fixture
async def router(start_router, worker):
    return await start_router(worker)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("salted", [False, True])
async def test_conversations_return_to_their_worker_with_exact_hits(
    start_router, start_worker, stream, salted
):
    import openai  # here, since it takes seconds

    workers = {worker.id: worker for worker in [await start_worker() for _ in range(3)]}
    router = await start_router(*workers.values())
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="unused") as client:
        for name in "abc":
            messages, served_by = [], set()
            for turn in range(3):
                messages.append({"role": "user", "content": words(60, f"{name}{turn}-")})
                raw = await client.chat.completions.with_raw_response.create(
                    model="demo",
                    messages=messages,
                    extra_body={"cache_salt": name} if salted else None,
                    **(
                        {"stream": True, "stream_options": {"include_usage": True}}
                        if stream
                        else {}
                    ),
                )
                last = [chunk async for chunk in raw.parse()][-1] if stream else raw.parse()
                cached = last.usage.prompt_tokens_details.cached_tokens
                assert int(raw.headers["x-kvrouter-overlap-tokens"]) == cached
                assert (cached > 0) == (turn > 0)
                served_by.add(id := raw.headers["x-kvrouter-worker"])
                await router.until_applied(id, workers[id].engine.publisher.last_seq)
            assert len(served_by) == 1
    assert await router.metric("exact_replies_total") == await router.metric("replies_total") == 9
    assert await router.metric("time_to_first_token_seconds_count") == 9 * stream


@pytest.mark.parametrize(
    "path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"]
)
async def test_bytes_and_headers_pass_unchanged(router, worker, path):
    async def reply(request):
        headers = [("x-engine", "1"), ("x-engine", "2"), ("x-kvrouter-worker", "forged")]
        return web.Response(
            status=201, body=b'{ "z":1,  "a":2 }', content_type="application/x-odd", headers=headers
        )

    worker.routes[path] = reply
    body = b'{ "z": 1.10, "prompt": [1,  2], "input": "\\u00e9", "n": 3, "model": "demo" }'
    trace = {"traceparent": "00-" + "1" * 32 + "-" + "2" * 16 + "-01", "x-request-id": "mine"}
    steering = {
        "x-kvrouter-worker": "x",
        "x-data-parallel-rank": "1",
        "x-prefiller-host-port": "127.0.0.1:1",
    }
    got = await router.post(path, body, trace | steering)

    (seen,) = worker.sent_to(path)
    assert seen.body == body
    assert {name: seen.headers.get(name) for name in trace | steering} == trace | dict.fromkeys(
        steering
    )
    assert (got.status, got.body, got.headers["content-type"]) == (
        201,
        b'{ "z":1,  "a":2 }',
        "application/x-odd",
    )
    assert (got.headers.getall("x-engine"), got.headers.getall("x-kvrouter-worker")) == (
        ["1", "2"],
        [worker.id],
    )
    assert got.headers["x-request-id"] == "mine"


@pytest.mark.parametrize(
    "odd",
    [
        '"messages": [{"role": "user", "content": "\\ud83d"}], "cache_salt": "\\ud83d"',
        '"messages": [{"role": "user", "content": "x"}], "temperature": NaN',
        '"messages": "x", "prompt": {"a": 1}, "input": 7, "tools": 3, "system": [1, {"text": 2}]',
        '"messages": [1, {"content": [2, {"type": []}, {"type": "text"}]}], "prompt": [[-1]]',
        '"messages": [{"role": "user"}], "chat_template_kwargs": 5, "prompt": [], "input": [{}]',
        '"previous_response_id": [], "truncate_prompt_tokens": "x", "cache_salt": 1',
    ],
)
async def test_an_odd_body_is_left_for_the_engine_to_judge(router, worker, odd):
    for path in (CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"):
        worker.routes[path] = answer({"judged": True}, 422)
        reply = await router.post(path, f'{{"model": "demo", {odd}}}'.encode())
        assert (reply.status, reply.json) == (422, {"judged": True})


async def test_a_stream_is_relayed_as_it_comes(router, worker):
    go_on = asyncio.Event()

    worker.routes[CHAT] = ending_when(go_on, b"data: [DONE]\r\n\r\n")
    async with router.http.post(CHAT, json=HELLO | {"stream": True}) as response:
        assert await response.content.readuntil(b"\n\n") == b'data: {"choices":[]}\n\n'
        assert await router.active() == 1
        go_on.set()
        assert await response.read() == b"data: [DONE]\r\n\r\n"
    assert await router.active() == 0


async def test_a_client_that_leaves_at_the_last_event_was_served(router, worker):
    async def slow_to_end(request):
        response = await open_stream(request)
        await response.write(b'data: {"usage":{"prompt_tokens":1}}\n\ndata: [DONE]\n\n')
        await hang(request)

    worker.routes[CHAT] = slow_to_end
    async with router.http.post(CHAT, json=HELLO | {"stream": True}) as response:
        await response.content.readuntil(b"[DONE]")
    await router.until(lambda: router.metric("requests_total", route="chat"), 1)
    assert await router.metric("requests_total", route="chat", status="200") == 1
    assert await router.metric("replies_total") == 1
    assert await router.active() == 0


async def test_a_cut_stream_does_not_look_complete_and_is_not_retried(start_router, start_worker):
    async def die_midway(request):
        await open_stream(request)
        await hang_up(request)

    workers = [await start_worker(routes={CHAT: die_midway}) for _ in range(2)]
    router = await start_router(*workers)
    with pytest.raises(aiohttp.ClientPayloadError):
        await router.post(CHAT, HELLO | {"stream": True})
    assert sum(len(worker.sent_to(CHAT)) for worker in workers) == 1
    assert await router.active() == 0


async def test_a_4xx_is_relayed_and_is_no_worker_failure(start_router, start_worker):
    workers = [
        await start_worker(routes={CHAT: answer({"error": "too long"}, 400)}) for _ in range(2)
    ]
    router = await start_router(*workers)
    for _ in range(20):
        reply = await router.post(CHAT, HELLO | {"stream": True})
        assert (reply.status, reply.json) == (400, {"error": "too long"})
    assert sum(len(worker.sent_to(CHAT)) for worker in workers) == 20
    assert await router.metric("worker_ejections_total") == 0


@pytest.mark.parametrize("fault", [answer(status=500), hang_up], ids=["500", "hang-up"])
async def test_a_failing_warm_worker_is_passed_over_and_ejected(start_router, start_worker, fault):
    workers = {worker.id: worker for worker in [await start_worker() for _ in range(2)]}
    router = await start_router(*workers.values())
    warm = workers[(await router.chat(words(2000))).worker]
    await router.until_applied(warm.id, 0)
    warm.routes[CHAT] = fault
    for _ in range(20):
        reply = await router.chat(
            words(2000) if not await router.metric("fallbacks_total", kind="retried") else "hi"
        )
        assert (reply.status, reply.worker != warm.id) == (200, True)
    assert await router.metric("worker_ejections_total", worker=warm.id) >= 1
    assert await router.active() == 0


async def test_when_every_worker_fails_the_client_learns_why(router, worker):
    worker.routes[CHAT] = hang_up
    reply = await router.post(CHAT, HELLO)
    assert (reply.status, worker.id in reply.message) == (502, True)
    worker.routes[CHAT] = answer({"error": "its own words"}, 500)
    for _ in range(5):
        reply = await router.post(CHAT, HELLO)
        assert (reply.status, reply.json) == (500, {"error": "its own words"})


@pytest.mark.slow
async def test_a_thousand_aborts_cancel_upstream_and_leave_no_load(start_router, start_worker):
    async def by_case(request):
        case = (await request.json())["case"]
        if case == "retry" and request.headers["x-request-id"] not in failed:
            failed.add(request.headers["x-request-id"])
            return await hang_up(request)
        return await (stream_for_ever if case == "mid-stream" else hang)(request)

    failed = set()
    workers = [await start_worker(routes={CHAT: by_case}) for _ in range(2)]
    router = await start_router(*workers)

    async def ask(case):
        return await router.post(CHAT, HELLO | {"case": case, "stream": case != "plain"})

    for cases in [["plain", "mid-stream", "before-headers"] * 83] * 4 + [["retry"] * 2] * 2:
        asking = [asyncio.create_task(ask(case)) for case in cases]
        await eventually(lambda cases=cases: sum(w.in_flight for w in workers) == len(cases))
        for task in asking:
            task.cancel()
        await eventually(lambda: sum(worker.in_flight for worker in workers) == 0)
        await asyncio.gather(*asking, return_exceptions=True)
    await router.until(router.active, 0)
    assert await router.metric("requests_total", status="499") == 1000
    assert await router.metric("fallbacks_total", kind="retried") > 0


@pytest.mark.slow
async def test_a_thousand_streams_stay_open_at_once(router, worker):
    worker.routes[CHAT] = stream_for_ever
    opening = (router.http.post(CHAT, json=HELLO | {"stream": True}) for _ in range(1000))
    streams = await asyncio.gather(*opening)
    assert worker.in_flight == await router.active() == 1000
    for stream in streams:
        stream.close()
    await router.until(router.active, 0)


async def test_a_response_is_continued_where_it_was_made(start_router, start_worker):
    async def respond(request):
        made.append(f"resp_{len(made)}")
        created = {"type": "response.created", "response": {"id": made[-1]}}
        if (await request.json())["stream"]:
            return web.Response(text=f"event: response.created\ndata: {json.dumps(created)}\n\n")
        return web.json_response({"id": made[-1], "output": [{"id": "msg_1"}]})

    made = []
    router = await start_router(
        *[await start_worker(routes={"/v1/responses": respond}) for _ in range(3)]
    )
    served_by = set()
    for turn in range(6):
        body = {"model": "demo", "input": words(50, turn), "stream": turn % 2 == 1}
        reply = await router.post(
            "/v1/responses", body | {"previous_response_id": made[-1] if made else None}
        )
        served_by.add(reply.worker)
    assert (len(served_by), reply.headers["x-kvrouter-reason"]) == (1, "previous_response")


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, "messages"),
        ("/v1/messages", "messages"),
        ("/v1/responses", "input"),
        ("/v1/completions", "prompt"),
    ],
)
async def test_conversations_stay_together_without_events(
    start_router, start_worker, owner, path, field
):
    routes = without_events(owner) | {path: answer()}
    router = await start_router(*[await start_worker(routes=routes) for _ in range(3)])
    served_by = {name: set() for name in "abcd"}
    for turns in range(1, 4):
        for name, workers in served_by.items():
            texts = [words(100, f"{name}{turn}-") for turn in range(turns)]
            value = (
                " ".join(texts)
                if field == "prompt"
                else [{"role": "user", "content": t} for t in texts]
            )
            reply = await router.post(path, {"model": "demo", field: value})
            assert (reply.overlap > 0) == (turns > 1)
            workers.add(reply.worker)
    assert [len(workers) for workers in served_by.values()] == [1] * 4
    assert len(set.union(*served_by.values())) > 1


async def test_affinity_expires(start_router, start_worker):
    router = await start_router(
        await start_worker(routes=without_events("llamacpp")), affinity_seconds=4
    )
    await router.chat(words(100))
    question = {
        "model": "demo",
        "messages": [{"role": "user", "content": words(100)}],
        "explain": True,
    }

    async def reason():
        return (await router.ok("POST", "/v1/route", question))["reason"]

    assert await reason() == "text_prefix"
    await router.until(reason, "no_overlap")


async def test_a_burst_on_a_new_prefix_stays_together_before_its_events(start_router, start_worker):
    async def prefill(request):
        await asyncio.sleep(0.3)  # An instant prefill would be free to repeat elsewhere.
        await stream_for_ever(request)

    workers = [await start_worker(routes={"/v1/completions": prefill}) for _ in range(4)]
    router = await start_router(*workers)
    bodies = [{"model": "demo", "prompt": [*range(8000), n], "stream": True} for n in range(8)]
    streams = await asyncio.gather(
        *(router.http.post("/v1/completions", json=body) for body in bodies)
    )
    assert sorted(worker.in_flight for worker in workers) == [0, 0, 0, 8]
    for stream in streams:
        stream.close()


async def test_sigterm_lets_a_running_stream_finish(start_process, start_worker):
    go_on = asyncio.Event()

    async def is_closed():
        try:
            async with aiohttp.request("GET", f"{router.url}/readyz"):
                return False
        except aiohttp.ClientConnectionError:
            return True

    worker = await start_worker(routes={CHAT: ending_when(go_on, b"data: [DONE]\n\n")})
    router = await start_process("--worker", worker.url)
    async with router.http.post(CHAT, json=HELLO | {"stream": True}) as response:
        stopping = asyncio.create_task(router.stop())
        await eventually(is_closed)
        go_on.set()
        assert (await response.read()).endswith(b"data: [DONE]\n\n")
    assert await stopping == 0
