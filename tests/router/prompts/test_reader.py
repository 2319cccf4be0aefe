import asyncio
import json

import pytest
from aiohttp import web

from tests.support.captures import Frame, frame_of, read_lines
from tests.support.engines import CHAT, answer, hang, words
from tests.support.events import stored_prompt
from tests.support.router import eventually
from tests.support.tokenizer import write_letter_tokenizer

SAMPLES = 1  # A worker that joins is asked once, to compare it with the others.
RENDER = CHAT + "/render"
CHAT_BODY = {"model": "demo", "messages": [{"role": "user", "content": "x" * 100}]}


def letters(body):
    text = body.get("prompt") or "".join(f"{m['role']}: {m['content']}\n" for m in body["messages"])
    return list(text.encode("ascii", errors="replace"))


def tokenizing(change=lambda tokens, body: tokens):
    async def handler(request):
        body = await request.json()
        return web.json_response({"tokens": change(letters(body), body)})

    return {"/tokenize": handler}


async def overlap(router, body=CHAT_BODY):
    return await router.ok("POST", "/v1/overlap", body)


async def sources(router):
    counts = {
        s: await router.metric("tokenizations_total", source=s) for s in ("local", "worker", "text")
    }
    return {source: count for source, count in counts.items() if count}


@pytest.fixture
def folder(tmp_path):
    return write_letter_tokenizer(tmp_path / "tokenizer")


async def test_messages_and_prompts_match_stored_tokens_with_no_engine_to_ask(start_router, folder):
    router = await start_router(tokenizer=folder)
    await router.add("a", "demo")
    await router.push("a", stored_prompt(letters(CHAT_BODY)))
    for body in (CHAT_BODY, {"model": "demo", "prompt": "user: " + "x" * 100}):
        assert (await overlap(router, body))["workers"]["a"]["tokens"] == 96


async def test_the_workers_own_tokenizer_is_found_and_only_a_sample_is_checked(
    start_router, start_worker, folder
):
    card = {"id": "demo", "root": folder, "owned_by": "vllm"}
    worker = await start_worker(routes=tokenizing() | {"/v1/models": answer({"data": [card]})})
    router = await start_router(worker)
    await eventually(lambda: len(worker.sent_to("/tokenize")) == 2 + SAMPLES)
    for _ in range(110):
        assert (await overlap(router))["prompt_tokens"] == 107
    assert await sources(router) == {"local": 110}
    await eventually(lambda: len(worker.sent_to("/tokenize")) == 2 + SAMPLES + 3 + 1)
    assert await router.problems(worker.id) == {}


async def test_tokens_that_differ_at_joining_are_reported_and_not_used(
    start_router, start_worker, folder
):
    worker = await start_worker(
        routes=tokenizing(lambda tokens, _: [*tokens[:5], 999, *tokens[5:]])
    )
    router = await start_router(worker, tokenizer=folder)
    assert (await overlap(router))["prompt_tokens"] == 108
    assert "position 5" in await router.until_problem(worker.id, "tokens_differ")


async def test_a_difference_that_only_tools_show_leaves_plain_chats_local(
    start_router, start_worker, folder
):
    worker = await start_worker(
        routes=tokenizing(lambda tokens, body: [7] * ("tools" in body) + tokens)
    )
    router = await start_router(worker, tokenizer=folder)
    with_tools = CHAT_BODY | {"tools": [{"type": "function", "function": {"name": "f"}}]}
    await overlap(router, with_tools)
    await router.until_problem(worker.id, "tokens_differ")
    assert [(await overlap(router, body))["prompt_tokens"] for body in (with_tools, CHAT_BODY)] == [
        108,
        107,
    ]
    assert await sources(router) == {"local": 2, "worker": 1}


async def test_a_template_that_a_request_brings_goes_to_the_worker(
    start_router, start_worker, folder
):
    worker = await start_worker(routes=tokenizing())
    router = await start_router(worker, tokenizer=folder)
    await overlap(router, CHAT_BODY | {"chat_template": "{{ 6 * 7 }}"})
    assert await sources(router) == {"worker": 1}
    assert "{{ 6 * 7 }}" in [seen.json.get("chat_template") for seen in worker.sent_to("/tokenize")]


async def test_tokenize_serves_where_render_is_closed(start_router, start_worker):
    worker = await start_worker(routes=tokenizing() | {RENDER: answer(status=403)})
    router = await start_router(worker)
    assert [(await overlap(router))["prompt_tokens"] for _ in range(3)] == [107, 107, 107]
    assert len(worker.sent_to(RENDER)) == 1


