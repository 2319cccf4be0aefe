"""uvicorn's HTTP connection, but it declines upgrades and has our shape of error.

Java's HTTP client and `curl --http2` offer HTTP/2 with an ordinary request. The parser then skips
the body, so the request is parsed again without the offer.
"""

import httptools

from api.http.asgi import error_body
from api.http.direct import DirectConnection
from router.core.errors import BadInput

_NOT_HTTP = error_body(
    "This is not a valid HTTP/1.1 request. Use http://, not https://, and percent-encode the URL.",
    BadInput.type,
    "bad_http",
)
_REFUSAL = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
    b"content-length: %d\r\n\r\n%b" % (len(_NOT_HTTP), _NOT_HTTP)
)


class Connection(DirectConnection):
    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                break
            except httptools.HttpParserUpgrade as offer:
                if self.parser.get_method() == b"CONNECT":
                    break
                data = self._head_without_offer() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's
        self.logger.warning("A request was not valid HTTP/1.1. Is a client using https://?")
        self.transport.write(_REFUSAL)
        self.transport.close()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])
