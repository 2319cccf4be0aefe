"""Which source of tokens is asked, and which is believed, on each API."""

import json

import pytest
from aiohttp import web

from tests.support.engines import CHAT, answer
from tests.support.router import eventually
from tests.support.tokenizer import write_letter_tokenizer

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
USER = {"role": "user", "content": "hi"}
TOOL_TURN = [
    USER,
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "hm", "signature": "s"},
            {"type": "tool_use", "id": "c1", "name": "f", "input": {"a": 1}},
        ],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "ok"}]},
]
BODIES = {
    "chat": {"model": "demo", "messages": [USER]},
    "messages": {"model": "demo", "system": "s", "messages": [USER]},
    "responses": {"model": "demo", "instructions": "s", "input": "hi"},
}
ODD_CHAT = {"model": "demo", "messages": [{"role": "user", "content": "odd"}]}
TEAMS = "abcdefghij"


async def tokenize(request):
    body = await request.json()
    text = body.get("prompt") or "".join(
        f"{m['role']}: {m.get('content')}\n" for m in body["messages"]
    )
    return web.json_response({"tokens": list(text.encode("ascii", errors="replace"))})


def counting(tokens):
    return answer({"usage": {"input_tokens": tokens}})


async def ask(router, body, path="/v1/overlap"):
    reply = await router.ok("POST", path, body)
    return reply["prompt_tokens"], reply.get("exact", True)


@pytest.fixture
def folder(tmp_path):
    return write_letter_tokenizer(tmp_path / "tokenizer")


async def test_a_question_may_be_a_body_of_any_api(start_router, folder):
    router = await start_router(tokenizer=folder)
    await router.add("a", "demo")
    for api, body in BODIES.items():
        expected = len("user: hi\n" if api == "chat" else "system: s\nuser: hi\n"), True
        for path in ("/v1/route", "/v1/overlap"):
            assert await ask(router, body, path) == expected
            assert await ask(router, body | {"api": api}, path) == expected
    assert await ask(router, BODIES["messages"] | {"api": "chat"}) == (9, True)
    for wrong in ({"api": "responses"}, {"api": "gemini"}):
        assert (await router.post("/v1/route", BODIES["chat"] | wrong)).status == 400


async def test_an_estimate_says_so_in_both_questions(router):
    await router.add("a", "demo")
    for path in ("/v1/route", "/v1/overlap"):
        assert (await ask(router, BODIES["responses"], path))[1] is False


@pytest.mark.parametrize("body", [{"messages": [{}]}, {"messages": 3}, {"input": [{"type": []}]}])
async def test_a_malformed_body_is_left_for_the_engine_to_refuse(start_router, start_worker, body):
    refusing = dict.fromkeys([MESSAGES, RESPONSES], answer(status=422))
    router = await start_router(await start_worker(routes=refusing))
    for path in refusing:
        assert (await router.post(path, body | {"model": "demo"})).status == 422


@pytest.mark.parametrize(("api", "path"), [("messages", MESSAGES), ("responses", RESPONSES)])
async def test_a_render_route_gets_the_original_body(start_router, start_worker, api, path):
    worker = await start_worker(routes={f"{path}/render": answer({"token_ids": [1, 2, 3]})})
    router = await start_router(worker)
    assert await ask(router, BODIES[api] | {"api": api}) == (3, True)
    (seen,) = worker.sent_to(f"{path}/render")
    assert BODIES[api].items() <= seen.json.items() and "api" not in seen.json


async def test_tokenize_gets_a_valid_chat_with_its_reasoning(start_router, start_worker):
    worker = await start_worker(routes={"/tokenize": tokenize})
    router = await start_router(worker)
    await ask(router, {"model": "demo", "messages": TOOL_TURN, "output_config": {"effort": "low"}})
    sent = worker.sent_to("/tokenize")[-1].json
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    assert sent["messages"][1:] == [
        {"role": "assistant", "reasoning": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "ok"},
    ]
    assert sent["chat_template_kwargs"] == {"reasoning_effort": "low", "enable_thinking": True}
    thought = {"role": "assistant", "content": "a", "reasoning_content": "hm"}
    await ask(router, {"model": "demo", "messages": [USER, thought, USER]})
    assert worker.sent_to("/tokenize")[-1].json["messages"][1]["reasoning"] == "hm"
    typed = {"role": "user", "content": [{"type": "input_text", "text": "a"}]}
    await ask(router, {"model": "demo", "input": [typed]})
    (message,) = worker.sent_to("/tokenize")[-1].json["messages"]
    assert message["content"] == [{"type": "text", "text": "a"}]


async def test_trials_show_that_the_workers_template_wants_system_first(start_router, start_worker):
    async def strict(request):
        later = (await request.json())["messages"][1:]
        if any(message["role"] == "system" for message in later):
            return web.Response(status=400)
        return await tokenize(request)

    router = await start_router(
        await start_worker(routes={"/tokenize": strict}), tokenize_seconds=30
    )
    body = BODIES["messages"] | {"messages": [USER, {"role": "system", "content": "n"}]}
    assert await ask(router, body) == (len("system: sn\nuser: hi\n"), True)


async def test_repeated_refusals_are_a_problem(start_router, start_worker):
    worker = await start_worker(routes={"/tokenize": answer(status=400)})
    router = await start_router(worker)
    for _ in range(3):
        assert (await ask(router, BODIES["messages"]))[1] is False
    assert "3 messages requests" in await router.until_problem(worker.id, "tokenizing_failed")


