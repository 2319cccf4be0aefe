"""Adapters and context lengths: a request goes only to a worker that can serve it as asked."""

import asyncio

import pytest
from aiohttp import web

from tests.support.engines import COMPLETIONS, answer, words
from tests.support.events import stored_prompt
from tests.support.router import eventually

PROMPT = list(range(100))


@pytest.fixture
def start_engine(start_worker):
    """A worker that treats names and lengths as vLLM or SGLang does, and says what it ran."""

    async def start(kind="vllm", adapters=(), context=100_000, **info):
        async def models(request):
            cards = [{"id": "demo", "owned_by": kind, "max_model_len": context}]
            cards += [{"id": name, "parent": "demo"} for name in worker.adapters]
            return web.json_response({"data": cards})

        async def generate(request):
            body = await request.json()
            name = body.get("model", "demo")
            if kind == "sglang":
                adapter = name.partition(":")[2] or body.get("lora_path")
                if adapter not in (None, *worker.adapters):
                    return web.json_response({"error": "LoRA adapter never loaded"}, status=400)
            elif (adapter := None if name == "demo" else name) not in (None, *worker.adapters):
                return web.json_response({"error": "The model does not exist."}, status=404)
            if worker.hidden_tokens + len(body["prompt"]) + body.get("max_tokens", 1) > context:
                error = f"This model's maximum context length is {context} tokens."
                return web.json_response({"error": error}, status=400)
            return web.json_response({"ran": adapter})

        routes = {"/v1/models": models, COMPLETIONS: generate}
        routes["/kv_event_sources"] = answer(status=404)
        routes["/server_info"] = answer({"model_path": "demo", **info})
        worker = await start_worker(routes=routes)
        worker.adapters = list(adapters)
        worker.hidden_tokens = 0
        return worker

    return start


async def ask(router, count=6, length=100, **fields):
    """The different outcomes of some requests: their status, worker and adapter."""
    bodies = ({"model": "demo", "prompt": [n] * length, **fields} for n in range(count))
    replies = await asyncio.gather(*(router.post(COMPLETIONS, body) for body in bodies))
    return {(r.status, r.headers.get("x-kvrouter-worker"), r.json.get("ran")) for r in replies}


@pytest.mark.parametrize(
    "fields", [{"model": "demo:sql"}, {"lora_path": "sql"}, {"model": "sql", "lora_path": "sql"}]
)
async def test_both_of_sglangs_forms_reach_the_holder_and_its_blocks(
    start_router, start_engine, fields
):
    plain, holder = await start_engine("sglang"), await start_engine("sglang", ["sql"])
    router = await start_router(plain, holder)
    assert await ask(router, **fields) == {(200, holder.id, "sql")}
    assert not plain.sent_to(COMPLETIONS)
    await router.push(holder.id, stored_prompt(PROMPT, lora_name="sql"))
    body = {"model": "demo", "prompt": PROMPT}
    assert (await router.post(COMPLETIONS, body | fields)).overlap == 96
    assert (await router.post(COMPLETIONS, body)).overlap == 0


@pytest.mark.parametrize("fields", [{"model": "demo:sql"}, {"model": "sql"}, {"lora_path": "sql"}])
async def test_sglang_gets_no_adapter_on_responses_where_it_would_run_the_base_model(
    start_router, start_engine, fields
):
    sglang = await start_engine("sglang", ["sql"])
    router = await start_router(sglang)
    body = {"model": "demo", "input": "Hello"}
    refused = await router.post("/v1/responses", body | fields)
    assert (refused.status, refused.json["error"]["code"]) == (400, "adapter_unsupported")
    assert not sglang.sent_to("/v1/responses")
    await router.post("/v1/responses", body)
    assert len(sglang.sent_to("/v1/responses")) == 1


@pytest.mark.parametrize(
    ("path", "heeded"),
    [
        ("/v1/rerank", []),
        ("/v1/classify", []),
        ("/classify", ["lora_path"]),
        ("/v1/score", ["model"]),
        ("/v2/embed", ["model"]),
        ("/v1/messages", ["model"]),
        ("/v1/embeddings", ["model", "lora_path"]),
    ],
)
async def test_sglang_gets_an_adapter_only_in_a_field_that_the_route_reads(
    start_router, start_engine, path, heeded
):
    sglang = await start_engine("sglang", ["sql"])
    sglang.routes[path] = answer()
    router = await start_router(sglang)
    body = {"model": "demo", "input": "Hello"}
    for field, name in {"model": "demo:sql", "lora_path": "sql"}.items():
        reply = await router.post(path, body | {field: name})
        assert reply.status == (200 if field in heeded else 400)
        assert field in heeded or reply.json["error"]["code"] == "adapter_unsupported"
    assert len(sglang.sent_to(path)) == len(heeded)
    assert (await router.post(path, body)).status == 200


async def test_a_transcription_with_an_adapter_goes_only_to_vllm(start_router, start_engine):
    path = "/v1/audio/transcriptions"
    sglang, vllm = await start_engine("sglang", ["sql"]), await start_engine("vllm", ["sql"])
    sglang.routes[path] = vllm.routes[path] = answer()
    router = await start_router(sglang, vllm)

    async def transcribe(model):
        form = f'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n{model}\r\n--b--\r\n'
        headers = {"content-type": "multipart/form-data; boundary=b"}
        return (await router.post(path, form.encode(), headers)).status

    assert [await transcribe(name) for name in ("demo:sql", *["sql"] * 4)] == [400, *[200] * 4]
    assert not sglang.sent_to(path)


