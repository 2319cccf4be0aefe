"""Busy, broken, slow and frozen workers, over real sockets."""

import asyncio
import itertools
import resource
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

from tests.support.engines import (
    CHAT,
    answer,
    hang,
    hang_up,
    open_stream,
    stream_for_ever,
    without_events,
)
from tests.support.router import eventually

HELLO = {"model": "demo", "messages": [{"role": "user", "content": "hello"}]}
CHECKS = ["/health", "/ready", "/metrics", "/v1/models"]


@pytest.fixture
def short_checks(monkeypatch):
    monkeypatch.setattr("router.membership.checkup.CALL_SECONDS", 0.5)


def counters(values):
    async def page(request):
        return web.Response(text=f"vllm:generation_tokens_total {next(values)}\n")

    return page


async def cut_short(request):
    await open_stream(request)
    await hang_up(request)


async def until_checked(worker, times, path="/health"):
    before = len(worker.sent_to(path))
    await eventually(lambda: len(worker.sent_to(path)) >= before + times)


@pytest.mark.parametrize("status", [429, 503])
async def test_a_request_outlasts_its_only_workers_busy_spell(start_router, start_worker, status):
    async def busy_once(request):
        del worker.routes[CHAT]
        return web.Response(status=status)

    worker = await start_worker(routes={CHAT: busy_once})
    router = await start_router(worker)
    assert (await router.chat("hi")).status == 200
    assert await router.metric("fallbacks_total", kind="worker_busy") == 1


@pytest.mark.parametrize("fault", [answer(status=500), hang_up, cut_short])
async def test_trials_clear_workers_that_only_bad_requests_fail_on(
    start_router, start_worker, fault
):
    async def by_user(request):
        return await (fault if "user" in await request.json() else answer())(request)

    workers = [await start_worker(routes={CHAT: by_user}) for _ in range(4)]
    router = await start_router(*workers)
    bad = (router.chat(f"bad {n}", user="bad", stream=True) for n in range(16))
    await asyncio.gather(*bad, return_exceptions=True)
    await eventually(lambda: router.metric("fallbacks_total", kind="trial"))
    await until_checked(workers[0], 5)
    assert await router.metric("worker_ejections_total") == 0


async def test_trials_eject_a_worker_that_cuts_every_stream(start_router, start_worker):
    broken = await start_worker(routes={CHAT: cut_short})
    router = await start_router(broken, await start_worker())
    while len(broken.sent_to(CHAT)) < 3:
        await asyncio.gather(router.chat("hi", stream=True), return_exceptions=True)
    await router.until_state(broken.id, "unhealthy")


async def test_a_broken_worker_that_must_stay_shows_a_problem(start_router, start_worker):
    worker = await start_worker(routes={CHAT: answer(status=500)})
    router = await start_router(worker)
    assert [(await router.chat("hi")).status for _ in range(3)] == [500] * 3
    assert "answered 500" in await router.until_problem(worker.id, "failing")
    del worker.routes[CHAT]
    assert (await router.chat("hi")).status == 200
    assert "failing" not in await router.problems(worker.id)


@pytest.mark.parametrize("is_removed", [False, True])
async def test_a_frozen_workers_requests_are_retried_or_cut(
    start_router, start_worker, short_checks, is_removed
):
    async def stop_midway(request):
        return await (stream_for_ever if (await request.json()).get("stream") else hang)(request)

    frozen, other = await start_worker(routes={CHAT: stop_midway}), await start_worker()
    router = await start_router(frozen)
    stream = await router.http.post(CHAT, json=HELLO | {"stream": True})
    plain = asyncio.create_task(router.chat("hi"))
    await eventually(lambda: frozen.in_flight == 2)
    await router.add("other", "demo", url=other.url)
    await router.until_state("other", "ready")
    if is_removed:
        await router.ok("DELETE", f"/v1/workers/{frozen.id}")
        await until_checked(frozen, 5)
        assert frozen.in_flight == 2
    frozen.routes |= dict.fromkeys(CHECKS, hang)
    await eventually(plain.done)
    assert (plain.result().status, plain.result().worker) == (200, "other")
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    await eventually(lambda: frozen.in_flight == 0)
    assert await router.active() == 0


