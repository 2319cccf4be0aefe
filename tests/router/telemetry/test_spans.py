"""Spans, as an OTLP receiver gets them."""

import sys

import pytest

from tests.support.engines import CHAT, answer, hang, words
from tests.support.otlp import OtlpReceiver
from tests.support.router import eventually

TRACE, PARENT = "ab" * 16, "cd" * 8


@pytest.fixture
def start_receiver(cleanup, monkeypatch):
    async def start(protocol="http/protobuf"):
        receiver = OtlpReceiver()
        listening = receiver.over_grpc() if protocol == "grpc" else receiver.over_http()
        await cleanup.enter_async_context(listening)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        return receiver

    return start


async def chat(router, id, text="Hello", flags="01", **fields):
    body = {"model": "demo", "messages": [{"role": "user", "content": text}], **fields}
    headers = {"x-request-id": id, "traceparent": f"00-{TRACE}-{PARENT}-{flags}"}
    return await router.post(CHAT, body, headers)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_a_request_joins_its_callers_trace_and_the_worker_joins_its_attempt(
    protocol, start_receiver, start_router, start_worker
):
    receiver, worker = await start_receiver(protocol), await start_worker()
    router = await start_router(worker)
    await chat(router, "one", words(40, "private"), cache_salt="pepper", max_tokens=3)
    root, tokenize, attempt = await receiver.trace_of("one")

    assert (root.name, tokenize.name, attempt.name) == ("chat", "tokenize", "attempt")
    assert (root.trace_id, root.parent_id, root.is_error) == (TRACE, PARENT, False)
    assert root.began_ns <= tokenize.began_ns < tokenize.ended_ns <= attempt.began_ns
    assert attempt.began_ns < attempt.ended_ns <= root.ended_ns
    assert worker.sent_to(CHAT)[0].headers["traceparent"] == f"00-{TRACE}-{attempt.id}-01"
    assert root.resource["service.name"] == "kvrouter"
    assert root.attributes["gen_ai.usage.output_tokens"] == 3
    assert attempt.attributes["kvrouter.worker"] == worker.id
    assert b"private" not in receiver.raw and b"pepper" not in receiver.raw


async def test_each_attempt_has_a_span_and_so_has_a_refusal(
    start_receiver, start_router, start_worker
):
    receiver = await start_receiver()
    broken = [await start_worker(routes={CHAT: answer(status=503)}) for _ in range(2)]
    router = await start_router(*broken)
    await chat(router, "retried")
    root, _, *attempts = await receiver.trace_of("retried")
    assert root.is_error and all(attempt.is_error for attempt in attempts)
    assert {a.attributes["kvrouter.worker"] for a in attempts} == {w.id for w in broken}

    await chat(router, "refused", model="absent")
    (root,) = await receiver.trace_of("refused")
    assert root.attributes["error.type"] == "model_not_found"


async def test_holding_has_a_span(start_receiver, start_router, start_worker):
    receiver, worker = await start_receiver(), await start_worker(routes={CHAT: hang})
    router = await start_router(worker, max_wait_seconds=0.2)
    await router.back_up(range(400_000), "demo")
    assert (await chat(router, "held", words(2000))).status == 429
    root, _, hold = await receiver.trace_of("held")
    assert (hold.name, root.attributes["error.type"]) == ("hold", "queue_timeout")
    assert hold.ended_ns - hold.began_ns >= 0.2e9


async def test_an_unsampled_trace_sends_nothing_and_stopping_sends_the_rest(
    start_receiver, start_router, start_worker, monkeypatch
):
    receiver, worker = await start_receiver(), await start_worker()
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    router = await start_router(worker)
    await chat(router, "unsampled", flags="00")
    await chat(router, "sampled")
    await router.stop()
    root, *children = await receiver.trace_of("sampled")
    assert len(receiver.spans) == 1 + len(children)
    assert root.resource["service.name"] == "edge"
    assert worker.sent_to(CHAT)[0].headers["traceparent"].endswith("-00")


async def test_spans_that_a_receiver_refuses_are_counted(start_receiver, start_router, monkeypatch):
    receiver = await start_receiver()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{receiver.url}/elsewhere")
    router = await start_router()
    assert (await chat(router, "lost")).status == 404
    await eventually(lambda: router.metric("fallbacks_total", kind="span_dropped"))


@pytest.mark.parametrize(
    ("variable", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_TRACES_EXPORTER", "zipkin", "only otlp is known"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "neither http/protobuf nor grpc"),
        (None, None, "kvrouter[tracing] is not installed"),
    ],
)
async def test_with_spans_off_the_callers_traceparent_passes_unchanged(
    variable, value, warning, start_receiver, start_router, start_worker, monkeypatch, caplog
):
    receiver, worker = await start_receiver(), await start_worker()
    if variable:
        monkeypatch.setenv(variable, value)
    else:
        monkeypatch.setitem(sys.modules, "router.telemetry.requests.spans", None)
    router = await start_router(worker)
    await chat(router, "plain")
    await router.stop()
    assert worker.sent_to(CHAT)[0].headers["traceparent"] == f"00-{TRACE}-{PARENT}-01"
    assert not receiver.spans
    assert warning in caplog.text if warning else "Spans are off" not in caplog.text
