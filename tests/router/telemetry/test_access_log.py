"""`--access-log`."""

import asyncio
import json
import os
import shlex

import pytest

from router.telemetry.requests.access_log import AccessLog
from router.telemetry.requests.record import RequestRecord
from tests.support.engines import CHAT, answer, hang, words
from tests.support.router import eventually

TENANTS = [{"name": "search", "keys": ["search-key"]}]


@pytest.fixture
def lines(capfd):
    """Stops the router, which writes out its log, and returns that."""

    async def read(router):
        await router.stop()
        return capfd.readouterr().out.splitlines()

    return read


async def test_a_line_has_who_sent_it_where_it_went_and_what_it_cost(
    start_router, start_worker, lines
):
    worker = await start_worker()
    router = await start_router(worker, access_log=True, log_format="json", tenants=TENANTS)
    router.key = "search-key"
    usage = (await router.chat(words(100, "private"))).json["usage"]
    reply = await router.chat(
        words(100, "private"), stream=True, stream_options={"include_usage": True}, max_tokens=4
    )
    written = await lines(router)
    first, second = map(json.loads, written)

    assert (first["cached_tokens"], first["first_token_seconds"]) == (0, None)
    assert second == second | {
        "request_id": reply.headers["x-request-id"],
        "route": "chat",
        "tenant": "search",
        "model": "demo",
        "worker": worker.id,
        "reason": reply.headers["x-kvrouter-reason"],
        "status": 200,
        "attempts": 1,
        "held_seconds": 0,
        "prompt_tokens": usage["prompt_tokens"],
        "predicted_tokens": 96,
        "cached_tokens": 96,
        "output_tokens": 4,
        "error": None,
    }
    assert 0 < second["first_token_seconds"] <= second["duration_seconds"]
    assert "private" not in "".join(written) and "search-key" not in "".join(written)


async def test_refusals_and_questions_have_a_line_and_probes_have_none(
    start_router, start_worker, lines
):
    worker = await start_worker(routes={CHAT: answer(status=400)})
    router = await start_router(
        worker, access_log=True, log_format="json", tenants=TENANTS, max_body_bytes=1000
    )
    replies = [await router.chat("no key")]
    router.key = "search-key"
    replies += [
        await router.chat("Hello", model="absent"),
        await router.chat("long " * 1000),
        await router.post(CHAT, b"{"),
        await router.post("/chat/completions", {}),
        await router.chat("the worker refuses it"),
    ]
    await router.route([1, 2, 3], "demo")
    await router.get("/metrics")
    logged = [json.loads(line) for line in await lines(router)]

    assert [(line["status"], line["error"], line["tenant"]) for line in logged] == [
        (401, "invalid_api_key", None),
        (404, "model_not_found", "search"),
        (413, "body_too_large", "search"),
        (400, "bad_json", "search"),
        (404, "route_not_found", None),
        (400, "worker_refused", "search"),
        (200, None, "search"),
    ]
    assert [line["request_id"] for line in logged[:-1]] == [
        reply.headers["x-request-id"] for reply in replies
    ]
    assert (logged[-1]["route"], logged[-1]["worker"]) == ("route", worker.id)


async def test_time_held_and_a_client_that_leaves_are_logged(start_router, start_worker, lines):
    worker = await start_worker(routes={CHAT: hang})
    router = await start_router(worker, access_log=True, log_format="json", max_wait_seconds=0.2)
    leaving = asyncio.create_task(router.chat("Hello"))
    await eventually(lambda: worker.in_flight)
    leaving.cancel()
    await eventually(lambda: not worker.in_flight)
    await router.back_up(range(400_000), "demo")
    await router.chat(words(2000))
    left, *_, held = map(json.loads, await lines(router))
    assert (left["status"], left["error"], left["worker"]) == (499, "client_left", worker.id)
    assert (held["status"], held["worker"]) == (429, None)
    assert 0.2 <= held["held_seconds"] <= held["duration_seconds"]


async def test_a_callers_text_stays_one_value_of_one_line(start_router, lines):
    router = await start_router(access_log=True)
    await router.post(CHAT, {"model": "a\nb\x1b[2J\ud800"}, {"x-request-id": 'x" status=200'})
    (line,) = await lines(router)
    fields = [pair.split("=", 1) for pair in shlex.split(line)]
    assert line.isprintable()
    assert [value for name, value in fields if name == "status"] == ["404"]
    assert dict(fields)["request_id"] == 'x" status=200'


async def test_nothing_is_written_unless_it_is_asked_for(router, lines):
    await router.chat("Hello")
    assert await lines(router) == []


def test_a_stalled_reader_costs_lines_and_never_blocks():
    read_end, write_end = os.pipe()
    log = AccessLog(write_end, as_json=True)
    sent = 200
    for _ in range(sent):
        log.add(RequestRecord("id", detail="d" * 100_000), 0.0)
    assert 0 < log.dropped < sent
    with open(read_end, "rb") as reader:
        for _ in range(sent - log.dropped):
            assert json.loads(reader.readline())["request_id"] == "id"
    dropped = log.dropped
    log.add(RequestRecord("after the reader has gone"), 0.0)
    log.close()
    os.close(write_end)
    assert log.dropped == dropped + 1
