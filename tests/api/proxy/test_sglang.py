"""The router in front of replies that a real SGLang gave."""

import json

import pytest
from aiohttp import web

from router.engines.gauges import read_gauges
from router.engines.streams import EventReader
from router.engines.usage import Usage, UsageReader
from tests.support.engines import CHAT, answer
from tests.support.tools import CAPTURES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def captured(name):
    return (CAPTURES / "sglang" / name).read_bytes()


def replaying(name, status=200):
    async def handler(request):
        return web.Response(body=captured(name), status=status)

    return handler


@pytest.fixture
def start_sglang(start_worker, start_publisher):
    async def start(server_info="server_info.json"):
        info = json.loads(captured(server_info))
        publisher = start_publisher()
        info["tokenizer_path"] = "/absent"  # The worker is then asked for tokens, not the hub.
        info["kv_events"] |= {
            "endpoint_port_base": int(publisher.endpoint.rpartition(":")[2]),
            "replay_endpoint_port_base": int(publisher.replay_endpoint.rpartition(":")[2]),
        }
        routes = {
            "/v1/models": replaying("models.json"),
            "/server_info": answer(info),
            "/metrics": replaying("metrics.txt"),
            "/tokenize": replaying("tokenize_chat.json"),
        }
        return await start_worker(routes=routes)

    return start


@pytest.mark.parametrize(
    ("server_info", "role"),
    [
        ("server_info.json", "both"),
        ("server_info_prefill.json", "prefill"),
        ("server_info_decode.json", "decode"),
    ],
)
async def test_a_url_is_enough(start_router, start_sglang, server_info, role):
    worker = await start_sglang(server_info)
    router = await start_router(worker)
    found = await router.worker(worker.id)
    assert [found[name] for name in ("engine", "model", "role", "state", "block_size")] == [
        "sglang",
        MODEL,
        role,
        "ready",
        1,
    ]
    assert not {"prefix_caching_off", "no_events"} & set(await router.problems(worker.id))


async def test_replies_and_errors_pass_unchanged(start_router, start_sglang):
    worker = await start_sglang()
    router = await start_router(worker)
    for name, status in (("chat.json", 200), ("chat_stream.sse", 200), ("error.json", 400)):
        worker.routes[CHAT] = replaying(name, status)
        reply = await router.chat(QUESTION, MODEL, stream=name.endswith("sse"))
        assert (reply.status, reply.body) == (status, captured(name))
    assert await router.metric("actual_cached_tokens_total") == 24 + 36


@pytest.mark.parametrize(
    ("name", "usage"),
    [
        ("chat.json", Usage(37, 24, 4)),
        ("chat_stream.sse", Usage(37, 36, 4)),
        ("messages.json", Usage(37, 36, 4)),
        ("messages_cold.json", Usage(37, None, 4)),
        ("responses.json", Usage(37, 36, 4)),
    ],
)
def test_usage_is_read(name, usage):
    reader = UsageReader()
    reader.feed(captured(name))
    assert reader.usage == usage


@pytest.mark.parametrize(("api", "events_before"), [("chat", 0), ("messages", 0), ("responses", 2)])
def test_the_first_token_is_found(api, events_before):
    reader = EventReader(api)
    events = captured(f"{api}_stream.sse").split(b"\n\n")
    for event in events[: events_before + 1]:
        assert not reader.has_token
        reader.feed(event + b"\n\n")
    assert (reader.has_token, reader.error) == (True, None)


def test_gauges_are_read():
    gauges = read_gauges(captured("metrics.txt").decode())
    assert (gauges.capacity_tokens, gauges.running, gauges.waiting) == (8192, {0: 0}, {0: 0})
    assert 0 < gauges.hit_tokens < gauges.queried_tokens
    assert gauges.progress > 0
