"""Engines that are newer than the rendering rules, and fleets that are being rolled out."""

import random

import pytest
from aiohttp import web

from api.commands.demo.engine import tokens_of
from router.engines.build import EngineBuild
from router.engines.known import ENGINES
from router.engines.rendering.common import TemplateTraits
from tests.support.engines import CHAT, answer, words
from tests.support.router import eventually, until_passes
from tests.support.tokenizer import write_letter_tokenizer

ASKING = {"role": "user", "content": "Find a tool"}
FOUND = {"type": "tool_search_output", "call_id": "c", "tools": []}


def in_a_result(*blocks):
    result = {"type": "tool_result", "tool_use_id": "c", "content": list(blocks)}
    return {"messages": [{"role": "user", "content": [result]}]}


def as_chat(api, body, release):
    convert = ENGINES["vllm"].rendering.conversions[api]
    return convert(body, TemplateTraits(build=EngineBuild(release)))


def test_tool_references_come_before_the_text_from_0_34():
    reference, text = {"type": "tool_reference", "name": "f"}, {"type": "text", "text": "t"}
    body = in_a_result(text, reference)
    old, new = (as_chat("messages", body, release)["messages"] for release in ("0.33", "0.34"))
    assert [message["content"] for message in old] == ["t", [reference]]
    assert [message["content"] for message in new] == [[reference, text]]


def test_thinking_only_between_tools_is_thinking_switched_off():
    body = {"messages": [ASKING], "thinking": {"type": "between_tools"}}
    assert as_chat("messages", body, "0.36")["reasoning_effort"] == "none"


def test_custom_tools_have_namespaces_and_grammars_from_0_36():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: X"}
    custom = {"type": "custom", "name": "patch", "description": "Edits.", "format": grammar}
    call = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "namespace": "fs"}
    body = {"input": [call], "tools": [{"type": "namespace", "name": "fs", "tools": [custom]}]}
    old, new = (as_chat("responses", body, release) for release in ("0.35.0", "0.36.0"))
    assert (old["tools"], old["messages"][0]["tool_calls"][0]["function"]["name"]) == ([], "patch")
    function = new["tools"][0]["function"]
    assert (
        function["name"] == new["messages"][0]["tool_calls"][0]["function"]["name"] == "fs__patch"
    )
    assert function["description"] == (
        "Edits.\n\nThe `input` argument must match this lark grammar:\nstart: X"
    )
    assert "freeform" not in str(function["parameters"])


def test_a_client_searches_for_tools_by_a_function_from_0_35():
    tools = [{"type": "tool_search", "execution": side} for side in ("client", "server")]
    call = {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "x"}}
    chat = as_chat("responses", {"input": [call], "tools": tools}, "0.35.0")
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["tool_search"]
    assert chat["messages"][0]["tool_calls"][0]["function"]["arguments"] == {"query": "x"}


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("responses", {"input": [ASKING, FOUND]}),
        ("responses", {"input": [ASKING, {"type": "novel", "role": "user", "content": "x"}]}),
        ("responses", {"input": [ASKING], "tools": [{"type": "novel"}]}),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "novel"}]}]}),
        ("messages", in_a_result({"type": "novel"})),
        ("messages", {"messages": [ASKING], "thinking": {"type": "novel"}}),
        ("messages", {"messages": [ASKING], "tools": [{"type": "novel", "name": "f"}]}),
    ],
)
async def test_a_worker_renders_what_the_rules_do_not_know(
    start_router, start_worker, tmp_path, api, body
):
    path = f"/v1/{api}/render"
    routes = {path: answer({"token_ids": list(range(40))}), "/tokenize": answer(status=404)}
    worker = await start_worker(routes=routes)
    router = await start_router(worker, tokenizer=write_letter_tokenizer(tmp_path / "tokenizer"))

    async def ask(body):
        found = await router.ok("POST", "/v1/route", {"model": "demo", "api": api, **body})
        return found["prompt_tokens"] == 40, found.get("exact", True)

    assert await ask(body) == (True, True)
    assert body.items() <= worker.sent_to(path)[-1].json.items()
    worker.routes[path] = answer(status=403)
    assert await ask(body) == (False, False)


def with_another_tokenizer(worker, change):
    async def tokenize(request):
        return web.json_response({"tokens": change(tokens_of(await request.json()))})

    async def generate(request):
        tokens = change(tokens_of(await request.json()))
        with worker.engine.serving(tokens, None) as cached:
            usage = {
                "prompt_tokens": len(tokens),
                "prompt_tokens_details": {"cached_tokens": cached},
            }
            return web.json_response({"usage": usage})

    worker.routes |= {"/tokenize": tokenize, CHAT: generate}
    return worker


@pytest.mark.parametrize(
    "change", [lambda tokens: [7, 7, *tokens], lambda tokens: [token + 1 for token in tokens]]
)
async def test_conversations_stay_put_while_workers_differ(start_router, start_worker, change):
    old, new = await start_worker(), with_another_tokenizer(await start_worker(), change)
    # Each turn comes through another router, so that only the index can relate it to the last.
    routers = [await start_router(old, new, prediction_seconds=0) for _ in range(2)]
    for router in routers:
        message = await router.until_problem(old.id, "tokens_differ")
        assert "rollout" in message and "scale-out" not in message
    chats = {n: [{"role": "user", "content": words(200, f"s{n}-")}] for n in range(8)}
    homes = {n: (await routers[0].chat(chat)).worker for n, chat in chats.items()}
    assert len(set(homes.values())) == 2
    for turn in range(1, 4):
        router = routers[turn % 2]
        for worker in (old, new):
            await router.until_applied(worker.id, worker.engine.publisher.last_seq)
        for n in random.Random(turn).sample(range(8), 8):
            chats[n] += [{"role": role, "content": words(20)} for role in ("assistant", "user")]
            reply = await router.chat(chats[n])
            cached = reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert (reply.worker, reply.overlap) == (homes[n], cached)

    async def is_over():
        assert not await routers[0].problems(new.id)

    await old.stop()
    await until_passes(is_over)


async def test_a_worker_that_was_too_busy_for_its_sample_is_asked_again(
    start_router, start_worker, monkeypatch
):
    monkeypatch.setattr("router.prompts.variants._RETRY_SECONDS", 0.05)
    old, new = await start_worker(), with_another_tokenizer(await start_worker(), lambda t: [7, *t])
    tokenize, new.routes["/tokenize"] = new.routes["/tokenize"], answer(status=503)
    router = await start_router(old, new)
    await eventually(lambda: new.sent_to("/tokenize"))
    new.routes["/tokenize"] = tokenize
    assert "rollout" in await router.until_problem(old.id, "tokens_differ")


async def test_a_draining_worker_of_the_old_kind_gives_no_more_tokens(start_router, start_worker):
    old, new = await start_worker(), with_another_tokenizer(await start_worker(), lambda t: [7, *t])
    router = await start_router(old, new)
    await router.until_problem(new.id, "tokens_differ")
    await router.ok("PUT", f"/v1/workers/{old.id}", {"draining": True})
    await router.until(lambda: router.problems(new.id), {})
    body = {"model": "demo", "prompt": words(20)}
    lengths = [(await router.ok("POST", "/v1/overlap", body))["prompt_tokens"] for _ in range(4)]
    assert lengths == [len(tokens_of(body)) + 1] * 4
