"""Plain endpoints: the proxy's and the questions', which FastAPI would slow down too much."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from starlette.routing import compile_path

from api.server.access import Need
from api.server.call import Handler
from api.server.head import RequestHead

Json = dict[str, Any]
Shape = type | Json
"""A msgspec `Struct`, or a JSON schema."""
AtOnce = Callable[[RequestHead, bytes], bytes | None]
"""From a request's head and body to a JSON reply. None means that it has changed nothing."""


class Endpoint(NamedTuple):
    """A route whose handler answers a `Call` itself. Its path has at most one parameter."""

    method: str
    path: str
    handler: Handler
    summary: str
    label: str
    """Its name in `kvrouter_requests_total`."""
    tag: str | None
    """Its group in the schema. None leaves it out."""
    key: Need = "api"
    in_picker: bool = False
    """Whether a gateway's clients reach it too, through the endpoint picker."""
    forwards: bool = False
    """Whether its requests count in the metrics by model and tenant."""
    at_once: AtOnce | None = None
    """May answer it straight from the HTTP parser."""
    body: Shape | None = None
    example: Any = None
    answer: Shape | None = None
    has_our_errors: bool = True


class EndpointTable:
    """Finds the plain endpoints at a path."""

    def __init__(self, *endpoints: Endpoint) -> None:
        self._all = endpoints
        self._by_path: dict[str, dict[str, Endpoint]] = {}
        self._by_pattern: dict[re.Pattern[str], dict[str, Endpoint]] = {}
        for endpoint in self._all:
            pattern, _, parameters = compile_path(endpoint.path)
            if parameters:
                self._by_pattern.setdefault(pattern, {})[endpoint.method] = endpoint
            else:
                self._by_path.setdefault(endpoint.path, {})[endpoint.method] = endpoint

    def __iter__(self) -> Iterator[Endpoint]:
        return iter(self._all)

    def at(self, path: str) -> tuple[Mapping[str, Endpoint], str]:
        """Return them by method, and the value of the path's parameter."""
        if endpoints := self._by_path.get(path):
            return endpoints, ""
        for pattern, endpoints in self._by_pattern.items():
            if found := pattern.fullmatch(path):
                return endpoints, found[1]
        return {}, ""
