"""Bodies within the size limit that no parser could read without stalling the loop."""

import json

import msgspec
import pytest

from tests.support.engines import CHAT, COMPLETIONS, open_stream
from tests.support.events import batch, stored

COUNTLESS = b"[%b[]]" % (b"[]," * 300_000)


def refusal(reply):
    return reply.status, reply.json["error"]["code"]


async def test_a_route_that_needs_the_whole_body_refuses_it(router):
    await router.add("a")
    body = b'{"model":"m","block_hashes":%b}' % COUNTLESS
    for path in ("/v1/route", "/v1/overlap", "/v1/workers", "/v1/prefixes"):
        assert refusal(await router.post(path, body)) == (413, "body_too_complex"), path
    reply = await router.post("/v1/workers/a/events", b"[0,%b]" % COUNTLESS)
    assert refusal(reply) == (413, "body_too_complex")
    for path in ("/register", "/unregister", "/query", "/query_by_hash"):
        reply = await router.post(path, body, {"content-type": "application/json"})
        assert (reply.status, "too long to read" in reply.json["error"]) == (413, True), path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
async def test_a_question_gets_an_estimate_and_its_options_are_kept(router, encoding):
    await router.add("a")
    await router.add("b")
    body = '{"messages":%s,"exclude":["a"],"model":"m"}' % COUNTLESS.decode()  # noqa: UP031
    assert (await router.post("/v1/route", body.encode(encoding))).json["worker"] == "b"


async def test_a_field_that_matters_cannot_be_hidden_by_its_size(router):
    await router.add("a")
    body = b'{"model":"m","messages":%b,"cache_salt":"%b"}' % (COUNTLESS, b"s" * 600_000)
    assert refusal(await router.post("/v1/route", body)) == (413, "body_too_complex")


async def test_long_lists_of_tokens_and_hashes_are_still_read_exactly(router):
    await router.add("a")
    tokens = list(range(10**9, 10**9 + 800_000))
    await router.push("a", stored(list(range(1, 3751)), tokens[:60_000]))
    answer = await router.route(tokens)
    assert (answer["prompt_tokens"], answer["overlap_tokens"]) == (800_000, 60_000)
    question = {"model": "m", "block_size": 16, "block_hashes": list(range(200_000))}
    assert (await router.ok("POST", "/v1/route", question))["prompt_tokens"] == 3_200_000


async def test_a_million_token_prompt_may_come_as_hashes_or_as_a_prefix(router):
    await router.add("a", block_size=1)
    question = {"model": "m", "model_name": "m", "block_size": 1}
    question["block_hashes"] = list(range(2**63, 2**63 + 10**6))
    body = msgspec.json.encode(question)
    assert (await router.ok("POST", "/v1/route", body))["prompt_tokens"] == 10**6
    reply = await router.post("/query_by_hash", body, {"content-type": "application/json"})
    assert reply.status == 200
    prefix = {"id": "p", "model": "m", "token_ids": [70_000] * 10**6}
    assert (await router.post("/v1/prefixes", msgspec.json.encode(prefix))).status == 201


async def test_a_body_of_many_prompts_is_forwarded_whole(start_router, start_worker):
    worker = await start_worker(routes={COMPLETIONS: open_stream, CHAT: open_stream})
    router = await start_router(worker)
    body = json.dumps({"prompt": [[1] * 1000] * 100, "model": "demo"}).encode()
    assert (await router.post(COMPLETIONS, body)).status == 200
    assert worker.sent_to(COMPLETIONS)[0].body == body


@pytest.mark.parametrize(
    ("events", "limit"),
    [
        ([None] * 90_000, "events"),
        ([["Other", None, [[]] * (2 << 20)]], "Besides its hashes"),
        ([["BlockRemoved", msgspec.Raw(b"\xdd\0\x90\0\0" + bytes(9 << 20))]], "hashes, and as"),
    ],
    ids=["events", "other values", "hashes"],
)
async def test_a_batch_that_no_engine_could_send_is_refused_whole(router, events, limit):
    await router.add("a")
    first = msgspec.msgpack.decode(batch(stored([1], range(16))))[1]
    reply = await router.post("/v1/workers/a/events", msgspec.msgpack.encode([0, first + events]))
    assert (reply.status, limit in reply.message) == (413, True)
    assert (await router.worker("a"))["blocks"] == 0


@pytest.mark.parametrize(
    ("events", "status"),
    [(b"[]," * 5_000_000, 413), (b"1," * 100_000, 400), (b'["Other",%b],' % COUNTLESS, 413)],
    ids=["countless", "no events", "one costly event"],
)
async def test_such_a_batch_is_refused_in_json_too(router, events, status):
    await router.add("a")
    first = json.dumps(stored([1], range(16))).encode()
    reply = await router.post("/v1/workers/a/events", b"[0,[%b,%b{}]]" % (first, events))
    assert (reply.status, (await router.worker("a"))["blocks"]) == (status, 0)


async def test_countless_fields_are_passed_over_but_not_rewritten(start_router, start_worker):
    worker = await start_worker(routes={COMPLETIONS: open_stream})
    router = await start_router(worker, tenants=[{"name": "a", "keys": ["a"]}])
    body = b'{%b"prompt":"x"' % b"".join(b'"k%d":1,' % n for n in range(300_000))
    assert (await router.post(COMPLETIONS, body + b"}", key="a")).status == 200
    assert worker.sent_to(COMPLETIONS)[0].body.startswith(body + b',"cache_salt":')
    reply = await router.post(COMPLETIONS, body + b',"rid":"r"}', key="a")
    assert (reply.status, "without `rid`" in reply.message) == (413, True)


async def test_media_cannot_cover_millions_of_tokens(router):
    await router.add("a")
    media = [{"id": "film", "offset": 0, "length": 300_000}] * 4
    question = {"model": "m", "token_ids": [1] * 300_000, "media": media}
    assert refusal(await router.post("/v1/route", question)) == (413, "body_too_complex")
