"""What replies teach of a worker's hits, and the cause that is named when they disagree."""

import pytest
from aiohttp import web

from tests.support.engines import COMPLETIONS, answer
from tests.support.events import removed_prompt, stored_prompt

DRAFTS = "vllm:spec_decode_num_drafts_total 0\n"


@pytest.fixture
def start(start_router, start_worker):
    async def start(metrics="", version="0.32.0"):
        async def page(request):
            return web.Response(text=metrics)

        routes = {"/metrics": page, "/version": answer({"version": version})}
        worker = await start_worker(routes=routes)
        router = await start_router(worker)

        async def publish(*events):
            worker.engine.publisher.publish(list(events))
            await router.until_applied(worker.id, worker.engine.publisher.last_seq)

        async def predicted(number, cached, meanwhile=lambda tokens: []):
            """Cache 96 tokens of a new prompt, of which the engine will report `cached`."""
            tokens = list(range(1000 * number, 1000 * number + 100))

            async def reply(request):
                await publish(*meanwhile(tokens))
                details = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": cached}}
                return web.json_response({"usage": details})

            worker.routes[COMPLETIONS] = reply
            await publish(stored_prompt(tokens))
            return (await router.post(COMPLETIONS, {"prompt": tokens})).overlap

        return predicted, lambda: router.problems(worker.id)

    return start


@pytest.mark.parametrize(
    ("metrics", "version", "first", "cached"),
    [
        pytest.param(DRAFTS, "0.32.0", 80, 80, id="EAGLE"),
        pytest.param("", "0.32.0", 96, 80, id="EAGLE without metrics"),
        pytest.param(DRAFTS, "0.32.0", 80, 96, id="n-grams"),
        pytest.param(DRAFTS, "0.36.0", 96, 96, id="a release that drops no block"),
    ],
)
async def test_speculation_is_suspected_from_metrics_and_settled_by_replies(
    start, metrics, version, first, cached
):
    predicted, problems = await start(metrics, version)
    assert [await predicted(n, cached) for n in range(5)] == [first] * 3 + [cached] * 2
    assert not await problems()


async def test_a_few_hits_that_are_one_block_short_change_nothing(start):
    predicted, _ = await start()
    assert {await predicted(n, hit) for n, hit in enumerate([80, 80, 96, 80, 80, 96])} == {96}


@pytest.mark.parametrize("is_announced", [True, False])
async def test_overload_is_told_from_lost_events(start, is_announced):
    def evict_and_compute_again(tokens):
        return [*(removed_prompt(tokens) if is_announced else ()), stored_prompt(tokens)]

    predicted, problems = await start()
    for number in range(5):
        await predicted(number, 0, evict_and_compute_again)
    message = (await problems())["predictions_miss"]
    assert ("overloaded" in message, "lost events" in message) == (is_announced, not is_announced)
