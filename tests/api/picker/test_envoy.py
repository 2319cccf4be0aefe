"""Requests through a real Envoy, which asks the picker where each one goes."""

import asyncio
import io
import json
import random
from functools import partial

import aiohttp
import pytest
from aiohttp import web

from api.commands.serve import running
from api.server.settings import Settings
from tests.support.cluster import make_certificate
from tests.support.engines import (
    CHAT,
    COMPLETIONS,
    answer,
    ending_when,
    hang,
    hang_up,
    open_stream,
    stream_for_ever,
    words,
)
from tests.support.envoy import EnvoyConfig
from tests.support.ext_proc import health
from tests.support.router import eventually, free_port

pytestmark = pytest.mark.slow
DUPLEX = "FULL_DUPLEX_STREAMED"
BODY_MODES = pytest.mark.parametrize(
    "modes",
    [(DUPLEX, DUPLEX), ("BUFFERED", "BUFFERED"), ("BUFFERED", "STREAMED")],
    ids=["duplex", "buffered", "buffered-then-streamed"],
)
STREAM = {"model": "demo", "prompt": list(range(100)), "stream": True}
LONG = 400_000  # By the router's first guess, so many tokens take over a minute to prefill.


def ask(gateway, length, first=0):
    body = STREAM | {"prompt": list(range(first, first + length))}
    return asyncio.create_task(gateway.post(COMPLETIONS, body))


@BODY_MODES
async def test_a_conversation_returns_to_its_worker_with_its_bytes_unchanged(
    start_gateway, start_worker, modes
):
    workers = {worker.id: worker for worker in [await start_worker(), await start_worker()]}
    gateway, router = await start_gateway(*workers.values(), envoy=lambda c: c.body_modes(*modes))
    homes = set()
    for seed in "abcd":
        messages = [{"role": "user", "content": words(100, seed) + " é"}]
        first = await gateway.chat(messages)
        messages += [first.json["choices"][0]["message"], {"role": "user", "content": "Go on"}]
        body = json.dumps({"model": "demo", "messages": messages}, indent=3).encode() + b"\r\n"
        second = await gateway.post(CHAT, body)
        assert (second.worker, second.overlap) == (first.worker, 96)
        assert second.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
        assert workers[second.worker].sent_to(CHAT)[-1].body == body
        homes.add(first.worker)
    assert homes == workers.keys()
    assert await router.active() == 0
    await router.until(lambda: router.metric("requests_total", route="chat", status="200"), 8)


async def test_a_stream_is_relayed_whole_and_as_it_comes(start_gateway, start_worker):
    events = [b'data: {"choices":[{"text":"%d"}]}\n\n' % n for n in range(200)]
    events.append(b'data: {"choices":[{"text":"%b"}]}\n\n' % (b"x" * 300_000))
    may_go_on = asyncio.Event()

    async def stream(request):
        response = await open_stream(request)
        await may_go_on.wait()
        for event in events:
            await response.write(event)
        return response

    gateway, router = await start_gateway(await start_worker(routes={COMPLETIONS: stream}))
    async with gateway.http.post(COMPLETIONS, json=STREAM) as response:
        await response.content.readuntil(b"\n\n")
        assert (
            await router.metric("time_to_first_token_seconds_count") == await router.active() == 1
        )
        may_go_on.set()
        assert await response.read() == b"".join(events)
    assert await router.active() == 0


async def test_a_streams_usage_is_checked_against_the_prediction(start_gateway, start_worker):
    worker = await start_worker()
    gateway, router = await start_gateway(worker)
    for _ in range(2):
        reply = await gateway.chat(words(100), stream=True, stream_options={"include_usage": True})
        assert reply.body.endswith(b"data: [DONE]\n\n")
    accuracy = (await router.worker(worker.id))["accuracy"]
    assert (accuracy["exact_replies"], accuracy["actual_tokens"]) == (2, 96)


