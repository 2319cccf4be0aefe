"""Trainers' rollouts, on vLLM's and SGLang's own routes for token ids."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from router.simulation.cache import PrefixCache
from tests.support.engines import SSE, answer
from tests.support.events import chain_hashes, cleared, offloaded, stored_prompt
from tests.support.router import eventually
from tests.support.token_routes import (
    SGLANG_GENERATE,
    VLLM_GENERATE,
    cached_in,
    rollout,
    serve_tokens,
)

TENANTS = [{"name": "a", "keys": ["a"]}, {"name": "b", "keys": ["b"]}]
both = pytest.mark.parametrize("path", [VLLM_GENERATE, SGLANG_GENERATE])


@pytest.fixture
def start(start_router, start_worker):
    async def start(path, count=1, honours_salt=True, **settings):
        routes = {"/is_paused": answer({"is_paused": False})}
        workers = [await start_worker(routes=routes) for _ in range(count)]
        for worker in workers:
            serve_tokens(worker, path, honours_salt=honours_salt)
        return await start_router(*workers, **settings), *workers

    return start


def tokens(number, length):
    return range(1000 * number, 1000 * number + length)


@both
async def test_rollouts_return_to_their_workers(start, path):
    router, *_ = await start(path, 3)
    homes = {n: (await router.post(path, rollout(path, tokens(n, 400)))).worker for n in range(6)}
    assert len(set(homes.values())) > 1
    for n in random.Random(1).sample(range(6), 6):
        reply = await router.post(path, rollout(path, tokens(n, 500)))
        assert (reply.worker, reply.overlap, cached_in(reply)) == (homes[n], 400, 400)
    assert await router.metric("exact_replies_total") == 12


@both
@pytest.mark.parametrize("stream", [False, True])
async def test_the_body_passes_unchanged_and_the_reply_is_counted(start, path, stream):
    router, worker = await start(path)
    body = json.dumps(rollout(path, range(50), 7, stream=stream), indent=1).encode()
    assert (await router.post(path, body)).status == 200
    assert worker.sent_to(path)[0].body == body
    assert await router.metric("request_prompt_tokens_total") == 50
    assert await router.metric("request_output_tokens_total") == 7
    assert await router.metric("time_to_first_token_seconds_count") == stream


async def test_a_full_sglang_refuses_with_an_aborted_output(start):
    router, full, free = await start(SGLANG_GENERATE, 2)
    reason = {"type": "abort", "status_code": 503, "message": "No room."}
    event = {"text": "", "meta_info": {"id": "r", "finish_reason": reason}}

    async def refuse(request):
        return web.Response(text=f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n", headers=SSE)

    full.routes[SGLANG_GENERATE] = refuse
    for n in range(4):
        body = rollout(SGLANG_GENERATE, tokens(n, 40), stream=True)
        assert (await router.post(SGLANG_GENERATE, body)).worker == free.id
    assert full.sent_to(SGLANG_GENERATE)
    del reason["status_code"]  # A pause aborts so, and the trainer wants the partial rollout.
    free.routes[SGLANG_GENERATE] = refuse
    reply = await router.post(SGLANG_GENERATE, body)
    assert reply.status == 200 and b'"abort"' in reply.body


@pytest.mark.parametrize("others", [2, 400])
async def test_a_batch_goes_where_its_first_prompt_is_cached(start, others):
    router, *_ = await start(SGLANG_GENERATE, 3)
    first = await router.post(SGLANG_GENERATE, rollout(SGLANG_GENERATE, range(800)))
    batch = [list(range(900)), *[[7] * 2000] * others]
    reply = await router.post(SGLANG_GENERATE, rollout(SGLANG_GENERATE, batch))
    assert (reply.worker, reply.overlap) == (first.worker, 800)


async def test_rendered_media_tell_rollouts_apart(start):
    router, worker = await start(VLLM_GENERATE)
    worker.routes[VLLM_GENERATE] = answer()
    image = "ab" * 32
    keys = [None, [[image, 0]], [[image, -16]], None]
    worker.engine.publisher.publish([stored_prompt(range(64), extra_keys=keys)])
    await router.until_applied(worker.id, 0)
    for id, expected in ((image, 64), ("cd" * 32, 16)):
        places = {"image": [{"offset": 16, "length": 32}]}
        features = {"mm_hashes": {"image": [id]}, "mm_placeholders": places}
        body = rollout(VLLM_GENERATE, range(70), features=features)
        assert (await router.post(VLLM_GENERATE, body)).overlap == expected


async def test_each_route_goes_only_to_its_engine(start_router, start_worker):
    paths = (VLLM_GENERATE, SGLANG_GENERATE)
    workers = {path: serve_tokens(await start_worker(), path) for path in paths}
    other = serve_tokens(await start_worker(model="other"), VLLM_GENERATE)
    router = await start_router(*workers.values(), other)
    for n in range(4):
        for path, worker in workers.items():
            assert (await router.post(path, rollout(path, tokens(n, 40)))).worker == worker.id
    reply = await router.post(SGLANG_GENERATE, rollout(SGLANG_GENERATE, [1], model="other"))
    assert reply.status == 404 and VLLM_GENERATE in reply.message


async def test_a_rollout_is_told_to_retry_while_no_worker_has_answered(start_worker, start_router):
    router = await start_router()
    worker = await start_worker(routes={"/v1/models": answer(status=503)})
    await router.ok("POST", "/v1/workers", {"url": worker.url})
    assert (await router.post(SGLANG_GENERATE, rollout(SGLANG_GENERATE, [1]))).status == 503


@both
@pytest.mark.parametrize("odd", [None, 7, "x", [], [[]], [None], {"n": "x"}, [{"n": []}]])
async def test_a_malformed_body_is_left_to_the_engine(start, path, odd):
    router, worker = await start(path)
    worker.routes[path] = answer(status=400)
    names = "token_ids input_ids text sampling_params features cache_salt lora_path request_id"
    for name in (*names.split(), "return_logprob", "content_parts", "priority"):
        reply = await router.post(path, rollout(path, [1, 2]) | {name: odd})
        assert (reply.status, reply.worker) == (400, worker.id)


async def test_sglang_gets_its_adapter_and_its_rank_in_the_body(start_router, start_worker):
    worker = serve_tokens(await start_worker(), SGLANG_GENERATE)
    cards = [{"id": "demo", "owned_by": "sglang"}, {"id": "law", "parent": "demo"}]
    worker.routes |= {"/v1/models": answer({"data": cards}), "/server_info": answer(status=404)}
    router = await start_router(worker)
    await router.push(worker.id, stored_prompt(range(64), lora_name="law"), rank=1)
    body = rollout(SGLANG_GENERATE, range(70), lora_path="law", routed_dp_rank=0)
    assert (await router.post(SGLANG_GENERATE, body)).overlap == 64
    assert worker.sent_to(SGLANG_GENERATE)[-1].json == body | {"routed_dp_rank": 1}
    reply = await router.post(SGLANG_GENERATE, rollout(SGLANG_GENERATE, [1], model="demo:law"))
    assert reply.status == 400 and "lora_path" in reply.message


async def test_a_trainer_can_still_abort_by_the_id_in_its_body(start):
    router, worker = await start(VLLM_GENERATE)
    for id in ("step-7", "two\r\nlines"):
        await router.post(VLLM_GENERATE, rollout(VLLM_GENERATE, [1], request_id=id))
    first, second = (seen.headers["x-request-id"] for seen in worker.sent_to(VLLM_GENERATE))
    assert first == "step-7" and "two" not in second


@both
async def test_tenants_are_kept_apart(start, path):
    router, worker = await start(path, tenants=TENANTS)
    body = rollout(path, range(100), rid="r")
    replies = [await router.post(path, body, key=key) for key in "aab"]
    assert [(r.overlap, cached_in(r)) for r in replies] == [(0, 0), (96, 96), (0, 0)]
    assert "rid" not in worker.sent_to(path)[0].json
    for fields in (
        {"sampling_params": {"extra_args": {"kv_transfer_params": {}}}},
        {"sampling_params": [{}, {"custom_params": {"supernode_peer": "x"}}]},
        {"features": {"mm_hashes": {"image": ["theirs"]}}},
        {"content_parts": [{"type": "image_url", "uuid": "theirs"}]},
        {"image_data": [{"url": "x", "content_hash": "theirs"}]},
        {"mm_hashes": ["theirs"]},
        {"kv_hints": {"actions": []}},
    ):
        assert (await router.post(path, body | fields, key="a")).status == 403


@both
async def test_a_route_that_drops_the_salt_serves_no_isolated_tenant(start, path):
    router, worker = await start(path, honours_salt=False, tenants=TENANTS, admin_key="admin")
    assert "_generate" in await router.until_problem(worker.id, "salt_ignored")
    assert (await router.post(path, rollout(path, range(100)), key="a")).status == 503
    assert (await router.post("/v1/completions", {"prompt": "x"}, key="a")).status == 200


async def test_after_a_weight_update_no_tier_is_claimed(start):
    """vLLM clears its offload tier without an event, and announces the rest only in a step."""
    router, worker = await start(VLLM_GENERATE)
    generate, unsent = worker.routes[VLLM_GENERATE], []

    async def step(request):
        if unsent:
            worker.engine.publisher.publish([unsent.pop()])
            await router.until_applied(worker.id, worker.engine.publisher.last_seq)
        return await generate(request)

    worker.routes |= {VLLM_GENERATE: step}
    await router.post(VLLM_GENERATE, rollout(VLLM_GENERATE, range(100)))
    worker.engine.publisher.publish(
        [stored_prompt(tokens(1, 64)), offloaded(chain_hashes(tokens(1, 64)))]
    )
    await router.until(lambda: router.overlap(tokens(1, 70), "demo"), {worker.id: 64})

    worker.routes["/is_paused"] = answer({"is_paused": True})
    await router.until_state(worker.id, "paused")
    assert await router.overlap(range(100), "demo") == {worker.id: 0}
    worker.engine.cache = PrefixCache(1200)
    unsent.append(cleared())
    waiting = asyncio.create_task(router.post(VLLM_GENERATE, rollout(VLLM_GENERATE, range(120))))
    await eventually(lambda: router.metric("held_requests"))
    worker.routes["/is_paused"] = answer({"is_paused": False})
    reply = await waiting
    assert (reply.status, reply.overlap, cached_in(reply)) == (200, 0, 0)
    assert await router.overlap(tokens(1, 70), "demo") == {worker.id: 0}


async def test_a_pause_that_keeps_the_cache_keeps_the_index(start):
    router, worker = await start(VLLM_GENERATE)
    await router.post(VLLM_GENERATE, rollout(VLLM_GENERATE, range(100)))
    for is_paused, state in ((True, "paused"), (False, "ready")):
        worker.routes["/is_paused"] = answer({"is_paused": is_paused})
        await router.until_state(worker.id, state)
    assert (await router.post(VLLM_GENERATE, rollout(VLLM_GENERATE, range(120)))).overlap == 96


async def test_a_clear_ends_what_no_event_would_have_confirmed(start):
    router, worker = await start(SGLANG_GENERATE)
    worker.routes[SGLANG_GENERATE] = answer()
    body = rollout(SGLANG_GENERATE, range(100), image_data="picture")
    assert [(await router.post(SGLANG_GENERATE, body)).overlap for _ in range(2)] == [0, 96]
    worker.engine.publisher.publish([cleared()])
    await router.until_applied(worker.id, 0)
    assert (await router.post(SGLANG_GENERATE, body)).overlap == 0
