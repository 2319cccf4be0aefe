import asyncio
import codecs
import json
import re

import pytest

from indexer.kernel import xxh3
from indexer.kernel.packed import pack_tokens
from tests.support.captures import JUDGED_REQUESTS, VLLM_CAPTURES, Frame, read_capture
from tests.support.events import json_batch, offloaded, removed_prompt, stored_prompt
from tests.support.router import PATIENCE_SECONDS, eventually, free_port

PROMPT = list(range(100, 200))


@pytest.fixture
async def pair(router):
    await router.add("a")
    await router.add("b")
    await router.push("a", stored_prompt(PROMPT[:32]))
    await router.push("b", stored_prompt(PROMPT))
    return router


async def test_predicts_what_vllm_reported_in_every_capture(router, start_publisher):
    judged = 0
    for name in VLLM_CAPTURES:
        capture = read_capture(name)
        publishers = [start_publisher(replay=False) for _ in range(capture.ranks)]
        await router.add(name, name, events=[publisher.endpoint for publisher in publishers])
        for publisher in publishers:
            await eventually(publisher.subscribed.is_set)
        for step in capture.steps:
            if isinstance(step, Frame):
                publishers[step.rank].publish_payload(step.payload, step.seq)
                await router.until_applied(name, step.seq, step.rank)
            else:
                found = await router.ok("POST", "/v1/overlap", {"model": name, **step.body})
                assert found["workers"][name]["ranks"][str(step.rank)] == step.cached_tokens, (
                    step.note
                )
                judged += 1
    assert judged == JUDGED_REQUESTS


async def test_routes_to_the_longest_prefix(pair):
    assert await pair.route(PROMPT) == {
        "worker": "b",
        "url": None,
        "dp_rank": 0,
        "prompt_tokens": 100,
        "overlap_tokens": 96,
        "reason": "cache_hit",
    }
    assert (await pair.route(PROMPT, exclude=["b"]))["overlap_tokens"] == 32
    assert (await pair.route(PROMPT, policy="overlap"))["worker"] == "b"


async def test_overlap_reports_tiers_and_ranks(router):
    await router.add("a")
    event = stored_prompt(PROMPT)
    await router.push(
        "a", event, offloaded(event["block_hashes"]), *removed_prompt(PROMPT, start=4)
    )
    await router.push("a", stored_prompt(PROMPT[:16]), rank=1)
    assert await router.ok("POST", "/v1/overlap", {"model": "m", "token_ids": PROMPT}) == {
        "prompt_tokens": 100,
        "workers": {
            "a": {"tokens": 96, "tiers": {"gpu": 64, "cpu": 96}, "ranks": {"0": 96, "1": 16}}
        },
    }


async def test_the_last_token_is_never_a_hit(pair):
    assert await pair.overlap(PROMPT[:96]) == {"a": 32, "b": 80}
    assert await pair.overlap([]) == {"a": 0, "b": 0}


async def test_block_sizes_differ_within_one_model(router):
    for id, size in [("large", 768), ("small", 64)]:
        await router.add(id)
        await router.push(id, stored_prompt(range(1000), size))
    assert await router.overlap(range(1000)) == {"large": 768, "small": 960}
    assert (await router.route(range(240), exclude=["small"]))["reason"] == "short_prompt"


