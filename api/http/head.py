"""A request's line and headers, whichever front end read them."""

from collections.abc import Sequence

Headers = Sequence[tuple[bytes, bytes]]
"""Their names are in lower case."""


class RequestHead:
    """What a request says before its body. Requests that differ only in length may share one."""

    __slots__ = (
        "forwardable",
        "header",
        "headers",
        "is_from_gateway",
        "is_http_1_0",
        "keeps_alive",
        "method",
        "path",
        "query",
    )

    def __init__(
        self,
        method: str,
        path: str,
        query: bytes,
        headers: Headers,
        *,
        keeps_alive: bool = False,
        is_http_1_0: bool = False,
        is_from_gateway: bool = False,
    ) -> None:
        self.method = method
        self.path = path
        self.query = query
        self.headers = headers
        self.header = dict(reversed(headers)).get
        """From a name to its first value."""
        self.keeps_alive = keeps_alive
        self.is_http_1_0 = is_http_1_0
        """Such a client understands neither chunks nor 100 Continue."""
        self.is_from_gateway = is_from_gateway
        """True for a request that a gateway puts to the endpoint picker."""
        self.forwardable: dict[bytes, bytes] | None = None
        """The headers that may go on to a worker, once the proxy has picked them out."""