async def test_a_client_that_leaves_at_the_last_event_was_served(start_gateway, start_worker):
    async def slow_to_end(request):
        response = await open_stream(request)
        await response.write(b"data: [DONE]\n\n")
        await hang(request)

    gateway, router = await start_gateway(await start_worker(routes={COMPLETIONS: slow_to_end}))
    async with gateway.http.post(COMPLETIONS, json=STREAM) as response:
        await response.content.readuntil(b"[DONE]")
    await router.until(lambda: router.metric("requests_total", route="completions"), 1)
    assert await router.metric("requests_total", route="completions", status="200") == 1
    assert await router.metric("replies_total") == 1


@BODY_MODES
async def test_a_body_of_8_mb_arrives_unchanged(start_gateway, start_worker, modes):
    worker = await start_worker(routes={COMPLETIONS: answer()})
    gateway, _ = await start_gateway(worker, envoy=lambda config: config.body_modes(*modes))
    filler = random.Random(0).randbytes(4 << 20).hex()
    body = json.dumps({"model": "demo", "prompt": [1, 2, 3], "user": filler}).encode()
    assert (await gateway.post(COMPLETIONS, io.BytesIO(body))).status == 200
    assert worker.sent_to(COMPLETIONS)[0].body == body


async def test_a_stream_whose_reply_is_buffered_holds_nobody(start_gateway, start_worker):
    worker = await start_worker(routes={COMPLETIONS: hang})
    gateway, router = await start_gateway(worker, envoy=lambda c: c.body_modes(DUPLEX, "BUFFERED"))
    blocker = ask(gateway, LONG)
    await eventually(lambda: worker.in_flight == 1)
    worker.routes[COMPLETIONS] = answer()
    assert (await ask(gateway, 50, first=1)).status == 200
    assert await router.metric("holds_total") == 0
    blocker.cancel()


@BODY_MODES
async def test_a_request_is_held_and_one_too_many_gets_429(start_gateway, start_worker, modes):
    async def gauges(request):
        return web.Response(text="vllm:num_requests_waiting 1\n")

    worker = await start_worker(routes={COMPLETIONS: hang, "/metrics": gauges})
    gateway, router = await start_gateway(worker, envoy=lambda c: c.body_modes(*modes), max_held=1)
    blocker = ask(gateway, LONG)
    await eventually(lambda: worker.in_flight == 1)
    readings = len(worker.sent_to("/metrics"))
    await eventually(lambda: len(worker.sent_to("/metrics")) > readings + 1)
    worker.routes[COMPLETIONS] = answer()

    leaver = ask(gateway, 50, first=1)
    await router.until(lambda: router.metric("held_requests"), 1)
    leaver.cancel()
    await router.until(lambda: router.metric("held_requests"), 0)

    held = ask(gateway, 50, first=2)
    await router.until(lambda: router.metric("held_requests"), 1)
    refused = await ask(gateway, 50, first=3)
    assert (refused.status, refused.json["error"]["code"]) == (429, "queue_full")
    assert int(refused.headers["retry-after"]) >= 1
    blocker.cancel()
    assert (await held).status == 200
    assert [seen.json["prompt"][0] for seen in worker.sent_to(COMPLETIONS)] == [0, 2]


@BODY_MODES
async def test_refusals_have_our_shape_and_reach_no_worker(start_gateway, start_worker, modes):
    worker = await start_worker()
    gateway, router = await start_gateway(
        worker, envoy=lambda config: config.body_modes(*modes), max_body_bytes=10_000
    )

    async def unsized():
        yield b" " * 20_000

    replies = [
        await gateway.post(CHAT, b"{"),
        await gateway.post(CHAT),
        await gateway.chat("Hello", model="absent"),
        await gateway.get("/v1/workers"),
        await gateway.get(CHAT),
        await gateway.post(CHAT, b" " * 20_000),
        await gateway.post(CHAT, unsized()),
    ]
    await router.ok("PUT", f"/v1/workers/{worker.id}", {"draining": True})
    replies.append(await gateway.chat("Hello"))
    assert [reply.status for reply in replies] == [400, 400, 404, 404, 405, 413, 413, 503]
    assert all(r.message and r.headers["content-type"] == "application/json" for r in replies)
    assert worker.sent_to(CHAT) == []


