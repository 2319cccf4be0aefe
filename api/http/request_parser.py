"""Turns a client's bytes into requests, within limits on what an unfinished one may take."""

from typing import NamedTuple, Protocol
from urllib.parse import unquote

import httptools

from api.http.head import RequestHead

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
_ORDINARY_HEAD_BYTES = 8 << 10
_BYTES_PER_HEADER = 160
_MAX_PIECES_PER_READ = 4096
_MOST_LENGTH_DIGITS = 9
_LENGTH_LINE = b"\r\ncontent-length: "


class StopParsing(Exception):
    """Nothing more can be read from this client."""

    def __init__(self, cause: str) -> None:
        self.cause = cause


class RequestSink(Protocol):
    """Takes what each read adds to each request. It may raise `StopParsing`."""

    def on_request(
        self, head: RequestHead, promised_bytes: int, body: bytes, is_whole: bool
    ) -> None: ...

    def on_more_body(self, body: bytes, is_last: bool) -> None: ...


class _KnownHead(NamedTuple):
    """A head that was parsed before, and its bytes on either side of its length."""

    before: bytes
    after: bytes
    head: RequestHead


class RequestParser:
    """Owns the reading of one connection's requests. It does no I/O, and llhttp does the parsing.

    A client's heads mostly differ only in their length, so such a head is not parsed again.
    """

    def __init__(self, sink: RequestSink) -> None:
        self._sink = sink
        self._llhttp: httptools.HttpRequestParser | None = self._new_llhttp()
        self.is_unfinished = False
        """Whether a request has arrived only in part."""
        self.head_cost = 0
        """The memory in the latest headers, if that is more than usual."""
        self._known: _KnownHead | None = None
        self._body_bytes_left = 0
        """Of a request with the known head, whose bytes llhttp never sees."""
        self._url = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._in_body = False
        self._unannounced: tuple[RequestHead, int] | None = None
        self._pieces: list[bytes] = []
        self._unparsed_bytes = 0
        """Bytes since llhttp last finished something. It buffers a header until its end."""
        self._other_bytes_in_read = 0

    def close(self) -> None:
        """llhttp refers back to this parser, which would otherwise wait for a collection."""
        self._llhttp = None

    def feed(self, data: bytes) -> None:
        """Raises `StopParsing`."""
        if self._body_bytes_left:
            data = self._continue_known(data)
        elif self._known and not self.is_unfinished:
            data = self._begin_known(data, *self._known)
        if data:
            self._parse(data)

    def _begin_known(self, data: bytes, before: bytes, after: bytes, head: RequestHead) -> bytes:
        """Take a request with the known head, if `data` opens with one. Return what is left."""
        if not data.startswith(before):
            return data
        start = len(before)
        end = data.find(after, start, start + _MOST_LENGTH_DIGITS + len(after))
        if end < 0 or not (digits := data[start:end]).isdigit():
            return data
        length = int(digits)
        start = end + len(after)
        body = data[start : start + length]
        self._body_bytes_left = left = length - len(body)
        self.is_unfinished = left > 0
        self._sink.on_request(head, length, body, not left)
        return data[start + length :]

    def _continue_known(self, data: bytes) -> bytes:
        body = data[: self._body_bytes_left]
        self._body_bytes_left = left = self._body_bytes_left - len(body)
        self.is_unfinished = left > 0
        self._sink.on_more_body(body, not left)
        return data[len(body) :]

    def _parse(self, data: bytes) -> None:
        # Some clients end a body with a blank line, which must not start a request's deadline.
        if not (self.is_unfinished or data.lstrip(b"\r\n")):
            return
        self.is_unfinished = True
        self._other_bytes_in_read = len(data)
        self._unparsed_bytes += len(data)
        while data and self._llhttp:
            try:
                self._llhttp.feed_data(data)
                break
            except httptools.HttpParserUpgrade as offer:
                data = self._decline_upgrade() + data[offer.args[0] :]
            except httptools.HttpParserCallbackError as error:
                raise error.__context__ or error from None
            except httptools.HttpParserError:
                raise StopParsing("bad_http") from None
        if self.is_unfinished:
            self._measure_unfinished()
        if self._unannounced or self._pieces:
            self._pass_on(is_last=False)

    def _new_llhttp(self) -> httptools.HttpRequestParser:
        llhttp = httptools.HttpRequestParser(self)
        # A request that closes its connection gets its reply, whatever was sent behind it.
        llhttp.set_dangerous_leniencies(lenient_data_after_close=True)
        return llhttp

    def _decline_upgrade(self) -> bytes:
        """Return the head without its offer, since llhttp has skipped the body for the offer.

        Java's HTTP client and `curl --http2` offer HTTP/2 with an ordinary request.
        """
        assert self._llhttp is not None
        if self._llhttp.get_method() == b"CONNECT":
            raise StopParsing("bad_http")
        self._fields = [pair for pair in self._fields if pair[0].lower() != b"upgrade"]
        head = self._head_bytes()
        self._llhttp = self._new_llhttp()
        return head

    def _head_bytes(self) -> bytes:
        assert self._llhttp is not None
        version = self._llhttp.get_http_version().encode()
        line = b"%b %b HTTP/%b" % (self._llhttp.get_method(), self._url, version)
        return b"\r\n".join([line, *map(b": ".join, self._fields), b"\r\n"])

    def _measure_unfinished(self) -> None:
        if self._unparsed_bytes > MAX_HEAD_BYTES:
            raise StopParsing("headers_too_large")
        cost = max(self._unparsed_bytes, self._other_bytes_in_read)
        cost += len(self._fields) * _BYTES_PER_HEADER
        if cost > max(_ORDINARY_HEAD_BYTES, self.head_cost):
            self.head_cost = cost

    def _pass_on(self, is_last: bool) -> None:
        body = b"".join(self._pieces)
        self._pieces.clear()
        if self._unannounced:
            head, promised_bytes = self._unannounced
            self._unannounced = None
            self._sink.on_request(head, promised_bytes, body, is_last)
        else:
            self._sink.on_more_body(body, is_last)

    def _read_head(self, llhttp: httptools.HttpRequestParser) -> tuple[RequestHead, int]:
        promised_bytes = 0
        headers = []
        try:
            url = httptools.parse_url(self._url)
            path = unquote((url.path or b"/").decode("ascii"))
            for name, value in self._fields:
                if (name := name.lower()) == b"content-length":
                    promised_bytes = int(value)  # llhttp allows more leading zeros than `int`.
                else:
                    headers.append((name, value.rstrip(b" \t")))
        except (httptools.HttpParserError, ValueError):
            raise StopParsing("bad_http") from None
        is_http_1_0 = llhttp.get_http_version() != "1.1"
        head = RequestHead(
            llhttp.get_method().decode(),
            path,
            url.query or b"",
            headers,
            keeps_alive=llhttp.should_keep_alive() and not is_http_1_0,
            is_http_1_0=is_http_1_0,
        )
        return head, promised_bytes

    def _remember(self, head: RequestHead, written: bytes) -> None:
        """`written` is rebuilt from what llhttp read, so bytes equal to it mean this very head."""
        if not head.keeps_alive:
            self._known = None
        elif not self.head_cost and (at := written.lower().find(_LENGTH_LINE)) > 0:
            start = at + len(_LENGTH_LINE)
            self._known = _KnownHead(written[:start], written[written.index(b"\r", start) :], head)

    # llhttp calls the methods below.

    def on_message_begin(self) -> None:
        self.is_unfinished = True
        self._url = b""
        self._fields = []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_body:  # Trailers are ignored, so that none can pass for a header.
            return
        if len(self._fields) >= MAX_HEADERS:
            raise StopParsing("headers_too_large")
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        assert self._llhttp is not None
        written = self._head_bytes()
        if len(written) > MAX_HEAD_BYTES:
            raise StopParsing("headers_too_large")
        cost = len(written) + len(self._fields) * _BYTES_PER_HEADER
        self.head_cost = cost if cost > _ORDINARY_HEAD_BYTES else 0
        self._unparsed_bytes = 0
        if not self._llhttp.should_upgrade():
            self._in_body = True
            self._unannounced = self._read_head(self._llhttp)
            self._remember(self._unannounced[0], written)

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        self._other_bytes_in_read -= len(body)
        if len(self._pieces) >= _MAX_PIECES_PER_READ:
            raise StopParsing("tiny_chunks")
        self._pieces.append(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = self.is_unfinished = False
            self._unparsed_bytes = 0
            self._pass_on(is_last=True)
