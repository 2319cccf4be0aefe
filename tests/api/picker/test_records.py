"""A request that a gateway carries has the same record as a proxied one."""

import pytest

from tests.support.engines import CHAT, words
from tests.support.otlp import OtlpReceiver

pytestmark = pytest.mark.slow


async def test_picks_and_refusals_have_spans_and_metrics(
    start_gateway, start_worker, cleanup, monkeypatch
):
    receiver = await cleanup.enter_async_context(OtlpReceiver().over_http())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    worker = await start_worker()
    gateway, router = await start_gateway(worker)
    await gateway.chat(words(100))
    again = await gateway.chat(words(100))
    refused = await gateway.chat("Hello", model="absent")

    root, _, attempt = await receiver.trace_of(again.headers["x-request-id"])
    assert root.attributes["kvrouter.cached_tokens"] == 96
    assert attempt.id in worker.sent_to(CHAT)[-1].headers["traceparent"]
    (root,) = await receiver.trace_of(refused.headers["x-request-id"])
    assert root.attributes["error.type"] == "model_not_found"
    assert await router.metric("request_outcomes_total", model="demo", status="200") == 2