@BODY_MODES
async def test_a_tenants_salt_reaches_the_worker(start_gateway, start_worker, modes):
    worker = await start_worker()
    gateway, _ = await start_gateway(
        worker,
        envoy=lambda config: config.body_modes(*modes),
        tenants=[{"name": "search", "cache_salt": "pepper"}, {"name": "open", "isolated": False}],
        tenant_header="x-team",
    )
    teams = ["search", "open", "search"]
    replies = [await gateway.post(COMPLETIONS, STREAM, {"x-team": team}) for team in teams]
    assert [reply.overlap for reply in replies] == [0, 0, 96]
    salted, plain, _ = (seen.json for seen in worker.sent_to(COMPLETIONS))
    assert salted.pop("cache_salt")
    assert salted == plain == STREAM


async def test_the_router_lists_the_models(start_gateway, start_worker):
    gateway, _ = await start_gateway(await start_worker(model="a"), await start_worker(model="b"))
    assert {card["id"] for card in (await gateway.get("/v1/models")).json["data"]} == {"a", "b"}


@pytest.mark.parametrize("mode", ["NONE", "STREAMED"])
async def test_a_gateway_that_withholds_the_body_is_told_so(start_gateway, start_worker, mode):
    gateway, _ = await start_gateway(
        await start_worker(), envoy=lambda config: config.body_modes(mode, "NONE")
    )
    assert "request_body_mode" in (await gateway.chat("Hello")).message


async def test_a_gateway_that_hides_replies_leaves_no_load(start_gateway, start_worker):
    gateway, router = await start_gateway(
        await start_worker(), envoy=lambda config: config.body_modes("BUFFERED", "NONE")
    )
    first = await gateway.chat(words(100), stream=True)
    assert first.body.endswith(b"data: [DONE]\n\n")
    await router.until(router.active, 0)


@BODY_MODES
async def test_a_client_cannot_name_its_destination(start_gateway, start_worker, modes):
    worker = await start_worker()
    outsider = await start_worker()
    gateway, _ = await start_gateway(worker, envoy=lambda config: config.body_modes(*modes))
    steering = {"x-data-parallel-rank": "1", "x-prefiller-host-port": outsider.id}
    headers = steering | {"x-gateway-destination-endpoint": outsider.id, "x-other": "kept"}
    assert (await gateway.post(COMPLETIONS, STREAM, headers)).worker == worker.id
    assert (await gateway.get("/health", headers=headers)).status == 404
    assert (await gateway.get("/v1/models", headers=headers)).status == 200
    (seen,) = worker.sent_to(COMPLETIONS)
    assert not steering.keys() & set(seen.headers)
    assert (seen.headers["x-other"], outsider.seen) == ("kept", [])


async def test_the_router_answers_for_a_tokenizer_and_fails_closed(start_gateway, start_worker):
    async def cut_short(request):
        await open_stream(request)
        await hang_up(request)

    worker = await start_worker(key="w")
    outsider = await start_worker()
    gateway, _ = await start_gateway(worker, worker_key="w")
    body = {"model": "demo", "prompt": "two words"}
    headers = {"x-gateway-destination-endpoint": outsider.id}
    assert len((await gateway.post("/tokenize", body, headers)).json["tokens"]) == 2
    worker.routes["/tokenize"] = cut_short
    assert (await gateway.post("/tokenize", body, headers)).status >= 500
    worker.routes["/tokenize"] = answer({"tokens": "x" * (17 << 20)})
    assert "16 MiB" in (await gateway.post("/tokenize", body, headers)).message
    assert outsider.seen == []


