"""Odd clients, slips and faults of our own: each still gets an answer that says what happened."""

import asyncio
import json
import signal
import socket

import pytest

from api.commands.serve import listen, running
from api.server.settings import Settings
from router.errors import CannotStart
from tests.support.engines import CHAT, answer, hang, open_stream, stream_for_ever
from tests.support.router import Client, eventually, free_port, run_command

HELLO = {"model": "demo", "messages": [{"role": "user", "content": "Hello"}]}
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


def posted(path, body, headers):
    head = b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n%b\r\n"
    return head % (path.encode(), len(body), headers) + body


async def exchange(router, *pieces):
    reader, writer = await asyncio.open_connection("127.0.0.1", router.url.rpartition(":")[2])
    try:
        for piece in pieces:
            writer.write(piece)
            await router.get("/healthz")  # so that each piece is read by itself
        return await asyncio.wait_for(reader.read(), 30)
    finally:
        writer.close()


@pytest.mark.parametrize("cut", [0, 70, -60, -5])
async def test_an_offer_of_http2_is_declined_and_the_body_kept(start_router, start_worker, cut):
    worker = await start_worker()
    router, body = await start_router(worker), json.dumps(HELLO).encode()
    chat = posted(CHAT, body, H2C)
    route = posted("/v1/route", b'{"model":"demo","token_ids":[1]}', H2C + b"Connection: close\r\n")
    replies = await exchange(router, chat[:cut], chat[cut:] + route)
    assert replies.count(b"HTTP/1.1 200 OK") == 2
    (seen,) = worker.sent_to(CHAT)
    assert seen.body == body
    assert "http2-settings" not in seen.headers


async def test_what_is_not_http_gets_the_usual_error(router):
    head, _, body = (await exchange(router, b"\x16\x03\x01\x02\x00")).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert "not https://" in json.loads(body)["error"]["message"]


@pytest.mark.parametrize(
    ("method", "path"), [("POST", "/v1/route"), ("POST", CHAT), ("GET", "/v1/models/m")]
)
async def test_a_fault_of_ours_gets_the_usual_error(cleanup, caplog, method, path):
    served = await cleanup.enter_async_context(running(Settings(port=0)))
    router = Client(served.url)
    await cleanup.enter_async_context(router.http)
    await router.ready()
    served.service.fleet.unread_sources = lambda: 1 / 0  # It is asked about any unknown model.
    reply = await router.call(method, path, {"model": "m", "token_ids": [1]})
    assert (reply.status, reply.json["error"]["code"]) == (500, "internal_error")
    assert "log" in reply.message
    assert caplog.text.count("ZeroDivisionError") == 1
    assert await router.metric("requests_total", status="500") == 1


@pytest.mark.parametrize("body", [b"", b"[]", b"7"])
async def test_a_body_that_is_no_object_is_named(router, body):
    reply = await router.post("/v1/workers", body)
    assert (reply.status, reply.message) == (400, "The body must be a JSON object.")


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/v1/chat/completions"])
async def test_a_base_url_with_too_few_or_too_many_v1_is_named(router, path):
    reply = await router.post(path, HELLO)
    assert reply.status == 404
    assert "base URL" in reply.message
    assert f"leads to {CHAT}" in reply.message


async def test_a_body_of_countless_values_is_routed_unread(start_router, start_worker):
    worker = await start_worker(routes={CHAT: open_stream, "/tokenize": answer({"tokens": [1]})})
    router = await start_router(worker)
    body = json.dumps(HELLO | {"x": [[]] * 300_000}).encode()
    assert (await router.post(CHAT, body)).status == 200
    assert worker.sent_to(CHAT)[0].body == body
    assert await router.metric("tokenizations_total", source="text") == 1
    assert (await router.post(CHAT, body.replace(b"demo", b"none"))).status == 404
    assert (await router.post(CHAT, body[:-1])).status == 400


@pytest.mark.slow
@pytest.mark.parametrize(("drain_seconds", "signals"), [(0, []), (120, [signal.SIGINT])])
async def test_requests_that_outlast_the_drain_are_told_so(
    start_process, start_worker, drain_seconds, signals
):
    worker = await start_worker(routes={CHAT: hang, "/v1/responses": stream_for_ever})
    router = await start_process("--worker", worker.url, "--drain-seconds", drain_seconds)
    waiting = asyncio.create_task(router.chat("Hello"))
    streaming = await router.http.post("/v1/responses", json={"input": "Hi", "stream": True})
    await eventually(lambda: worker.in_flight == 2)
    for number in signals:
        router.process.send_signal(number)
    assert await router.stop() == 0
    reply = await waiting
    assert (reply.status, reply.json["error"]["code"]) == (503, "shutting_down")
    with pytest.raises(Exception, match="not completed"):
        await streaming.read()
    assert "Traceback" not in router.log.read_text()


@pytest.mark.slow
async def test_every_command_takes_a_key_with_its_line_end(start_router, start_worker):
    worker, router = await start_worker(key="k"), await start_router(admin_key="k")
    for command, bad_key in (
        (["doctor", "--worker", worker.url, "--worker-key"], "k\nk"),
        (["status", "--url", router.url, "--admin-key"], "k\né"),  # Each line is an admin key.
    ):
        assert (await run_command(*command, "k\r\n"))[0] == 0
        code, output = await run_command(*command, bad_key)
        assert (code, "a key must be ASCII" in output) == (2, True)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_the_router_is_refused_as_its_own_worker(router, start_router, host):
    reply = await router.post("/v1/workers", {"url": router.url.replace("127.0.0.1", host)})
    assert (reply.status, await router.workers()) == (400, {})
    assert "the router's own address" in reply.message
    await router.add("neighbour", url=router.url.replace("127.0.0.1", "127.0.0.2"))
    port = free_port()
    with pytest.raises(CannotStart, match="the router's own address"):
        await start_router(f"{host}:{port}", port=port)


def test_replies_do_not_wait_for_acknowledgements():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
