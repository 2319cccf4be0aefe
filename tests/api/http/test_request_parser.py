"""The request parser on random streams, against their generator and against plain llhttp."""

import random
from collections import Counter
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

import httptools
import pytest

from api.http.request_parser import RequestParser, StopParsing

ROUNDS = 600
TARGETS = [
    (b"/v1/route", "/v1/route", b""),
    (b"/v1/routes", "/v1/routes", b""),
    (b"/v1/route?content-length=7", "/v1/route", b"content-length=7"),
    (b"/a%20b/%C3%A9?x=%20", "/a b/é", b"x=%20"),
    (b"http://router/healthz", "/healthz", b""),
]
FIELDS = [
    (b"Host", b"router"),
    (b"x-api-key", b"a"),
    (b"x-api-key", b"b"),
    (b"X-Content-Length", b"3"),
    (b"x-note", b"content-length: 3"),
    (b"x-empty", b""),
    (b"x-name", b"\xc3\xa9"),
    (b"Expect", b"100-continue"),
    (b"Connection", b"keep-alive"),
]
OFFER = [(b"Connection", b"Upgrade, HTTP2-Settings"), (b"Upgrade", b"h2c")]
LOOKALIKES = [b"{}", b"7", b"\r\n", b"0\r\n\r\n", b"GET / HTTP/1.1\r\n\r\n", b"\0\xff", b"a" * 300]
DAMAGE = [
    *(bytes([byte]) for byte in b"\0\t\n\r +-019:_a\xb2\xff"),
    b"",
    b"\r\n",
    b"9" * 20,
    b"0" * 5000,
    b"\r\ncontent-length: 1",
    b"\r\ntransfer-encoding: chunked",
    b"\r\nconnection: close",
]


class Request(NamedTuple):
    method: str
    path: str
    query: bytes
    headers: list
    keeps_alive: bool
    promised_bytes: int
    body: bytes


class Style:
    """One way to write a head. Its requests differ only in their bodies."""

    def __init__(self, rng, version=b"1.1", more=()):
        self.method = rng.choice(["POST", "POST", "PUT", "GET"])
        target, self.path, self.query = rng.choice(TARGETS)
        self.line = b"%b %b HTTP/%b" % (self.method.encode(), target, version)
        self.fields = rng.sample(FIELDS, rng.randrange(4)) + rng.choice([[], [], [], OFFER])
        self.fields += more
        self.keeps_alive = version == b"1.1" and not more
        self.framing = rng.choice(["length"] * 4 + ["chunks", "none"])
        self.framing_at = rng.randint(0, len(self.fields))
        self.length_name = rng.choice([b"content-length", b"Content-Length"])
        self.digits = rng.choice([b"%d"] * 4 + [b"%04d", b"%012d"])
        self.layout = rng.choice([b"%b: %b"] * 4 + [b"%b:%b", b"%b:  %b "])

    def request(self, rng):
        """Return its bytes, and what they mean."""
        pieces = [] if self.framing == "none" else rng.choices(LOOKALIKES, k=rng.randrange(4))
        body = sent = b"".join(pieces)
        fields, promised = list(self.fields), 0
        if self.framing == "length":
            promised = len(body)
            fields.insert(self.framing_at, (self.length_name, self.digits % promised))
        elif self.framing == "chunks":
            fields.insert(self.framing_at, (b"Transfer-Encoding", b"chunked"))
            chunk = rng.choice([b"%x\r\n%b\r\n", b"%X;a=b\r\n%b\r\n"])
            sent = b"".join(chunk % (len(piece), piece) for piece in pieces)
            sent += rng.choice([b"0\r\n\r\n", b"0\r\nx-api-key: late\r\n\r\n"])
        head = b"\r\n".join([self.line, *(self.layout % field for field in fields), b"\r\n"])
        hidden = (b"content-length", b"upgrade")
        headers = [(name.lower(), value) for name, value in fields if name.lower() not in hidden]
        meant = (self.method, self.path, self.query, headers, self.keeps_alive, promised, body)
        return head + sent + rng.choice([b""] * 9 + [b"\r\n"]), Request(*meant)


def random_requests(rng):
    styles = rng.choices([Style(rng), Style(rng)], [3, 1], k=rng.randint(2, 8))
    if rng.random() < 0.2:
        closing = [(b"1.0", []), (b"1.1", [(b"Connection", b"close")])]
        styles.append(Style(rng, *rng.choice(closing)))
    return zip(*(style.request(rng) for style in styles), strict=True)