async def test_a_subset_hint_limits_the_choice(start_gateway, start_worker):
    workers = {worker.id for worker in [await start_worker(), await start_worker()]}
    gateway, _ = await start_gateway(*workers, envoy=lambda c: c.subset_from_header("x-subset"))
    home = (await gateway.post(COMPLETIONS, STREAM)).worker
    (other,) = workers - {home}
    assert (await gateway.post(COMPLETIONS, STREAM, {"x-subset": "127.0.0.1"})).worker == home
    hint = {"x-subset": f"127.0.0.9:80, {other}"}
    assert (await gateway.post(COMPLETIONS, STREAM, hint)).worker == other
    unmatched = await gateway.post(COMPLETIONS, STREAM, {"x-subset": "127.0.0.9"})
    assert unmatched.status == 503
    assert "outside the gateway's subset" in unmatched.message


async def test_load_moves_to_the_worker_that_served(start_gateway, start_worker):
    picked = await start_worker()
    serving = await start_worker(routes={COMPLETIONS: stream_for_ever})
    ports = [int(serving.id.rpartition(":")[2])]

    def knows_one_endpoint(config):
        config.route_by_metadata(ports)
        config.subset_from_header("x-subset")

    gateway, router = await start_gateway(picked, serving, envoy=knows_one_endpoint)
    for subset, reroutes in ((serving.id, 0), (picked.id, 1)):
        async with gateway.http.post(COMPLETIONS, json=STREAM, headers={"x-subset": subset}) as got:
            assert got.headers["x-kvrouter-worker"] == serving.id
            load = {id: one["active_requests"] for id, one in (await router.workers()).items()}
            assert load == {picked.id: 0, serving.id: 1}
        assert await router.metric("fallbacks_total", kind="gateway_rerouted") == reroutes
        await router.until(router.active, 0)

    await router.ok("DELETE", f"/v1/workers/{serving.id}")
    async with gateway.http.post(COMPLETIONS, json=STREAM) as got:
        assert await got.content.readline() == b'data: {"choices":[]}\n'
        assert "x-kvrouter-worker" not in got.headers
        assert await router.active() == 0


async def test_an_engines_error_passes_and_envoys_own_is_told_apart(start_gateway, start_worker):
    worker = await start_worker(routes={COMPLETIONS: answer({"error": "broken"}, status=500)})
    gateway, router = await start_gateway(worker)
    failed = await gateway.post(COMPLETIONS, STREAM)
    assert (failed.status, failed.json, failed.worker) == (500, {"error": "broken"}, worker.id)
    assert await router.metric("fallbacks_total", kind="gateway_error") == 0
    worker.routes[COMPLETIONS] = hang_up
    assert (await gateway.post(COMPLETIONS, STREAM)).status == 503
    assert await router.metric("fallbacks_total", kind="gateway_error") == 1
    assert await router.active() == 0


async def test_requests_on_a_frozen_worker_are_ended(start_gateway, start_worker):
    async def still_counters(request):
        return web.Response(text="vllm:generation_tokens_total 1\n")

    worker = await start_worker(routes={COMPLETIONS: stream_for_ever, "/metrics": still_counters})
    gateway, router = await start_gateway(worker, stall_seconds=2)
    async with gateway.http.post(COMPLETIONS, json=STREAM) as begun:
        worker.routes[COMPLETIONS] = hang
        waiting = await ask(gateway, 20, first=500)
        with pytest.raises(aiohttp.ClientPayloadError):
            await begun.read()
    assert waiting.status == 502
    assert "has generated nothing" in waiting.message
    assert await router.active() == 0