async def test_a_worker_that_passes_checks_but_generates_nothing_is_out_until_it_does(
    start_router, start_worker
):
    worker = await start_worker(routes={CHAT: hang, "/metrics": counters(itertools.repeat(5))})
    router = await start_router(worker, stall_seconds=0.4)
    reply = await router.chat("hi")
    assert (reply.status, "generated nothing" in reply.message) == (502, True)
    assert "stalled" in await router.problems(worker.id)
    assert (await router.chat("hi")).status == 503
    del worker.routes[CHAT]
    await router.until_state(worker.id, "ready")


async def test_a_silent_reply_may_take_any_time_while_trials_are_answered(
    start_router, start_worker
):
    async def slow_for_the_client(request):
        if "max_tokens" not in await request.json():
            await eventually(lambda: len(worker.sent_to(CHAT)) > 4)
        return web.json_response({})

    routes = {CHAT: slow_for_the_client, "/metrics": counters(itertools.repeat(5))}
    worker = await start_worker(routes=routes)
    router = await start_router(worker, stall_seconds=1.5)
    assert (await router.chat("hi")).status == 200
    assert await router.metric("worker_ejections_total") == 0


async def test_sglang_is_judged_by_its_ready_route(start_router, start_worker):
    worker = await start_worker(routes=without_events("sglang") | {"/ready": answer()})
    router = await start_router(worker)
    worker.routes["/health"] = answer(status=503)
    await until_checked(worker, 12, "/ready")
    assert await router.metric("worker_ejections_total") == 0
    worker.routes["/ready"] = answer(status=503)  # Both fail at once, so it is stopping.
    await router.until_state(worker.id, "unhealthy")


@pytest.mark.slow
async def test_a_probe_that_waits_for_a_prefill_ejects_nobody(start_router, start_worker):
    worker = await start_worker(routes=without_events("sglang") | {"/ready": answer()})
    router = await start_router(worker)
    worker.routes["/server_info"] = hang
    await until_checked(worker, 3, "/server_info")
    assert await router.metric("worker_ejections_total") == 0


async def test_a_router_that_is_out_of_files_says_so_and_ejects_nobody(start_process, start_worker):
    worker = await start_worker(routes={CHAT: stream_for_ever})
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    router = await start_process("--worker", worker.url, "--probe-seconds", 0.05)
    if not hasattr(resource, "prlimit"):
        pytest.skip("another process's limits can be set only on Linux")
    resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE, (128, hard))
    replies = [await router.http.post(CHAT, json=HELLO | {"stream": True}) for _ in range(70)]
    assert set(Counter(reply.status for reply in replies)) == {200, 429}
    await until_checked(worker, 5)
    for reply in replies:
        reply.close()
    await eventually(lambda: router.metric("router_problem", code="router_limit"))
    assert await router.metric("worker_ejections_total") == 0


async def test_headers_for_one_hop_and_steering_headers_go_no_further(start_router, start_worker):
    hop = [("connection", "X-One , keep-alive"), ("x-one", "1"), ("x-kept", "2")]
    worker = await start_worker(routes={CHAT: answer(headers=hop)})
    router = await start_router(worker)
    steering = ["x-kv-cache-source-host-port", "x-override-bootstrap-host"]
    reply = await router.post(CHAT, HELLO, dict(hop) | dict.fromkeys(steering, "127.0.0.1:1"))
    for headers in (reply.headers, worker.sent_to(CHAT)[0].headers):
        assert [name for name in ("x-one", "x-kept", *steering) if name in headers] == ["x-kept"]
