"""The routes beside generation, the model list, and errors in Anthropic's shape."""

import aiohttp
import anthropic
import pytest

from router.prompts.apis import APIS, TOKENIZER_ROUTES
from tests.support.engines import answer

JSON_ROUTES = [*TOKENIZER_ROUTES, *(path for path, api in APIS.items() if api.reads_as == "json")]
HELLO = [{"role": "user", "content": "Hello"}]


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
    router = await start_router(api_key="k")
    await router.add("a")
    async with anthropic.AsyncAnthropic(base_url=router.url, api_key=key, max_retries=0) as client:
        with pytest.raises(anthropic.APIStatusError) as raised:
            await client.messages.create(model=model, messages=HELLO, max_tokens=1)
    assert raised.value.status_code == status
    assert anthropic.types.ErrorResponse.model_validate(raised.value.body).error.message