async def test_after_1000_aborts_load_is_zero(start_gateway, start_worker, caplog):
    async def by_prompt(request):
        return await (stream_for_ever if (await request.json())["prompt"][0] % 2 else hang)(request)

    worker = await start_worker(routes={COMPLETIONS: by_prompt})
    gateway, router = await start_gateway(worker, hold=False)
    for start in range(0, 1000, 100):
        # Half of them leave before the reply's headers, and half in mid-stream.
        clients = [ask(gateway, 20, first) for first in range(start, start + 100)]
        await eventually(lambda: worker.in_flight == 100)
        for client in clients:
            client.cancel()
        await eventually(lambda: worker.in_flight == 0)
    await router.until(lambda: router.metric("requests_total", status="499"), 1000)
    view = await router.worker(worker.id)
    assert (view["state"], view["active_requests"], view["backlog_seconds"]) == ("ready", 0, 0)
    assert [r.message for r in caplog.records if r.levelname == "ERROR"] == []


@pytest.mark.parametrize("signals", [1, 2])
async def test_sigterm_lets_a_stream_finish_and_a_second_cuts_it(
    start_process, start_worker, start_envoy, signals
):
    may_finish = asyncio.Event()
    worker = await start_worker(routes={COMPLETIONS: ending_when(may_finish)})
    port, health_port = free_port(), free_port()
    router = await start_process(
        *("--worker", worker.url, "--picker-port", port, "--picker-health-port", health_port)
    )
    gateway = await start_envoy(port)
    async with gateway.http.post(COMPLETIONS, json=STREAM) as response:
        await response.content.readuntil(b"\n\n")
        router.process.terminate()
        await router.until(lambda: health(health_port, "readiness"), "NOT_SERVING")
        assert await health(health_port, "liveness") == "SERVING"
        if signals == 1:
            may_finish.set()
            assert await response.read() == b"data: [DONE]\n\n"
        else:
            router.process.terminate()
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
    await eventually(lambda: router.process.poll() is not None)
    assert router.process.returncode == 0
    assert "Traceback" not in router.log.read_text()


async def test_tls_can_be_switched_off(start_gateway, start_worker):
    worker = await start_worker()
    gateway, _ = await start_gateway(worker, envoy=EnvoyConfig.plaintext, picker_tls=False)
    assert (await gateway.chat("Hello")).worker == worker.id


async def test_the_routers_own_certificate_is_served_and_renewed(
    start_worker, start_envoy, tmp_path
):
    worker = await start_worker()
    certificate, key = make_certificate(tmp_path, "router", "/CN=first")
    port = free_port()
    settings = Settings(
        workers=[worker.url], port=0, picker_port=port, tls_cert=certificate, tls_key=key
    )
    async with running(settings):
        for subject in ("/CN=second", "/CN=third"):
            gateway = await start_envoy(port, lambda config: config.trust(certificate))
            await eventually(partial(gateway.ok, "GET", "/v1/models"))
            make_certificate(tmp_path, "router", subject)


async def test_without_a_picker_envoy_fails_closed(start_envoy, start_worker):
    worker = await start_worker()
    gateway = await start_envoy(free_port())
    reply = await gateway.post(COMPLETIONS, STREAM, {"x-gateway-destination-endpoint": worker.id})
    assert (reply.status, worker.seen) == (500, [])


@pytest.mark.parametrize(("tokens", "billed"), [(0, 0), (3, 100)])
async def test_an_error_in_a_stream_that_is_buffered_is_no_success(
    start_gateway, start_worker, tokens, billed
):
    async def fail(request):
        events = b"data: {}\n\n" * tokens + b'data: {"error":{"code":503}}\n\ndata: [DONE]\n\n'
        return web.Response(body=events, content_type="text/event-stream")

    worker = await start_worker(routes={COMPLETIONS: fail})
    gateway, router = await start_gateway(worker, envoy=lambda c: c.body_modes(DUPLEX, "BUFFERED"))
    await gateway.post(COMPLETIONS, STREAM)
    await router.until(lambda: router.metric("request_outcomes_total"), 1)
    assert await router.metric("request_outcomes_total", status="503") == 1
    assert await router.metric("request_prompt_tokens_total") == billed
    assert await router.metric("request_first_token_seconds_count") == 0
