"""The routes beside generation, the model list, and errors in Anthropic's shape."""

import asyncio

import aiohttp
import anthropic
import pytest

from api.proxy import unscheduled
from router.engines.apis import APIS, TOKENIZER_ROUTES
from tests.support.engines import answer, hang, hang_up, open_stream
from tests.support.router import PATIENCE_SECONDS, eventually

JSON_ROUTES = [*TOKENIZER_ROUTES, *(path for path, api in APIS.items() if api.reads_as == "json")]
HELLO = [{"role": "user", "content": "Hello"}]
STORED = "/v1/responses/resp_1"
UNSCHEDULED = [("POST", "/tokenize"), ("GET", STORED)]
PATIENCE = aiohttp.ClientTimeout(PATIENCE_SECONDS)


async def test_each_goes_unchanged_to_a_worker_of_its_model(start_router, start_worker):
    routes = dict.fromkeys(JSON_ROUTES, answer({"served": True}))
    other, worker = [await start_worker(model=name, routes=routes) for name in ("demo", "ranker")]
    router = await start_router(other, worker)
    body = b'{"model":  "ranker", "query": "q", "documents": ["a"], "tokens": [1, 2]}'
    for path in JSON_ROUTES:
        reply = await router.post(path + "?beta=true", body)
        assert (reply.status, reply.worker, reply.json) == (200, worker.id, {"served": True}), path
        assert worker.sent_to(path)[-1].body == body
        assert (await router.post(path, {"model": "absent"})).status == 404
    assert await router.active() == 0


async def test_counting_tokens_passes_over_a_failing_worker_and_is_no_decision(
    start_router, start_worker
):
    path = "/v1/messages/count_tokens"
    replies = (answer(status=500), answer({"input_tokens": 7}))
    router = await start_router(*[await start_worker(routes={path: each}) for each in replies])
    async with anthropic.AsyncAnthropic(base_url=router.url, api_key="k", max_retries=0) as client:
        for _ in range(6):
            counted = await client.messages.count_tokens(model="demo", messages=HELLO)
            assert counted.input_tokens == 7
    assert await router.metric("decisions_total") == 0


@pytest.fixture
def serving(start_router, start_worker):
    """A router whose one worker has the stored response, and gives clients' calls to `handler`."""

    async def serving(handler):
        async def stored(request):
            is_search = "stream" not in request.query
            return await (answer() if is_search else handler)(request)

        worker = await start_worker()
        router = await start_router(worker)
        worker.routes |= {"/tokenize": stored, STORED: stored}
        return router

    return serving


def allow_silence(monkeypatch, seconds):
    monkeypatch.setattr(unscheduled, "_TOKENIZER_SILENCE_SECONDS", seconds)
    monkeypatch.setattr(unscheduled, "_STORED_SILENCE_SECONDS", seconds)


def ask(router, method, path):
    body = {"model": "demo"} if method == "POST" else None
    return router.http.request(method, path + "?stream=true", json=body, timeout=PATIENCE)


@pytest.mark.parametrize(("method", "path"), UNSCHEDULED)
@pytest.mark.parametrize("mishap", [hang_up, pytest.param(hang, id="silence")])
async def test_a_reply_that_breaks_off_is_cut_for_the_client_too(
    serving, monkeypatch, method, path, mishap
):
    async def break_off(request):
        await open_stream(request)
        await has_begun.wait()
        await mishap(request)

    if mishap is hang:
        allow_silence(monkeypatch, 0.4)
    has_begun = asyncio.Event()
    router = await serving(break_off)
    async with ask(router, method, path) as reply:
        has_begun.set()
        assert reply.status == 200
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()
    assert await router.metric("fallbacks_total", kind="stream_cut") == 1


@pytest.mark.parametrize(
    ("method", "path", "status"), [("POST", "/tokenize", 502), ("GET", STORED, 503)]
)
async def test_a_worker_that_never_answers_is_given_up(serving, monkeypatch, method, path, status):
    allow_silence(monkeypatch, 0.01)
    async with ask(await serving(hang), method, path) as reply:
        assert (reply.status, "did not answer in time" in await reply.text()) == (status, True)


async def test_a_client_that_leaves_just_as_a_chunk_arrives_frees_its_worker(serving):
    streams = []

    async def stream(request):
        streams.append(await open_stream(request))
        try:
            await hang(request)
        finally:
            streams.clear()

    router = await serving(stream)
    reader, writer = await asyncio.open_connection("127.0.0.1", router.url.rpartition(":")[2])
    writer.write(f"GET {STORED}?stream=true HTTP/1.1\r\n\r\n".encode())
    await reader.readuntil(b"choices")
    # Neither call yields, so the router learns of both in one turn of the loop.
    await streams[0].write(b"data: {}\n\n")
    writer.write_eof()
    await eventually(lambda: not streams)
    writer.close()


async def test_audio_goes_by_the_model_in_its_form(start_router, start_worker):
    path = "/v1/audio/transcriptions"
    worker = await start_worker(model="whisper", routes={path: answer({"text": "hi"})})
    router = await start_router(await start_worker(), worker)
    sound = b'\xff\xfe\r\nContent-Disposition: form-data; name="model"\r\n\r\ndemo\r\n' * 999
    form = aiohttp.FormData()
    form.add_field("file", sound, filename="model")
    form.add_field("model", "whisper")
    assert (await router.post(path, form)).worker == worker.id
    (seen,) = worker.sent_to(path)
    assert sound in seen.body and seen.headers["content-type"].startswith("multipart/form-data")
    assert "multipart" in (await router.post(path, {"model": "whisper"})).message


async def test_the_model_list_keeps_the_engines_fields_and_the_shortest_context(
    start_router, start_worker
):
    def listing(length):
        base = {"id": "demo", "root": "demo-7b", "max_model_len": length}
        adapter = {"id": "sql", "parent": "demo", "max_model_len": None}
        return {"/v1/models": answer({"data": [base, adapter]})}

    router = await start_router(*[await start_worker(routes=listing(n)) for n in (8192, 4096)])
    base, adapter = (await router.ok("GET", "/v1/models"))["data"]
    assert (base["root"], base["max_model_len"], adapter["max_model_len"]) == (
        "demo-7b",
        4096,
        4096,
    )
    assert await router.ok("GET", "/v1/models/demo") == base


@pytest.mark.parametrize(
    ("key", "model", "status"), [("wrong", "m", 401), ("k", "absent", 404), ("k", "m", 503)]
)
async def test_the_routers_own_errors_parse_in_anthropics_client(start_router, key, model, status):
    router = await start_router(api_key="k", admin_key="admin")
    await router.add("a")
    async with anthropic.AsyncAnthropic(base_url=router.url, api_key=key, max_retries=0) as client:
        with pytest.raises(anthropic.APIStatusError) as raised:
            await client.messages.create(model=model, messages=HELLO, max_tokens=1)
    assert raised.value.status_code == status
    assert anthropic.types.ErrorResponse.model_validate(raised.value.body).error.message
