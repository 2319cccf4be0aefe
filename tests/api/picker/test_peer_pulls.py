from tests.api.picker.test_envoy import BODY_MODES
from tests.support.engines import COMPLETIONS
from tests.support.peers import TURN, leave_on_a, specs_of, start_peers


@BODY_MODES
async def test_a_gateways_request_pulls_from_a_drained_worker(start_gateway, start_worker, modes):
    specs = specs_of(*await start_peers(start_worker))
    gateway, router = await start_gateway(*specs, envoy=lambda config: config.body_modes(*modes))
    await leave_on_a(router, client=gateway)
    reply = await gateway.post(COMPLETIONS, TURN)
    assert (reply.worker, reply.headers["x-kvrouter-source-worker"]) == ("b", "a")
    assert reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