@pytest.mark.parametrize(
    "spell",
    [
        lambda body: json.dumps(body, indent=2).replace("\n", "\r\n").encode(),
        lambda body: json.dumps(dict(reversed(body.items())), separators=(" , ", " : ")).encode(),
        lambda body: codecs.BOM_UTF8 + json.dumps(body).encode(),
        lambda body: json.dumps(body).replace("token_ids", "token\\u005fids").encode(),
        lambda body: json.dumps(
            {"note": {"token_ids": [1]}, "x": '"token_ids":[2]'} | body
        ).encode(),
    ],
)
async def test_any_spelling_of_the_json_gets_the_same_answer(pair, spell):
    body = {"model": "m", "token_ids": PROMPT}
    assert (await pair.post("/v1/route", spell(body))).json == await pair.route(PROMPT)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"model": "m", "token_ids": [1, 2', 400, "not JSON"),
        (b"", 400, "not JSON"),
        (b"[1]", 400, "object"),
        ('{"model": "m", "token_ids": [1]}'.encode("utf-16"), 400, "UTF-8"),
        ('{"model": "m", "token_ids": [1]}'.encode("utf-16-le"), 400, "UTF-8"),
        (b'{"model": "\xff", "token_ids": [1]}', 400, "UTF-8"),
        (b'{"model": "m", "token_ids": [1], "x": ' + b"[" * 5000, 400, "not JSON"),
        ({"model": "m", "token_ids": [1, -2]}, 400, "token_ids[1]"),
        ({"model": "m", "token_ids": [1.5]}, 400, "token_ids[0]"),
        ({"model": "m", "token_ids": [2**32]}, 400, "token_ids[0]"),
        ({"model": "m", "token_ids": [True]}, 400, "token_ids[0]"),
        ({"token_ids": [1]}, 400, "model"),
        ({"model": "m"}, 400, "exactly one"),
        ({"model": "m", "token_ids": [1], "prompt": "x"}, 400, "exactly one"),
        ({"model": "m", "token_ids": [1], "policy": "best"}, 400, "balanced"),
        (
            {"model": "m", "token_ids": [1], "media": [{"id": "x", "offset": -1, "length": 1}]},
            400,
            "offset",
        ),
        (
            {"model": "m", "token_ids": [1], "media": [{"id": "x", "offset": 0, "length": 1}] * 9},
            400,
            "overlap",
        ),
        ({"model": "m", "block_hashes": [1]}, 400, "block_size"),
        ({"model": "m", "block_hashes": [1], "block_size": 8}, 400, "[16]"),
        ({"model": "m", "block_hashes": [2**64], "block_size": 16}, 400, "64 bits"),
        ({"model": "other", "token_ids": [1]}, 404, "Models: m"),
        ({"model": "m", "token_ids": [1], "exclude": ["a", "b"]}, 503, "excluded"),
    ],
    ids=lambda value: str(value)[:60],
)
async def test_bad_input_names_its_cause_and_changes_nothing(pair, body, status, cause):
    before = await pair.workers()
    reply = await pair.post(
        "/v1/route", body | {"reserve": True} if isinstance(body, dict) else body
    )
    assert reply.status == status
    assert cause in reply.message
    assert await pair.workers() == before


def raw_question(fields):
    body = json.dumps({"model": "m"} | fields).encode()
    return b"POST /v1/route HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


