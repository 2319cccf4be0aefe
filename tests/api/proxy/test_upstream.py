"""The proxy's own HTTP client, against a socket that sends whatever bytes a test names."""

import asyncio
import random
import ssl
import subprocess
from contextlib import closing

import pytest

from api.proxy.upstream import NotConnected, Upstream
from api.server.head import RequestHead
from tests.support.engines import CHAT, open_stream
from tests.support.router import eventually
from tests.support.tools import need

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n3\r\nhel\r\n2;x=y\r\nlo\r\n0\r\n"
WHOLE = {
    "length": OK + b"Content-Length: 5\r\n\r\nhello",
    "chunks": CHUNKED + b"\r\n",
    "trailer": CHUNKED + b"X-Sum: 1\r\n\r\n",
    "interim": b"HTTP/1.1 100 Continue\r\nX-Early: 1\r\n\r\n" + CHUNKED + b"\r\n",
}


class ScriptedWorker:
    """Answers each request with `pieces`, and then closes if `closes` is set."""

    def __init__(self):
        self.pieces, self.closes, self.connections = [], False, 0

    async def serve(self, reader, writer):
        self.connections += 1
        try:
            while await reader.readuntil(b"\r\n\r\n{}"):
                closes = self.closes
                for piece in self.pieces:
                    writer.write(piece)
                    await writer.drain()
                    await asyncio.sleep(0)
                if closes:
                    break
        except (OSError, EOFError):
            pass
        finally:
            writer.close()

    async def ask(self, streamed=False, headers=None):
        head = RequestHead("POST", "/", b"", [])
        with await self.upstream.request(self.url, head, headers or {}, b"{}") as reply:
            if not streamed:
                return reply.status, await reply.read(1000)
            chunks = []
            last = await reply.stream(chunks.append, lambda: asyncio.sleep(0))
            return reply.status, b"".join([*chunks, last])


@pytest.fixture
async def worker():
    worker = ScriptedWorker()
    server = await asyncio.start_server(worker.serve, "127.0.0.1", 0)
    worker.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    worker.upstream = Upstream()
    yield worker
    worker.upstream.close()
    server.close()


def cut_at_random(data, rng):
    cuts = sorted(rng.sample(range(len(data) + 1), min(len(data), rng.randrange(6))))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("reply", WHOLE.values(), ids=WHOLE)
async def test_a_reply_is_the_same_however_it_is_split_and_its_connection_is_reused(worker, reply):
    rng = random.Random(1)
    for number in range(40):
        worker.pieces = cut_at_random(reply, rng)
        assert await worker.ask(streamed=number % 2) == (200, b"hello")
    assert worker.connections == 1


@pytest.mark.parametrize("reply", WHOLE.values(), ids=WHOLE)
async def test_a_reply_cut_at_any_byte_is_an_error(worker, reply):
    worker.closes = True
    for length in range(len(reply)):
        worker.pieces = [reply[:length]]
        with pytest.raises(ConnectionError):
            await worker.ask(streamed=length % 2)


async def test_a_body_without_a_length_ends_with_its_connection(worker):
    worker.pieces, worker.closes = [b"HTTP/1.0 200 OK\r\n\r\nhel", b"lo"], True
    assert [await worker.ask(streamed) for streamed in (False, True)] == [(200, b"hello")] * 2


async def test_a_surplus_reply_is_never_given_to_the_next_request(worker):
    worker.pieces = [WHOLE["length"] + OK + b"Content-Length: 5\r\n\r\nwrong"]
    assert [await worker.ask() for _ in range(2)] == [(200, b"hello")] * 2
    assert worker.connections == 2


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([b"\xff\x00\x00\x00\x00\x00\x00\x00\x01\x7f"], "not HTTP"),
        ([b"HTTP/1.1 999 Odd\r\n\r\n"], "not HTTP"),
        ([OK + b"X: ", *[b"x" * 10_000] * 100], "headers are too long"),
        ([CHUNKED + b"X: ", *[b"x" * 10_000] * 100], "headers are too long"),
        ([OK + b"\r\n", b"x" * 2000], "great length"),
    ],
)
async def test_a_reply_that_cannot_be_relayed_says_why(worker, pieces, cause):
    worker.pieces = pieces
    with pytest.raises(OSError, match=cause):
        await worker.ask()


async def test_damaged_replies_end_in_a_status_or_a_connection_error(worker):
    rng, outcomes = random.Random(2), set()
    worker.closes = True
    for number in range(600):
        data = bytearray(
            rng.choice(list(WHOLE.values())).replace(OK, OK + b"Connection: close\r\n")
        )
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.choice([b"", b"\r\n", b"9", rng.randbytes(2)])
        worker.pieces = cut_at_random(bytes(data), rng)
        try:
            status, _ = await asyncio.wait_for(worker.ask(streamed=number % 2), 30)
            assert 200 <= status < 600
            outcomes.add("status")
        except OSError as error:
            outcomes.add(type(error).__name__)
    assert {"status", "BadReply", "ConnectionError"} <= outcomes
    assert "TimeoutError" not in outcomes


async def test_a_line_break_in_a_header_is_never_sent(worker):
    with pytest.raises(ValueError, match="line break"):
        await worker.ask(headers={b"x": b"1\r\ny: 2"})
    assert worker.connections == 0


async def test_a_client_that_stops_reading_slows_its_worker(start_router, start_worker):
    async def flood(request):
        response = await open_stream(request)
        for _ in range(100):
            await response.write(b"x" * 1_000_000)
            sent.append(1)
        return response

    async def has_stalled():
        before = len(sent)
        await asyncio.sleep(0.2)
        return len(sent) == before

    sent = []
    router = await start_router(await start_worker(routes={CHAT: flood}))
    async with router.http.post(CHAT, json={"messages": [], "stream": True}) as response:
        await eventually(has_stalled)
        assert len(sent) < 50
        assert (await response.read()).count(b"x") == 100_000_000


async def test_a_worker_behind_tls_is_served_only_if_its_certificate_is_trusted(
    worker, tmp_path, monkeypatch
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "req -x509 -newkey ed25519 -nodes -subj /CN=worker -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([need("openssl"), *make.split(), *files], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    server = await asyncio.start_server(worker.serve, "127.0.0.1", 0, ssl=context)
    worker.url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    worker.pieces = [WHOLE["chunks"]]
    with pytest.raises(NotConnected, match="CERTIFICATE_VERIFY_FAILED"):
        await worker.ask()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    worker.upstream = Upstream()
    assert await worker.ask(streamed=True) == (200, b"hello")
    server.close()


async def test_a_connection_that_the_worker_closes_as_it_is_reused_is_dialled_again(cleanup):
    async def serve_one(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(WHOLE["length"])
        await reader.read(1)
        writer.write(last_words)
        writer.close()

    server = await cleanup.enter_async_context(
        await asyncio.start_server(serve_one, "127.0.0.1", 0)
    )
    worker = ScriptedWorker()
    worker.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    worker.upstream = cleanup.enter_context(closing(Upstream()))
    last_words = b""
    assert [await worker.ask() for _ in range(3)] == [(200, b"hello")] * 3
    last_words = OK  # A worker that began to answer has read the request.
    with pytest.raises(ConnectionError):
        await worker.ask()