async def test_a_replys_count_overrules_both_sources_on_its_api_alone(
    start_router, start_worker, folder
):
    worker = await start_worker(routes={"/tokenize": tokenize, MESSAGES: counting(99)})
    router = await start_router(worker, tokenizer=folder)
    for _ in range(2):
        await router.ok("POST", MESSAGES, BODIES["messages"])
    assert await router.metric("tokenizations_total", route="messages", source="worker") == 1
    exact = {api: (await ask(router, body))[1] for api, body in BODIES.items()}
    assert exact == {"chat": True, "messages": False, "responses": True}
    assert "counted 99" in await router.until_problem(worker.id, "tokens_differ")


async def test_replies_restore_local_tokens_that_a_wrong_worker_put_in_doubt(
    start_router, start_worker, folder
):
    routes = {"/tokenize": answer({"tokens": [1, 2]}), CHAT: counting(len("user: hi\n"))}
    router = await start_router(await start_worker(routes=routes), tokenizer=folder)

    async def is_local_again():
        await router.ok("POST", CHAT, BODIES["chat"])
        return await router.metric("tokenizations_total", source="worker")

    await eventually(is_local_again)
    assert await ask(router, BODIES["chat"]) == (9, True)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", {"model_type": "gpt_oss"}),
        ("config.json", {"architectures": ["DeepseekV32ForCausalLM"]}),
        ("tekken.json", {}),
    ],
)
async def test_a_model_that_is_rendered_by_code_is_asked_of_the_worker(
    start_router, start_worker, folder, tmp_path, file, content
):
    (tmp_path / "tokenizer" / file).write_text(json.dumps(content))
    routes = {"/tokenize": tokenize, f"{CHAT}/render": answer({"token_ids": [1, 2, 3]})}
    worker = await start_worker(routes=routes)
    router = await start_router(worker, tokenizer=folder)
    assert await ask(router, BODIES["chat"]) == (3, True)
    assert await router.problems(worker.id) == {}


async def test_each_engine_joins_parts_its_own_way(start_router, tmp_path):
    template = "{{ messages[0].content | replace(' ', '   ') }}"
    router = await start_router(tokenizer=write_letter_tokenizer(tmp_path / "t", template))
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    for engine, length in (("vllm", 3), ("sglang", 5)):
        await router.add(engine, engine, engine=engine)
        assert await ask(router, {"model": engine, "messages": parts}) == (length, True)


async def test_a_chat_that_brings_its_own_tokens_puts_no_other_in_doubt(
    start_router, start_worker, folder
):
    worker = await start_worker(routes={"/tokenize": tokenize, CHAT: counting(3)})
    router = await start_router(worker, tokenizer=folder)
    odd = BODIES["chat"] | {"input_ids": [1, 2, 3]}
    await router.ok("POST", CHAT, odd)
    assert [(await ask(router, body))[1] for body in (odd, BODIES["chat"])] == [False, True]
    assert await router.metric("tokenizations_total", source="worker") == 0


async def sources_for(router, tenant, body=BODIES["chat"]):
    """Send a chat as this tenant, and return where its tokens came from."""
    before = await router.metric("tokenizations_total", source="worker")
    assert (await router.post(CHAT, body, {"x-team": tenant})).status == 200
    return (
        "worker"
        if await router.metric("tokenizations_total", source="worker") > before
        else "local"
    )


@pytest.fixture
def start_with_odd_bodies(start_router, start_worker, folder):
    """The word `odd` gets one more token than the router gives it, in a reply or on /tokenize."""

    async def start(shown_by):
        async def tokens_of(request, route):
            tokens = json.loads((await tokenize(request)).body)["tokens"]
            return tokens + [7] * (route == shown_by and b"odd" in await request.read())

        async def chat(request):
            usage = {"prompt_tokens": len(await tokens_of(request, CHAT))}
            return web.json_response({"usage": usage} if shown_by == CHAT else {})

        async def listed(request):
            return web.json_response({"tokens": await tokens_of(request, "/tokenize")})

        worker = await start_worker(routes={"/tokenize": listed, CHAT: chat})
        tenants = [{"name": name, "isolated": False} for name in TEAMS]
        router = await start_router(
            worker, tokenizer=folder, tenants=tenants, tenant_header="x-team"
        )
        return router, worker

    return start


@pytest.mark.parametrize("shown_by", [CHAT, "/tokenize"])
async def test_an_odd_body_puts_only_its_own_tenant_in_doubt(start_with_odd_bodies, shown_by):
    router, worker = await start_with_odd_bodies(shown_by)
    assert await sources_for(router, "a", ODD_CHAT) == "local"
    problem = await router.until_problem(worker.id, "tokens_differ")
    assert await sources_for(router, "a", ODD_CHAT) == "worker"
    assert await sources_for(router, "b") == "local"
    assert (await router.post("/v1/overlap", BODIES["chat"], {"x-team": "b"})).json.get(
        "exact", True
    )
    assert "tenant 'a'" in problem


async def test_a_miscount_that_many_tenants_meet_counts_for_all(start_with_odd_bodies):
    router, _ = await start_with_odd_bodies(CHAT)
    *many, last = TEAMS
    assert [await sources_for(router, name, ODD_CHAT) for name in many] == ["local"] * 9
    assert await sources_for(router, last) == "worker"


@pytest.mark.parametrize("flag", ["perhaps", 2, [True], "\ud800"], ids=ascii)
async def test_a_flag_that_is_no_bool_is_left_for_the_engine_to_refuse(
    start_router, start_worker, flag
):
    router = await start_router(await start_worker(routes={CHAT: answer(status=422)}))
    assert (await router.post(CHAT, BODIES["chat"] | {"stream": flag})).status == 422
