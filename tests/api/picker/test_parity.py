"""What the proxy does for a request, the picker does too."""

import asyncio
import json

from tests.support.engines import COMPLETIONS, answer
from tests.support.events import cleared, stored_prompt
from tests.support.otlp import OtlpReceiver
from tests.support.router import eventually

BODY = {"model": "demo", "prompt": list(range(100))}
USAGE = {"prompt_tokens": 100, "completion_tokens": 3}
TENANTS = [
    {"name": "search", "keys": ["search-key"], "cache_salt": "pepper", "max_requests": 1},
    {"name": "batch", "isolated": False},
]


async def is_ejected(router, worker):
    return (await router.worker(worker.id))["state"] != "ready"


async def test_a_cold_request_waits_for_room_while_a_warm_one_passes(start_picker, start_worker):
    worker = await start_worker()
    router = await start_picker({"url": worker.url, "capacity_tokens": 300_000})
    session = {"model": "demo", "prompt": list(range(200_000))}
    for _ in range(4):  # The admission rule is on only where prompts return, and find no blocks.
        await router.push(worker.id, stored_prompt(session["prompt"]), cleared())
        await (await router.exchange().request(COMPLETIONS, session)).reply({})
    await router.push(worker.id, stored_prompt(session["prompt"]))
    session["stream"] = True
    decoding = await router.exchange().request(COMPLETIONS, session)
    await decoding.reply_head()
    await decoding.reply_chunk(b'data: {"choices":[{"text":"a"}]}\n\n')

    stranger = session | {"prompt": list(range(1, 200_000))}
    cold = asyncio.create_task(router.exchange().request(COMPLETIONS, stranger))
    await router.until(lambda: router.metric("held_requests"), 1)
    warm = await router.exchange().request(COMPLETIONS, session)
    assert warm.destination == worker.id
    assert not cold.done()
    for exchange in (decoding, warm):
        exchange.call.cancel()
    assert (await cold).destination == worker.id


async def test_a_busy_worker_stays_and_a_broken_one_is_ejected(start_picker, start_worker):
    busy = await start_worker()
    broken = await start_worker(routes={COMPLETIONS: answer(status=500)})
    router = await start_picker(busy, broken, await start_worker())
    for worker, status in ((busy, 503), (broken, 500)):
        for _ in range(3):
            picked = await router.exchange().request(COMPLETIONS, BODY, subset=[worker.id])
            await picked.reply({}, status)
    await eventually(lambda: is_ejected(router, broken))
    assert not await is_ejected(router, busy)
    assert await router.metric("fallbacks_total", kind="worker_busy") == 3


async def test_bodies_are_charged_to_the_memory_budget(start_picker, start_worker):
    router = await start_picker(await start_worker(), memory_budget_bytes=16 << 20)
    body = json.dumps(BODY | {"user": "x" * (1 << 20)}).encode()
    unfinished = []
    while not await router.metric("memory_refusals_total"):
        assert len(unfinished) < 40
        unfinished.append(router.exchange())
        await unfinished[-1].send_head(COMPLETIONS)
        await unfinished[-1].send(request_body={"body": body[:-1]})
    refused = await router.exchange().request(COMPLETIONS, body)
    assert (refused.status, refused.error["code"]) == (429, "memory_full")
    for exchange in unfinished:
        exchange.call.cancel()
    await router.until(lambda: router.metric("memory_used_bytes"), 0)

    # The picker makes no second attempt, so it keeps no body once the gateway has it back.
    picked = await router.exchange().request(COMPLETIONS, body)
    await picked.reply_head()
    assert 0 < await router.metric("memory_used_bytes") < len(body)


async def test_a_tenant_is_known_by_its_key_or_the_gateways_header(start_picker, start_worker):
    router = await start_picker(await start_worker(), tenants=TENANTS, tenant_header="x-team")

    async def ask(**headers):
        return await router.exchange().request(COMPLETIONS, BODY, headers)

    assert (await ask()).status == (await ask(**{"x-team": ""})).status == 401
    by_header = await ask(**{"x-team": "search"})
    assert json.loads(by_header.body)["cache_salt"]
    assert (await ask(authorization="Bearer search-key")).status == 429  # It may have only one.
    assert json.loads((await ask(**{"x-team": "batch"})).body) == BODY
    assert (await router.post(COMPLETIONS, BODY, {"x-team": "batch"})).status == 401


async def test_a_request_gets_its_line_in_the_access_log(start_picker, start_worker, capfd):
    worker = await start_worker()
    router = await start_picker(worker, access_log=True, log_format="json", tenant_header="x-team")
    headers = {"x-request-id": "one", "x-team": "search"}
    await (await router.exchange().request(COMPLETIONS, BODY, headers)).reply({"usage": USAGE})
    await router.stop()
    line = json.loads(capfd.readouterr().out)
    expected = {"request_id": "one", "tenant": "search", "worker": worker.id, "status": 200}
    assert line == line | expected | {"output_tokens": 3}


async def test_a_request_and_its_worker_join_the_callers_trace(
    start_picker, start_worker, cleanup, monkeypatch
):
    receiver = await cleanup.enter_async_context(OtlpReceiver().over_http())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    router = await start_picker(await start_worker())
    trace = "ab" * 16
    headers = {"x-request-id": "one", "traceparent": f"00-{trace}-{'cd' * 8}-01"}
    picked = await router.exchange().request(COMPLETIONS, BODY, headers)
    await picked.reply({"usage": USAGE})
    root, *_, attempt = await receiver.trace_of("one")
    assert (root.trace_id, root.is_error) == (trace, False)
    assert picked.set_headers["traceparent"] == f"00-{trace}-{attempt.id}-01"
