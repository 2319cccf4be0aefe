"""What a connection may take before it has sent a whole request."""

import asyncio
import os
import resource
import socket
from pathlib import Path

import pytest

from tests.support.engines import CHAT, hang, open_stream
from tests.support.router import eventually

HEALTH = b"GET /healthz HTTP/1.1\r\n"
KEY = b"authorization: Bearer k\r\n"
STREAM = b'{"model":"demo","stream":true,"messages":[]}'


async def flood(request):
    response = await open_stream(request)
    while True:
        await response.write(b":" + b"a" * 60_000 + b"\n\n")


def head(path, length, more=b""):
    return b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n%b\r\n" % (path.encode(), length, more)


def rest(reader):
    return asyncio.wait_for(reader.read(), 30)


@pytest.mark.parametrize(
    "sent",
    [
        HEALTH + b"x: " + b"a" * 500_000,
        HEALTH + b"x: " + b"a" * 70_000 + b"\r\n\r\n",
        b"GET /" + b"a" * 70_000,
        HEALTH + b"x: y\r\n" * 300 + b"\r\n",
        b"POST /v1/route HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: " + b"a" * 70_000,
    ],
    ids=["endless header", "long header", "endless URL", "many headers", "endless trailer"],
)
async def test_headers_have_a_limit(router, dial, sent):
    reader, writer = await dial(router, sent)
    if b"chunked" in sent:  # Bytes in the same read as the head are not yet known to be a trailer.
        await router.get("/healthz")
        writer.write(b"a" * 66_000)
    assert (await rest(reader)).startswith(b"HTTP/1.1 431")
    assert await router.metric("closed_connections_total", cause="headers_too_large") == 1


async def test_large_headers_within_the_limit_are_served(router, dial):
    reader, _ = await dial(router, HEALTH + b"connection: close\r\nx: %b\r\n\r\n" % (b"a" * 60_000))
    assert (await rest(reader)).startswith(b"HTTP/1.1 200")


async def test_a_request_that_stalls_anywhere_is_closed(start_router, dial):
    router = await start_router(api_key="k", client_timeout_seconds=0.5)
    expected = {
        b"": [],
        b"POST /v1/rou": [b"408"],
        HEALTH + b"\r\nGET /hea": [b"200", b"408"],
        head("/v1/route", 99) + b"{": [b"401"],
        head("/v1/route", 99, KEY) + b"{": [b"408"],
        head(CHAT, 99, KEY) + b"{": [b"408"],
        head("/nothing", 60 << 20): [b"404"],
        HEALTH + b"content-length: 60000000\r\n\r\n": [b"200"],
    }
    readers = {sent: (await dial(router, sent))[0] for sent in expected}
    for sent, reader in readers.items():
        replies = (await rest(reader)).split(b"HTTP/1.1 ")[1:]
        assert [reply[:3] for reply in replies] == expected[sent], sent
    await router.until(lambda: router.metric("memory_used_bytes"), 0)


@pytest.mark.parametrize("start", [HEALTH + b"x: ", head("/v1/route", 9999)])
async def test_a_trickle_does_not_put_off_the_deadline(start_router, dial, start):
    router = await start_router(client_timeout_seconds=0.5)
    _, writer = await dial(router, start)

    async def is_closed():
        writer.write(b"a")
        return await router.metric("closed_connections_total", cause="request_timeout")

    await eventually(is_closed)


async def test_a_slow_reply_is_no_stalled_request(start_router, start_worker, dial):
    may_answer = asyncio.Event()

    async def slow(request):
        await may_answer.wait()
        return await open_stream(request)

    worker = await start_worker(routes={CHAT: slow})
    router = await start_router(worker, client_timeout_seconds=1)
    chat = asyncio.create_task(router.chat("Hello"))
    await eventually(lambda: worker.in_flight)
    await rest((await dial(router))[0])  # A whole timeout has passed.
    may_answer.set()
    assert (await chat).status == 200


async def test_a_reply_that_is_never_read_frees_its_worker(start_router, start_worker, dial):
    worker = await start_worker(routes={CHAT: flood})
    router = await start_router(worker, client_timeout_seconds=0.3)
    await dial(router, head(CHAT, len(STREAM)) + STREAM)
    await eventually(lambda: router.metric("closed_connections_total", cause="reply_unread"))
    await router.until(router.active, 0)


async def test_a_pipeline_has_an_end(router, dial):
    reader, _ = await dial(router, (HEALTH + b"\r\n") * 1000)
    assert (await rest(reader)).count(b"200 OK") == 33


async def test_a_trailer_cannot_pass_for_a_header(start_router, dial):
    router = await start_router(api_key="k")
    start = b"POST /v1/route HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
    reader, _ = await dial(router, start + b"2\r\n{}\r\n0\r\n%b\r\n" % KEY)
    assert (await reader.readline()).startswith(b"HTTP/1.1 401")


@pytest.mark.parametrize("behind", [b"", HEALTH + b"\r\n"], ids=["alone", "in a pipeline"])
@pytest.mark.parametrize("size", [0, 400_000])
async def test_a_client_that_leaves_ends_its_request(
    start_router, start_worker, dial, size, behind, caplog
):
    async def stream(request):
        response = await open_stream(request)
        while behind:  # A pipeline's socket is left unread, so only a write shows that it is gone.
            await asyncio.sleep(0.01)
            await response.write(b":\n\n")
        await hang(request)

    worker = await start_worker(routes={CHAT: stream})
    router = await start_router(worker)
    body = b'{"model":"demo","stream":true,"messages":[],"padding":"%b"}' % (b"a" * size)
    reader, writer = await dial(router, head(CHAT, len(body)) + body + behind)
    await reader.readuntil(b"data:")
    writer.close()
    await eventually(lambda: not worker.in_flight)
    assert await router.metric("requests_total", route="chat", status="499") == 1
    assert "ERROR" not in caplog.text


async def test_an_unread_reply_counts_against_the_budget(start_router, start_worker, dial):
    router = await start_router(await start_worker(routes={CHAT: flood}))
    _, writer = await dial(router, head(CHAT, len(STREAM)) + STREAM)

    async def is_counted():
        return await router.metric("memory_used_bytes") > 64 << 10

    await eventually(is_counted)
    writer.close()
    await router.until(lambda: router.metric("memory_used_bytes"), 0)


@pytest.mark.slow
async def test_running_out_of_descriptors_neither_spins_nor_kills(start_process, cleanup):
    router = await start_process()
    resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE, (64, 64))
    sockets = [socket.create_connection(("127.0.0.1", router.port)) for _ in range(200)]
    for opened in sockets:
        cleanup.enter_context(opened).settimeout(30)
    assert sockets[-1].recv(1) == b""
    before = cpu_seconds(router.process.pid)
    await asyncio.sleep(1)
    assert cpu_seconds(router.process.pid) - before < 0.5
    for opened in sockets:
        opened.close()
    await router.ready()


def cpu_seconds(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
