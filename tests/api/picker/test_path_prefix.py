"""A real Envoy whose route strips a prefix, which it does only after the pick."""

import pytest
import yarl

from tests.support.engines import COMPLETIONS
from tests.support.token_routes import SGLANG_GENERATE, rollout, serve_tokens

pytestmark = pytest.mark.slow
BODY = {"model": "demo", "prompt": list(range(100))}


@pytest.mark.parametrize("prefix", ["/team/llama", "/v1/llama-3.1"])
async def test_a_route_behind_a_prefix_is_served(start_gateway, start_worker, prefix):
    worker = await start_worker()
    gateway, _ = await start_gateway(worker, envoy=lambda config: config.strip_prefix(prefix))
    replies = [await gateway.post(prefix + COMPLETIONS, BODY) for _ in range(2)]
    assert [(reply.status, reply.overlap) for reply in replies] == [(200, 0), (200, 96)]
    assert len(worker.sent_to(COMPLETIONS)) == 2
    assert (await gateway.get(prefix + "/v1/models")).json["data"][0]["id"] == "demo"


async def test_a_prefix_opens_no_other_route(start_gateway, start_worker):
    gateway, _ = await start_gateway(await start_worker())
    for path in ("/team/v1/workers", "/team/sleep", "/sleep%23/v1/completions"):
        async with gateway.http.post(yarl.URL(path, encoded=True), json=BODY) as reply:
            assert reply.status == 404
            assert (await reply.json())["error"]["code"] == "route_not_found"


async def test_another_apis_route_of_the_same_name_is_not_ours(start_gateway, start_worker):
    worker = serve_tokens(await start_worker(), SGLANG_GENERATE)
    gateway, _ = await start_gateway(worker, envoy=lambda config: config.strip_prefix("/team"))
    body = rollout(SGLANG_GENERATE, range(100))
    assert [(await gateway.post("/team/generate", body)).overlap for _ in range(2)] == [0, 96]
    for path in ("/api/generate", "/team/api/generate", "/v1/generate", "/v2/models/m/generate"):
        assert (await gateway.post(path, body)).json["error"]["code"] == "route_not_found"
