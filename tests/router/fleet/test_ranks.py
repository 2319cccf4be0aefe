"""Data-parallel ranks, as each of vLLM's servers numbers them."""

import asyncio

import pytest
from aiohttp import web

from api.commands.doctor import examine_all
from tests.support.engines import CHAT, COMPLETIONS, SSE, answer, words
from tests.support.events import stored_prompt
from tests.support.router import eventually, free_port

HEADER = "x-data-parallel-rank"
PROMPT = list(range(100))


class Node:
    """A server whose ranks publish as `ranks`, and which takes the headers in `accepted`."""

    def __init__(self, publishers, accepted):
        self.publishers = publishers
        self.accepted = accepted
        self.served = []
        self.routes = {
            "/kv_event_sources": self._sources,
            COMPLETIONS: self._generate,
            "/v1/responses": self._generate,
        }

    async def _sources(self, request):
        return web.json_response({p.rank: {"endpoint": p.endpoint} for p in self.publishers})

    async def _generate(self, request):
        rank, body = request.headers.get(HEADER), await request.json()
        if rank is None or int(rank) in self.accepted:
            self.served.append(rank)
            usage = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 0}}
            return web.json_response({"usage": usage} if "input" in body else {})
        error = f'{{"error": {{"message": "data_parallel_rank {rank} is out of range [0, 2)."}}}}'
        if body.get("stream"):
            return web.Response(text=f"data: {error}\n\ndata: [DONE]\n\n", headers=SSE)
        return web.Response(text=error, status=400)


@pytest.fixture
def start_node(start_worker, start_publisher):
    async def start(ranks, accepted):
        node = Node([start_publisher(rank=rank, replay=False) for rank in ranks], accepted)
        node.worker = await start_worker(routes=node.routes)
        return node

    return start


async def statuses(router, count=8, **fields):
    bodies = ({"model": "demo", "prompt": [n] * 100, **fields} for n in range(count))
    return {r.status for r in await asyncio.gather(*(router.post(COMPLETIONS, b) for b in bodies))}


async def cache_on(router, node, publisher, tokens=PROMPT):
    await eventually(publisher.subscribed.is_set)
    seq = publisher.publish(stored_prompt(tokens))
    await router.until_applied(node.worker.id, seq, publisher.rank)


@pytest.mark.parametrize(
    ("ranks", "accepted"),
    [((2, 3), (0, 1)), ((2, 3), (2, 3)), ((1, 2, 3), (0, 1, 2)), ((3,), (0,)), ((0, 1), (0, 1))],
)
async def test_a_rank_is_named_as_its_server_wants_before_any_request_is_refused(
    start_router, start_node, ranks, accepted
):
    node = await start_node(ranks, accepted)
    router = await start_router(node.worker)
    await cache_on(router, node, node.publishers[-1])

    async def routed_rank():
        return (await router.route(PROMPT, "demo"))["dp_rank"]

    await router.until(routed_rank, accepted[-1])
    assert (await router.post(COMPLETIONS, {"model": "demo", "prompt": PROMPT})).status == 200
    assert node.served[-1] == (str(accepted[-1]) if len(ranks) > 1 else None)
    assert await router.metric("fallbacks_total", kind="rank_refused") == 0


async def test_a_server_that_changes_its_numbering_loses_no_request(
    start_router, start_node, monkeypatch
):
    monkeypatch.setattr("router.membership.rank_check._PAUSE_SECONDS", 0)
    node = await start_node((2, 3), (2, 3))
    router = await start_router(node.worker)
    await eventually(lambda: node.served)
    node.accepted = (0, 1)
    assert await statuses(router) == {200}
    assert await router.metric("fallbacks_total", kind="rank_refused") > 0

    async def is_pinned_again():
        assert await statuses(router, 1) == {200}
        return (
            node.served[-1] is not None
            and node.worker.sent_to(COMPLETIONS)[-1].json["prompt"] != "Hi"
        )

    await eventually(is_pinned_again)
    assert "rank_refused" not in await router.problems(node.worker.id)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_header_that_no_numbering_saves_is_left_out_and_shown(
    start_router, start_node, stream
):
    node = await start_node((0, 1), ())
    router = await start_router(node.worker)
    assert await statuses(router, stream=stream) == {200}
    assert "X-data-parallel-rank" in await router.until_problem(node.worker.id, "rank_refused")
    await statuses(router, 1, stream=stream)
    assert HEADER not in node.worker.sent_to(COMPLETIONS)[-1].headers
    assert (await router.worker(node.worker.id))["state"] == "ready"


async def test_a_clients_own_mistake_that_mentions_a_rank_changes_nothing(start_router, start_node):
    node = await start_node((0, 1), (0, 1))
    node.worker.routes[CHAT] = answer({"error": "bad field data_parallel_rank"}, status=400)
    router = await start_router(node.worker)
    reply = await router.chat("hi")
    assert (reply.status, reply.json) == (400, {"error": "bad field data_parallel_rank"})
    await eventually(lambda: node.served)  # the router's own trial
    await statuses(router, 1)
    assert node.served[-1] is not None
    assert "rank_refused" not in await router.problems(node.worker.id)


@pytest.mark.parametrize("left", [2, 0])
async def test_ranks_that_the_engine_no_longer_has_go(start_router, start_node, left):
    async def ranks():
        return sorted(map(int, (await router.worker(node.worker.id))["ranks"]))

    node = await start_node(range(4), range(4))
    router = await start_router(node.worker)
    await cache_on(router, node, node.publishers[3])
    everyone = node.publishers
    node.publishers, node.accepted = everyone[:left], range(left)
    await router.until(ranks, list(range(left or 1)))
    assert await router.overlap(PROMPT, "demo") == {node.worker.id: 0}
    assert await statuses(router) == {200}
    assert await router.metric("fallbacks_total", kind="rank_refused") == 0
    node.publishers = everyone
    await router.until(ranks, [0, 1, 2, 3])


async def test_a_snapshot_brings_back_no_rank_that_has_gone(start_router, start_node, tmp_path):
    node = await start_node(range(4), range(4))
    first = await start_router(node.worker, state_dir=tmp_path)
    await cache_on(first, node, node.publishers[3])
    await first.stop()
    del node.publishers[2:]
    second = await start_router(node.worker, state_dir=tmp_path)
    assert list((await second.worker(node.worker.id))["ranks"]) == ["0", "1"]


async def test_a_miss_on_an_api_that_ignores_the_rank_is_not_held_against_the_rank(
    start_router, start_node
):
    node = await start_node((0, 1), (0, 1))
    router = await start_router(node.worker)
    reply = await router.post("/v1/responses", {"model": "demo", "input": words(100)})
    assert (reply.status, await router.metric("checked_replies_total")) == (200, 0)
    assert await router.metric("checked_prompt_tokens_total") == 0


async def test_doctor_names_a_rank_that_cannot_be_reached(start_node, capsys, monkeypatch):
    monkeypatch.setattr("api.commands.doctor.WAIT_SECONDS", 1)
    node = await start_node((0, 1), (0, 1))
    node.publishers[1].endpoint = f"tcp://*:{free_port()}"
    node.worker.routes["/metrics"] = answer_text('vllm:num_requests_running{engine="0"} 0')
    assert not await examine_all([node.worker.url], None, None, None, None)
    output = capsys.readouterr().out
    for part in ("FAIL ranks", "tcp://*:0", "responses and embeddings", "several API servers"):
        assert part in output


def answer_text(text):
    async def handler(request):
        return web.Response(text=text)

    return handler
