"""A request's line and headers, whichever front end read them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Headers = Sequence[tuple[bytes, bytes]]
"""Their names are in lower case."""
JSON_TYPE = (b"content-type", b"application/json")


def id_headers(request_id: bytes) -> Headers:
    """OpenAI's clients look for a reply's id in the first, and Anthropic's in the second."""
    return (b"x-request-id", request_id), (b"request-id", request_id)


@dataclass(eq=False, repr=False)
class RequestHead:
    """What a request says before its body."""

    method: str
    path: str
    query: bytes
    headers: Headers
    scope: Mapping[str, Any] = field(default_factory=dict)
    """uvicorn's ASGI scope, if the request came through it."""
    is_from_gateway: bool = False
    """True for a request that a gateway puts to the endpoint picker."""

    def __post_init__(self) -> None:
        # The front end leaves the body out of a reply to HEAD, so no route need know.
        self.method = "GET" if self.method == "HEAD" else self.method
        self.header = dict(reversed(self.headers)).get
        """From a name to its first value."""
