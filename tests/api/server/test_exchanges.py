"""How requests and replies are framed on a socket, and how a connection ends."""

import asyncio
import json
import re
import socket
import ssl
import subprocess

import pytest
import uvloop

from api.commands.serve import running
from api.server.settings import Settings
from tests.support.engines import CHAT, answer, hang, hang_up, open_stream
from tests.support.router import PATIENCE_SECONDS, eventually
from tests.support.tools import need

BODY = b'{"model":"demo","stream":true,"messages":[]}'
BODY_BYTES = len(BODY)
EVENT = b'data: {"choices":[]}\n\n'
CLOSE = b"connection: close\r\n"
EXPECT = b"Expect: 100-Continue\r\n"
CHUNKED = b"transfer-encoding: chunked\r\n"
HEALTH = b"GET /healthz HTTP/1.1\r\n\r\n"
LAST = b"GET /healthz HTTP/1.1\r\n%b\r\n" % CLOSE
MORE_THAN_SOCKETS_HOLD = 16 << 20


def post(path=CHAT, more=b"", length=BODY_BYTES, version=b"1.1"):
    framing = b"" if length is None else b"content-length: %d\r\n" % length
    return b"POST %b HTTP/%b\r\n%b%b\r\n" % (path.encode(), version, framing, more)


def rest(reader):
    return asyncio.wait_for(reader.read(), PATIENCE_SECONDS)


def until(reader, end=b"\r\n\r\n"):
    return asyncio.wait_for(reader.readuntil(end), PATIENCE_SECONDS)


def statuses(replies):
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", replies)]


def send_all_then_read(router, sent):
    """As Python's own client does, which never sees the reply if its sending fails."""

    def exchange():
        address = ("127.0.0.1", router.url.rpartition(":")[2])
        with socket.create_connection(address, PATIENCE_SECONDS) as client:
            client.sendall(sent)
            return b"".join(iter(lambda: client.recv(1 << 16), b""))

    return asyncio.to_thread(exchange)


async def test_head_gets_the_length_of_get_and_no_body(router, dial):
    for path in ("/healthz", "/docs", "/dashboard/static/main.js"):
        reader, _ = await dial(router, b"HEAD %b HTTP/1.1\r\n\r\n%b" % (path.encode(), LAST))
        assert b"content-length: %d\r\n" % len((await router.get(path)).body) in await until(reader)
        assert (await rest(reader)).startswith(b"HTTP/1.1 200")
    reader, _ = await dial(router, b"HEAD /nothing HTTP/1.1\r\n\r\n" + LAST)
    assert statuses(await until(reader)) == [404]
    assert (await rest(reader)).startswith(b"HTTP/1.1 200")


async def test_a_client_that_asks_is_told_to_send_its_body(start_router, start_worker, dial):
    worker = await start_worker(routes={CHAT: answer()})
    reader, writer = await dial(await start_router(worker))
    for _ in range(2):
        writer.write(post(more=EXPECT))
        assert await until(reader) == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(BODY)
        assert statuses(await until(reader, b"{}")) == [200]
    assert [(s.body, "expect" in s.headers) for s in worker.sent_to(CHAT)] == [(BODY, False)] * 2


async def test_a_refusal_in_place_of_continue_ends_the_connection(start_router, dial):
    """The body may never come, and the next request would then be taken for it."""
    router = await start_router(max_body_bytes=1000)
    for sent, status in [(post("/nothing", EXPECT), 404), (post(CHAT, EXPECT, 1001), 413)]:
        reader, _ = await dial(router, sent)
        head = await until(reader)
        assert (statuses(head), CLOSE in head) == ([status], True)
        assert "error" in json.loads(await rest(reader))


async def test_a_chunked_upload_reaches_the_worker_whole(start_router, start_worker, dial):
    worker = await start_worker(routes={CHAT: answer()})
    router = await start_router(worker)
    pieces = [BODY[:9], b" " * 300_000, BODY[9:]]
    reader, writer = await dial(router, post(CHAT, CHUNKED, None))
    for piece in pieces:
        writer.write(b"%X;note=1\r\n%b\r\n" % (len(piece), piece))
        await router.get("/healthz")
    writer.write(b"0\r\nx-trailer: 1\r\n\r\n" + LAST)
    assert statuses(await rest(reader)) == [200, 200]
    (seen,) = worker.sent_to(CHAT)
    assert seen.body == b"".join(pieces)
    assert not any(name in seen.headers for name in ("transfer-encoding", "x-trailer"))


async def test_an_upload_that_is_abandoned_gives_its_memory_back(router, dial):
    for framing, start in [(b"content-length: 99\r\n", b"{"), (CHUNKED, b"99\r\n{")]:
        _, writer = await dial(router, post(CHAT, framing, None) + start)
        await eventually(lambda: router.metric("memory_used_bytes"))
        writer.close()
        await router.until(lambda: router.metric("memory_used_bytes"), 0)


