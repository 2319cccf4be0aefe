import asyncio

import pytest

from tests.support.engines import (
    COMPLETIONS,
    answer,
    hang,
    hang_up,
    stream_for_ever,
)
from tests.support.events import stored_prompt
from tests.support.router import eventually

PROMPT = list(range(200))
HANDOVER = {"do_remote_prefill": True, "remote_block_ids": [3, 1], "remote_engine_id": "e"}
BODY = {
    "z": 1,
    "model": "demo",
    "stream": True,
    "stream_options": {},
    "max_tokens": 9,
    "prompt": PROMPT,
}


class Split:
    async def start(self, start_router, start_worker, **settings):
        self.prefill = await start_worker(
            routes={COMPLETIONS: answer({"kv_transfer_params": HANDOVER})}
        )
        self.decode = await start_worker(routes={COMPLETIONS: answer({"done": True})})
        roles = {"prefill": self.prefill, "decode": self.decode}
        self.router = await start_router(
            *({"id": r, "url": w.url, "role": r} for r, w in roles.items()), **settings
        )
        return self

    async def load(self):
        return {
            id: w["active_requests"]
            for id, w in (await self.router.workers()).items()
            if w["active_requests"]
        }

    def ask(self, body=BODY):
        return asyncio.create_task(self.router.post(COMPLETIONS, body))


@pytest.fixture
async def split(start_router, start_worker):
    return await Split().start(start_router, start_worker)


async def test_the_handshake_edits_only_its_own_fields(split):
    reply = await split.ask(
        b'{"z": 1.10, "model": "demo", "stream": true, "stream_options": {}, "prompt": [1, 2]}'
    )
    assert (reply.json, reply.worker, reply.headers["x-kvrouter-prefill-worker"]) == (
        {"done": True},
        "decode",
        "prefill",
    )
    (first,), (second,) = split.prefill.sent_to(COMPLETIONS), split.decode.sent_to(COMPLETIONS)
    assert first.body.startswith(
        b'{"z":1.10,"model":"demo","stream":false,"prompt":[1, 2],"max_tokens":1,'
    )
    assert first.json["kv_transfer_params"]["do_remote_decode"] is True
    assert second.body.startswith(
        b'{"z":1.10,"model":"demo","stream":true,"stream_options":{},"prompt":[1, 2],'
    )
    assert second.json["kv_transfer_params"] == HANDOVER
    assert first.headers["x-request-id"] == second.headers["x-request-id"]
    assert await split.load() == {}


async def test_route_names_both_unless_the_decoder_is_warm(split):
    answered = await split.router.route(PROMPT, "demo")
    assert (answered["worker"], answered["prefill"], answered["prefill_url"]) == (
        "decode",
        "prefill",
        split.prefill.url,
    )
    split.decode.engine.publisher.publish([stored_prompt(PROMPT[:160])])
    await split.router.until_applied("decode", 0)
    assert "prefill" not in await split.router.route(PROMPT, "demo")
    assert (await split.ask()).status == 200
    assert (split.prefill.sent_to(COMPLETIONS), split.decode.sent_to(COMPLETIONS)[0].json) == (
        [],
        BODY,
    )


@pytest.mark.parametrize(
    ("leg", "handler", "load"),
    [
        ("prefill", hang, {"prefill": 1, "decode": 1}),
        ("decode", hang, {"prefill": 1, "decode": 1}),
        ("decode", stream_for_ever, {"decode": 1}),
    ],
    ids=["during prefill", "before the pull", "after the pull"],
)
async def test_a_client_may_leave_at_any_step(split, leg, handler, load):
    worker = getattr(split, leg)
    worker.routes[COMPLETIONS] = handler
    asking = split.ask()
    await eventually(lambda: worker.in_flight == 1)
    await split.router.until(split.load, load)
    asking.cancel()
    await eventually(lambda: worker.in_flight == 0)
    await split.router.until(split.load, {})


@pytest.mark.parametrize(
    "fault", [answer(status=500), hang_up, answer({"kv_transfer_params": None})]
)
async def test_without_a_hand_over_the_decoder_serves_alone(split, fault):
    split.prefill.routes[COMPLETIONS] = fault
    assert (await split.ask()).json == {"done": True}
    assert [seen.json for seen in split.decode.sent_to(COMPLETIONS)] == [BODY]
    assert await split.load() == {}


async def test_with_no_prefill_worker_up_the_decoder_serves_alone(split):
    await split.prefill.stop()
    await split.router.until_state("prefill", "unhealthy")
    assert (await split.ask()).json == {"done": True}


@pytest.mark.parametrize(
    ("leg", "fault", "status"),
    [
        ("prefill", answer(status=400), 400),
        ("decode", answer(status=500), 500),
        ("decode", hang_up, 502),
    ],
)
async def test_a_failed_leg_reaches_the_client_and_frees_both(split, leg, fault, status):
    getattr(split, leg).routes[COMPLETIONS] = fault
    assert (await split.ask()).status == status
    assert await split.load() == {}


async def test_a_lease_times_out_and_is_released_only_once(start_router, start_worker):
    split = await Split().start(start_router, start_worker, lease_seconds=0.1)
    split.decode.routes[COMPLETIONS] = hang
    asking = split.ask()
    await split.router.until(split.load, {"decode": 1})
    asking.cancel()
    await split.router.until(split.load, {})


@pytest.mark.parametrize(
    "several",
    [
        {"prompt": ["one", "two"]},
        {"prompt": [[1, 2], [3, 4]]},
        {"prompt": None, "prompt_embeds": ["AA==", "AQ=="]},
        {"n": 2},
        {"best_of": 2},
        {"use_beam_search": True},
    ],
    ids=str,
)
async def test_several_sequences_are_never_split(split, several):
    assert (await split.ask(BODY | several)).status == 200
    assert [seen.json for seen in split.decode.sent_to(COMPLETIONS)] == [BODY | several]
    assert split.prefill.sent_to(COMPLETIONS) == []


async def test_a_list_of_one_prompt_is_split(split):
    reply = await split.ask(BODY | {"prompt": [PROMPT], "n": 1})
    assert reply.headers["x-kvrouter-prefill-worker"] == "prefill"