def random_reads(rng, requests):
    """Many reads begin with a request, since only such a read can take the shortcut."""
    share = rng.choice([0, 0.7, 1, 1])
    reads = [b""]
    for request in requests:
        reads[-1] += request
        if rng.random() < share:
            reads.append(b"")
    for _ in range(rng.choice([0, 2, 6, 40])):
        at = rng.randrange(len(reads))
        cut = rng.randint(0, len(reads[at]))
        reads[at : at + 1] = reads[at][:cut], reads[at][cut:]
    return [read for read in reads if read]


def damaged(rng, request):
    """Half of the damage is to the length, which is all that the shortcut reads for itself."""
    at = rng.randrange(len(request))
    if rng.random() < 0.5 and (found := request.lower().find(b"\ncontent-length:")) > 0:
        at = found + rng.randint(16, 21)
    return request[:at] + rng.choice(DAMAGE) + request[at + rng.choice([0, 0, 1, 2]) :]


class Parsed:
    def __init__(self, reads):
        self.requests, self.heads, self.is_stopped = [], [], False
        self._open = None
        self.parser = RequestParser(self)
        try:
            for read in reads:
                self.parser.feed(read)
        except StopParsing:
            self.is_stopped = True

    @property
    def shortcuts(self):
        return len(self.heads) - len(set(self.heads))

    def on_request(self, head, promised_bytes, body, is_whole):
        assert self._open is None
        self.heads.append(head)
        said = (head.method, head.path, head.query, list(head.headers), head.keeps_alive)
        self._open = Request(*said, promised_bytes, b"")
        self.on_more_body(body, is_whole)

    def on_more_body(self, body, is_last):
        self._open = self._open._replace(body=self._open.body + body)
        if is_last:
            self.requests.append(self._open)
            self._open = None


class PlainLlhttp:
    """Reads a stream in one piece, up to its first fault or offer of an upgrade."""

    def __init__(self, stream):
        self.requests, self.ending = [], "offer"
        self._llhttp = httptools.HttpRequestParser(self)
        self._llhttp.set_dangerous_leniencies(lenient_data_after_close=True)
        try:
            with suppress(httptools.HttpParserUpgrade):
                self._llhttp.feed_data(stream)
                self.ending = "read"
        except httptools.HttpParserError:
            self.ending = "fault"

    def on_message_begin(self):
        self._url, self._fields, self._body = b"", [], b""

    def on_url(self, url):
        self._url += url

    def on_header(self, name, value):
        self._fields.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self):
        llhttp, url = self._llhttp, httptools.parse_url(self._url)
        self._said = (
            llhttp.get_method().decode(),
            unquote((url.path or b"/").decode("ascii")),
            url.query or b"",
            [field for field in self._fields if field[0] != b"content-length"],
            llhttp.should_keep_alive() and llhttp.get_http_version() == "1.1",
            int(dict(self._fields).get(b"content-length", 0)),
        )

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        if not self._llhttp.should_upgrade():
            self.requests.append(Request(*self._said, self._body))


def test_valid_requests_are_the_same_however_they_are_split():
    shortcuts = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        sent, meant = random_requests(rng)
        parsed = Parsed(random_reads(rng, sent))
        assert (parsed.requests, parsed.is_stopped) == (list(meant), False), seed
        assert not parsed.parser.is_unfinished, seed
        shortcuts += parsed.shortcuts
    assert shortcuts > ROUNDS / 4


def test_damaged_requests_mean_what_they_mean_to_plain_llhttp():
    endings = Counter()
    for seed in range(2 * ROUNDS):
        rng = random.Random(seed)
        sent = list(next(random_requests(rng)))
        at = rng.randrange(len(sent))
        sent[at] = damaged(rng, sent[at])
        parsed, plain = Parsed(random_reads(rng, sent)), PlainLlhttp(b"".join(sent))
        if plain.ending == "offer":
            assert parsed.requests[: len(plain.requests)] == plain.requests, seed
        else:
            assert parsed.requests == plain.requests, seed
            assert parsed.is_stopped == (plain.ending == "fault"), seed
        endings[plain.ending] += bool(parsed.shortcuts)
    assert min(endings["read"], endings["fault"]) > ROUNDS / 20


@pytest.mark.parametrize("repeats", [0, 1], ids=["new head", "known head"])
def test_a_request_is_unfinished_until_its_last_byte(repeats):
    request = b"POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}"
    for size in range(1, len(request) + 1):
        parsed = Parsed([request] * repeats + [request[:size]])
        assert parsed.parser.is_unfinished == (size < len(request))