async def test_every_listed_name_runs_what_it_says(start_router, start_engine):
    sglang = await start_engine("sglang", ["sql", "chess"])
    vllm = await start_engine("vllm", ["sql"])
    router = await start_router(sglang, vllm)
    names = [card["id"] for card in (await router.ok("GET", "/v1/models"))["data"]]
    assert sorted(names) == ["demo", "demo:chess", "demo:sql", "sql"]
    assert await ask(router, model="sql") == {(200, vllm.id, "sql")}
    assert await ask(router, model="demo:sql") == {(200, sglang.id, "sql")}
    bare = await router.post(COMPLETIONS, {"model": "chess", "prompt": PROMPT})
    assert (bare.status, "'demo:chess'" in bare.message) == (404, True)
    assert (await router.route(PROMPT, "demo", lora_name="chess"))["worker"] == sglang.id


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("vllm", {"model": "new"}),
        ("sglang", {"model": "demo:new"}),
        ("sglang", {"lora_path": "new"}),
    ],
)
async def test_an_adapter_works_as_soon_as_it_is_loaded_and_moved(
    start_router, start_engine, kind, fields
):
    first, second = await start_engine(kind), await start_engine(kind)
    router = await start_router(first, second, probe_seconds=600)
    first.adapters.append("new")
    second.adapters.append("new")
    assert {(status, ran) for status, _, ran in await ask(router, **fields)} == {(200, "new")}
    first.adapters.clear()
    assert await ask(router, **fields) == {(200, second.id, "new")}
    assert await router.metric("fallbacks_total", kind="adapter_gone") > 0
    second.adapters.clear()
    assert {status for status, _, _ in await ask(router, **fields)} <= {400, 404}
    assert {worker["state"] for worker in (await router.workers()).values()} == {"ready"}


async def test_a_question_finds_an_adapter_just_loaded(start_router, start_engine):
    worker = await start_engine()
    router = await start_router(worker, probe_seconds=600)
    worker.adapters.append("new")
    assert (await router.route(PROMPT, "new"))["worker"] == worker.id


async def test_unknown_names_share_their_looks_at_a_worker(start_router, start_engine):
    worker = await start_engine()
    router = await start_router(worker, probe_seconds=600)
    assert await ask(router, 100, model="typo") == {(404, None, None)}
    assert len(worker.sent_to("/v1/models")) < 25


async def test_a_request_goes_where_its_prompt_and_output_fit(start_router, start_engine):
    short, long = await start_engine(context=200), await start_engine(context=1000)
    router = await start_router(short, long)
    assert await ask(router, length=200) == {(200, long.id, None)}
    assert await ask(router, max_tokens=101) == {(200, long.id, None)}
    assert await ask(router, length=2000) == {(400, long.id, None)}
    assert (await router.route(range(300), "demo"))["worker"] == long.id
    assert not short.sent_to(COMPLETIONS)
    assert (await router.route(PROMPT, "demo", exclude=[long.id]))["worker"] == short.id
    await long.stop()
    await router.until_state(long.id, "unhealthy")
    reply = await router.post(COMPLETIONS, {"model": "demo", "prompt": [1] * 300})
    assert (reply.status, "limited to 200 tokens" in reply.message) == (503, True)


async def test_a_prompt_longer_than_it_looked_moves_to_a_longer_context(start_router, start_engine):
    workers = [await start_engine(context=context) for context in (200, 200, 1000)]
    for worker in workers:
        worker.hidden_tokens = 500
    router = await start_router(*workers)
    assert await ask(router) == {(200, workers[2].id, None)}
    assert await router.metric("fallbacks_total", kind="context_too_short") > 0


async def test_sglang_without_its_cache_is_told_so_and_not_to_turn_events_on(
    start_router, start_engine
):
    worker = await start_engine("sglang", disable_radix_cache=True)
    problems = await (await start_router(worker)).problems(worker.id)
    assert problems == {"prefix_caching_off": "Start SGLang without --disable-radix-cache."}


@pytest.mark.parametrize(("reports", "checked"), [(True, 1), (False, 0)])
async def test_sglangs_zero_is_no_miss_while_its_cache_report_is_off(
    start_router, start_engine, reports, checked
):
    worker = await start_engine("sglang", enable_cache_report=reports)
    usage = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 0}}
    worker.routes["/v1/responses"] = answer({"usage": usage})
    router = await start_router(worker)
    await router.ok("POST", "/v1/responses", {"model": "demo", "input": words(100)})
    assert await router.metric("checked_replies_total") == checked


@pytest.mark.parametrize(("kind", "name"), [("vllm", "sql"), ("sglang", "demo:sql")])
async def test_a_named_prefix_is_warmed_with_its_adapter(start_router, start_engine, kind, name):
    worker = await start_engine(kind, ["sql"])
    router = await start_router(worker)
    prefix = {"id": "p", "model": "demo", "lora_name": "sql", "token_ids": PROMPT}
    await router.ok("POST", "/v1/prefixes", prefix)
    await eventually(lambda: bool(worker.sent_to(COMPLETIONS)))
    assert worker.sent_to(COMPLETIONS)[0].json["model"] == name
