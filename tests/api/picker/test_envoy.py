"""Requests through a real Envoy, which asks the picker where each one goes."""

import json

import pytest

from tests.support.engines import CHAT, words

pytestmark = pytest.mark.slow
DUPLEX = "FULL_DUPLEX_STREAMED"
BODY_MODES = pytest.mark.parametrize(
    "modes",
    [(DUPLEX, DUPLEX), ("BUFFERED", "BUFFERED"), ("BUFFERED", "STREAMED")],
    ids=["duplex", "buffered", "buffered-then-streamed"],
)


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