@pytest.mark.parametrize(
    ("start", "filler", "end", "expected"),
    [
        (post("/nothing", length=MORE_THAN_SOCKETS_HOLD), b" ", LAST, [404, 200]),
        (post("/nothing", CLOSE, MORE_THAN_SOCKETS_HOLD), b" ", b"", [404]),
        (post(CHAT, EXPECT, MORE_THAN_SOCKETS_HOLD), b" ", b"", [413]),
        (post(CHAT, CHUNKED, None) + b"1\r\n{\r\n", b"z", b"", [400]),
        (b"", HEALTH, b"", [200] * 33),
    ],
    ids=["kept", "closed", "impatient", "bad chunk", "long pipeline"],
)
async def test_a_client_that_is_still_sending_gets_its_refusal(
    start_router, start, filler, end, expected
):
    router = await start_router(max_body_bytes=1000)
    sent = start + filler * (MORE_THAN_SOCKETS_HOLD // len(filler)) + end
    assert statuses(await send_all_then_read(router, sent)) == expected


async def test_a_body_that_goes_bad_while_it_is_read_is_refused_once(router, dial, caplog):
    reader, writer = await dial(router, post(CHAT, CHUNKED, None) + b"1\r\n{\r\n")
    await eventually(lambda: router.metric("memory_used_bytes"))
    writer.write(b"z" * MORE_THAN_SOCKETS_HOLD)
    await writer.drain()
    assert statuses(await rest(reader)) == [400]
    await router.until(lambda: router.metric("memory_used_bytes"), 0)
    assert "ERROR" not in caplog.text


async def test_a_refused_client_cannot_keep_its_connection_by_sending(start_router, dial):
    router = await start_router(client_timeout_seconds=0.1)
    _, writer = await dial(router, post("/nothing", CLOSE, 1 << 30))

    def is_reset():
        writer.write(b" ")
        return writer.is_closing()

    await eventually(is_reset)


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
@pytest.mark.parametrize("is_cut", [False, True], ids=["whole", "cut"])
async def test_a_stream_to_an_http_1_0_client_ends_with_a_close_or_a_reset(
    start_router, start_worker, dial, path, is_cut
):
    async def stream(request):
        response = await open_stream(request)
        await has_begun.wait()
        await (hang_up(request) if is_cut else response.write(EVENT))
        return response

    has_begun = asyncio.Event()
    router = await start_router(await start_worker(routes={path: stream}))
    reader, writer = await dial(router, post(path, EXPECT, version=b"1.0"))
    await eventually(lambda: router.metric("memory_used_bytes"))
    writer.write(BODY)
    head = await until(reader)
    assert (statuses(head), CLOSE in head, CHUNKED in head) == ([200], True, False)
    assert await until(reader, b"\n\n") == EVENT
    has_begun.set()
    if is_cut:
        with pytest.raises(ConnectionResetError):
            await rest(reader)
    else:
        assert await rest(reader) == EVENT


async def test_the_end_of_the_drain_starts_no_request_that_waits_in_a_pipeline(
    start_router, start_worker, dial
):
    worker = await start_worker(routes={CHAT: hang})
    router = await start_router(worker, drain_seconds=0)
    reader, _ = await dial(router, (post() + BODY) * 3)
    await eventually(lambda: worker.in_flight)
    await router.stop()
    assert (statuses(await rest(reader)), len(worker.sent_to(CHAT))) == ([503], 1)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_the_drain_waits_for_a_slow_https_reader_and_not_for_an_idle_one(run, tmp_path, caplog):
    """A pooled client reads nothing, so it never answers the router's TLS close."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=localhost"
    command = [need("openssl"), *request.split(), "-nodes", "-out", "crt", "-keyout", "key"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    files = {"tls_cert": tmp_path / "crt", "tls_key": tmp_path / "key"}
    tls = ssl.create_default_context(cafile=files["tls_cert"])

    def ask(url, path):
        client = tls.wrap_socket(socket.socket(), server_hostname="localhost")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        client.settimeout(PATIENCE_SECONDS)
        client.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        client.sendall(b"GET %b HTTP/1.1\r\n\r\n" % path)
        return client, client.recv(1 << 16)

    async def drain():
        async with running(Settings(port=0, drain_seconds=20, **files)) as router:
            idle, _ = await asyncio.to_thread(ask, router.url, b"/healthz")
            script = b"/dashboard/viewer/swagger-ui-bundle.js"
            slow, reply = await asyncio.to_thread(ask, router.url, script)
            with idle, slow:
                router.server.stop()
                reply += await asyncio.to_thread(b"".join, iter(lambda: slow.recv(1 << 16), b""))
                await router.stopped
        head, _, body = reply.partition(b"\r\n\r\n")
        assert b"content-length: %d\r\n" % len(body) in head

    run(drain())
    assert not any(sign in caplog.text for sign in ("The drain is over", "ERROR"))