async def test_a_worker_that_cannot_tokenize_is_passed_over(start_router, start_worker):
    unable = await start_worker(routes={"/tokenize": answer(status=404)})
    router = await start_router(unable, await start_worker())
    for _ in range(4):
        await overlap(router)
    assert await sources(router) == {"worker": 4}
    assert len(unable.sent_to("/tokenize")) == SAMPLES + 1


async def test_images_match_by_the_ids_that_the_worker_renders(start_router, start_worker):
    _, *lines = read_lines("vllm/multimodal.jsonl")
    worker = await start_worker(block_size=32)
    router = await start_router({"url": worker.url, "events": []})
    cached = []
    for line in lines:
        if line["kind"] == "frame":
            frame: Frame = frame_of(line)
            await router.ok("POST", f"/v1/workers/{worker.id}/events", frame.payload)
        elif line["kind"] == "request" and line.get("render_features"):
            worker.routes[RENDER] = answer(
                {"token_ids": line["prompt_token_ids"], "features": line["render_features"]}
            )
            found = await overlap(router, line["body"] | {"model": "demo"})
            assert found["workers"][worker.id]["tokens"] == line["cached_tokens"], line["note"]
            cached.append(line["cached_tokens"])
    assert min(cached) == 0 < max(cached)
    assert worker.sent_to(RENDER)[0].json["mm_payload"] == "none"


async def test_without_render_images_are_told_apart_by_their_bytes(start_router, start_worker):
    def chat(image):
        parts = [
            {"type": "image_url", "image_url": {"url": image}},
            {"type": "text", "text": words(100)},
        ]
        return [{"role": "user", "content": parts}]

    worker = await start_worker(routes={RENDER: answer(status=403)})
    router = await start_router(worker)
    assert [
        (await router.chat(chat(image))).overlap > 0 for image in ("data:,A", "data:,B", "data:,A")
    ] == [False, False, True]
    assert "--enable-scale-out" in await router.until_problem(worker.id, "media_unnamed")


@pytest.mark.parametrize("fault", [hang, answer(status=500)], ids=["hangs", "fails"])
async def test_a_broken_tokenize_route_opens_the_breaker_and_fails_no_request(
    start_router, start_worker, fault
):
    worker = await start_worker(routes={"/tokenize": fault})
    router = await start_router(worker, tokenize_seconds=0.3)
    replies = [await router.chat(words(100)) for _ in range(6)]
    assert {reply.status for reply in replies} == {200}
    assert replies[-1].headers["x-kvrouter-reason"] == "text_prefix"
    assert len(worker.sent_to("/tokenize")) <= SAMPLES + 2
    assert (await overlap(router))["exact"] is False
    await router.until_problem(worker.id, "tokenizing_failed")


async def test_a_tenants_failing_bodies_open_only_its_own_breaker(start_router, start_worker):
    async def tokenize(request):
        is_odd = b"odd" in await request.read()
        return await answer({"tokens": [1, 2, 3]}, status=500 if is_odd else 200)(request)

    worker = await start_worker(routes={"/tokenize": tokenize})
    router = await start_router(worker, tenant_header="x-team")

    async def is_exact(tenant, prompt):
        body = {"model": "demo", "prompt": prompt}
        return (await router.post("/v1/overlap", body, {"x-team": tenant})).json.get("exact", True)

    assert not any([await is_exact("a", "odd") for _ in range(2)])
    assert [await is_exact(tenant, "plain") for tenant in "ba"] == [True, False]
    # However many tenants fail, the worker is spared.
    assert not any([await is_exact(f"t{n}", "odd") for n in range(30)])
    assert sum(b"odd" in seen.body for seen in worker.sent_to("/tokenize")) < 15


async def test_a_slow_template_stalls_neither_health_checks_nor_its_request(start_router, tmp_path):
    # Loading renders a template many times, so this one is slow only for the request's text.
    loops = "{% for a in range(3000) %}{% for b in range(9000) %}{% endfor %}{% endfor %}"
    slow = "{% if messages[0].content == 'x' * 100 %}" + loops + "{% endif %}done"
    router = await start_router(
        tokenizer=write_letter_tokenizer(tmp_path, slow), tokenize_seconds=0.05
    )
    await router.add("a", "demo")
    answered, health = await asyncio.gather(overlap(router), router.get("/healthz"))
    assert (answered["exact"], health.status) == (False, 200)


async def test_a_tokenizer_that_cannot_load_is_a_problem_and_workers_stand_in(
    start_router, start_worker, tmp_path
):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"broken": True}))
    for name in (tmp_path, tmp_path / "absent"):
        router = await start_router(await start_worker(), tokenizer=str(name))
        assert (await router.chat("hi")).status == 200
        assert await sources(router) == {"worker": 1}
        assert await router.metric("router_problem", code="tokenizer_failed") == 1