async def test_pipelined_and_split_questions_are_answered_in_order(pair):
    asked = [{"token_ids": PROMPT}, {"token_ids": [-1]}, {"token_ids": [1]}, {"prompt": [1, 2]}] * 2
    sent = b"".join(map(raw_question, asked))
    for step in (len(sent), 7):
        reader, writer = await asyncio.open_connection("127.0.0.1", pair.url.rpartition(":")[2])
        for at in range(0, len(sent), step):
            writer.write(sent[at : at + step])
            await asyncio.sleep(0)
        answers = []
        for _ in asked:
            length = re.search(rb"length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
            answers.append(json.loads(await reader.readexactly(int(length))).get("prompt_tokens"))
        assert answers == [100, None, 1, 2] * 2
        writer.close()


async def test_a_burst_of_questions_is_answered_whole_before_a_refusal_closes_it(pair):
    sizes = list(range(1, 151))
    reader, writer = await asyncio.open_connection("127.0.0.1", pair.url.rpartition(":")[2])
    questions = b"".join(raw_question({"token_ids": [1] * size}) for size in sizes)
    writer.write(questions + b"not http\r\n\r\n")
    replies = await asyncio.wait_for(reader.read(), PATIENCE_SECONDS)
    writer.close()
    assert list(map(int, re.findall(rb'"prompt_tokens":(\d+)', replies))) == sizes
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200"] * len(sizes) + [b"400"]


async def test_hashes_stand_for_tokens_signed_or_not(pair):
    hashes = [xxh3(pack_tokens(PROMPT[at : at + 16]), 1337) for at in range(0, 96, 16)]
    signed = [value - 2**64 if value >= 2**63 else value for value in hashes]
    assert signed != hashes
    for spelling in (hashes, signed):
        body = {"model": "m", "block_hashes": spelling, "block_size": 16}
        answer = await pair.ok("POST", "/v1/route", body)
        assert (answer["worker"], answer["overlap_tokens"]) == ("b", 96)


async def test_a_reservation_counts_until_it_is_released_once(pair):
    path = "/v1/reservations/" + (await pair.route(PROMPT, reserve=True))["reservation"]
    assert (await pair.worker("b"))["active_requests"] == 1
    assert (await pair.post(f"{path}/first-token")).status == 204
    assert await pair.active() == 1
    assert [(await pair.call("DELETE", path)).status for _ in range(2)] == [204, 404]
    assert await pair.active() == 0


async def test_reservations_expire_and_are_bounded(start_router):
    router = await start_router(reservation_seconds=4, max_requests=1)
    await router.add("a")
    await router.route(PROMPT, reserve=True)
    refused = await router.post("/v1/route", {"model": "m", "token_ids": PROMPT, "reserve": True})
    assert refused.status == 429 and 5 <= int(refused.headers["retry-after"]) <= 10
    await router.until(router.active, 0)
    assert await router.metric("fallbacks_total", kind="reservation_expired") == 1


async def test_explain_shows_every_candidate_and_changes_nothing(pair):
    answer = await pair.route(range(5000), explain=True, reserve=True)
    assert {candidate["worker"] for candidate in answer["candidates"]} == {"a", "b"}
    assert {"backlog", "prefill", "total"} <= answer["candidates"][0]["costs"].keys()
    assert "reservation" not in answer
    assert await pair.metric("backlog_seconds") == await pair.metric("decisions_total") == 0


async def test_explain_raises_no_problem_where_traffic_would(pair):
    await pair.ok("POST", "/v1/route", {"model": "m", "prompt": "hello", "explain": True})
    await pair.add("c", "other")
    await pair.ok("POST", "/v1/route", {"model": "other", "prompt": "hello"})
    await pair.until_problem("c", "no_tokenizer")
    assert await pair.problems("a") == {}


async def test_questions_count_towards_a_workers_predicted_hits(pair):
    await pair.route(PROMPT)
    assert await pair.metric("routed_overlap_tokens_total", worker="b") == 96


async def test_callers_that_never_report_back_still_spread(pair):
    chosen = [(await pair.route(range(n, n + 8000)))["worker"] for n in range(1000, 1010)]
    assert 3 <= chosen.count("a") <= 7


@pytest.mark.parametrize(
    ("change", "reason", "named"),
    [
        ({"block_size": "16"}, "malformed", "block_size"),
        ({"token_ids": ["x"]}, "malformed", "whole numbers - at `$.token_ids`"),
        ({"block_hashes": None}, "malformed", "block_hashes"),
        ({"block_size": 5}, "malformed", "token_ids"),
        ({"medium": "TAPE"}, "unknown_medium", "medium"),
        ({"parent_block_hash": 5}, "unknown_parent", "parent_block_hash"),
    ],
)
async def test_a_push_is_told_why_its_event_was_skipped(router, change, reason, named):
    await router.add("a")
    told = await router.push("a", stored_prompt(PROMPT) | change)
    assert told["reasons"] == {reason: 1} and named in told["message"]


async def test_pushes_are_numbered_like_batches(router):
    await router.add("a")
    events = [stored_prompt(PROMPT), {"type": "Novel"}]
    assert await router.push("a", *events, seq=7, epoch="one") == {
        "applied": 1,
        "skipped": 1,
        "reasons": {"unknown_type": 1},
        "message": "unknown_type: Invalid value 'Novel' - at `$.type`.",
    }
    assert await router.push("a", *events, seq=7, epoch="one") == {"applied": 0, "skipped": 0}
    assert (await router.worker("a"))["ranks"] == {"0": {"last_seq": 7, "blocks": 6}}
    await router.ok(
        "POST", "/v1/workers/a/events?seq=0&epoch=two", json_batch(stored_prompt(PROMPT[:16]))
    )
    assert await router.overlap(PROMPT) == {"a": 16}
    await router.push("a", seq=5)
    assert await router.overlap(PROMPT) == {"a": 0}
    assert "1 to 4" in (await router.problems("a"))["events_lost"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("a/events", b"\x93\x00", 400),
        ("a/events", b"{}", 400),
        ("a/events", b"", 400),
        ("a/events?seq=-1", b"[0, []]", 400),
        ("a/events?seq=", b"[0, []]", 400),
        ("a/events", b"[0, [], 5000]", 400),
        ("nobody/events", b"[0, []]", 404),
    ],
)
async def test_a_bad_push_changes_nothing(pair, path, body, status):
    before = await pair.workers()
    reply = await pair.post(f"/v1/workers/{path}", body)
    assert (reply.status, bool(reply.message)) == (status, True)
    assert await pair.workers() == before


async def test_binds_for_a_publisher_that_connects(router, start_publisher):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    await router.add("a", events=f"bind:{endpoint}")
    publisher = start_publisher(connect_to=endpoint, replay=False)
    await eventually(publisher.subscribed.is_set)
    await router.until_applied("a", publisher.publish(stored_prompt(PROMPT)))
    assert await router.overlap(PROMPT) == {"a": 96}

    taken = await router.post(
        "/v1/workers", {"id": "b", "model": "m", "events": f"bind:{endpoint}"}
    )
    assert (taken.status, "in use" in taken.message) == (400, True)
    assert list(await router.workers()) == ["a"]
