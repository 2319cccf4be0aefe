import json

import pytest

from router.engines.usage import UsageReader
from tests.support.engines import CHAT, COMPLETIONS, answer, without_events, words
from tests.support.events import stored_prompt
from tests.support.router import free_port
from tests.support.tools import CAPTURES

STREAM = (CAPTURES / "vllm/http/chat_stream.sse").read_bytes()
PROMPT = list(range(100))


def read(*chunks):
    reader = UsageReader()
    for chunk in chunks:
        reader.feed(chunk)
    return tuple(reader.usage)


def reporting(cached):
    return answer(
        {"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": cached}}}
    )


@pytest.mark.parametrize("stream", [STREAM, STREAM.replace(b"\n", b"\r\n")], ids=["LF", "CRLF"])
def test_usage_is_read_wherever_the_stream_is_split(stream):
    assert {read(stream[:at], stream[at:]) for at in range(len(stream))} == {(100, 96, 6)}
    assert read(*(stream[at : at + 1] for at in range(len(stream)))) == (100, 96, 6)


@pytest.mark.parametrize(
    ("replies", "usage"),
    [
        ([{"usage": {"prompt_tokens": 9, "prompt_tokens_details": None}}], (9, None, None)),
        ([{"usage": None}, {"text": '"usage":{"prompt_tokens":1}'}], (None, None, None)),
        (
            [
                {
                    "response": {
                        "usage": {
                            "input_tokens": 9,
                            "output_tokens": 2,
                            "input_tokens_details": {"cached_tokens": 0},
                        }
                    }
                }
            ],
            (9, 0, 2),
        ),
        (
            [
                {"usage": {"input_tokens": 1, "cache_read_input_tokens": 8}},
                {"usage": {"output_tokens": 2}},
            ],
            (9, 8, 2),
        ),
        ([{"usage": {"prompt_tokens": -1}}], (None, None, None)),
    ],
)
def test_each_api_is_understood_and_a_missing_figure_is_unknown(replies, usage):
    assert read(*(json.dumps(reply).encode() for reply in replies)) == usage


async def test_the_share_checked_counts_only_replies_with_usage(start_router, start_worker):
    worker = await start_worker()
    router = await start_router(worker)
    await router.chat(words(100), stream=True)
    await router.until_applied(worker.id, 0)
    await router.chat(words(100))
    counts = (await router.worker(worker.id))["accuracy"]
    assert (counts["replies"], counts["checked_replies"], counts["actual_tokens"]) == (2, 1, 96)

    async def engine_hits():
        return (await router.worker(worker.id))["accuracy"]["engine_hit_tokens"]

    await router.until(engine_hits, 96)


async def test_a_hit_that_proves_false_is_no_longer_claimed(start_router, start_worker):
    worker = await start_worker(routes={COMPLETIONS: reporting(32)})
    worker.engine.publisher.publish([stored_prompt(PROMPT)])
    router = await start_router(worker)
    await router.post(COMPLETIONS, {"model": "demo", "prompt": PROMPT, "n": 2})
    assert await router.overlap(PROMPT, "demo") == {worker.id: 96}
    await router.post(COMPLETIONS, {"model": "demo", "prompt": PROMPT})
    assert await router.overlap(PROMPT, "demo") == {worker.id: 32}


@pytest.mark.parametrize(
    ("reply", "witness"), [(reporting(0), "replies"), (answer(), "hit counters")]
)
async def test_predictions_that_miss_are_a_problem(start_router, start_worker, reply, witness):
    worker = await start_worker(routes={COMPLETIONS: reply})
    prompts = [list(range(n, n + 100)) for n in range(12)]
    worker.engine.publisher.publish([stored_prompt(prompt) for prompt in prompts])
    router = await start_router(worker)
    for prompt in prompts:
        await router.post(COMPLETIONS, {"model": "demo", "prompt": prompt})
    worker.engine.queried_tokens += 1200
    assert witness in await router.until_problem(worker.id, "predictions_miss")


async def test_traffic_without_events_is_a_problem_and_idleness_is_not(start_router, start_worker):
    nowhere = f"tcp://127.0.0.1:{free_port()}"
    worker = await start_worker(routes={"/kv_event_sources": answer({"0": {"endpoint": nowhere}})})
    router = await start_router(worker)
    assert await router.problems(worker.id) == {}
    for n in range(20):
        await router.chat(words(100, n))
    message = await router.until_problem(worker.id, "no_events")
    assert nowhere in message
    assert "--kv-events-config" in message
    assert (await router.chat(words(100, 19))).overlap == 96


async def test_an_engine_that_has_no_events_is_no_problem(start_router, start_worker):
    worker = await start_worker(routes=without_events("llamacpp"))
    router = await start_router(worker)
    for _ in range(12):
        await router.post(CHAT, {"messages": [{"role": "user", "content": words(100)}]})
    assert await router.metric("tokenizations_total", route="chat", source="text") == 12
    assert await router.problems(worker.id) == {}


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("api", "stream"),
    [
        ("chat", STREAM),
        ("completions", b'data: {"text":"data: [DONE]\\n\\n","usage":null}\n\ndata: [DONE]\n\n'),
        ("messages", b'data: {"usage":{"output_tokens":1}}\n\ndata: {"type":"message_stop"}\n\n'),
        ("responses", b'data: {"usage":null}\n\ndata: {"usage":{"output_tokens":3},"a":1}\n\n'),
    ],
    ids=["chat", "completions", "messages", "responses"],
)
def test_a_streams_last_event_is_known_only_at_its_last_byte(api, stream, line_end):
    stream = stream.replace(b"\n", line_end)
    reader = UsageReader()
    for at in range(len(stream)):
        assert not reader.has_read_last_event(api)
        reader.feed(stream[at : at + 1])
    assert reader.has_read_last_event(api)
