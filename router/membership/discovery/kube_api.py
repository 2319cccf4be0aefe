"""Lists and watches one namespace's objects.

A client library would build every field of every Pod. This decodes only the few that are needed.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import aiohttp
import msgspec
from msgspec import Struct, field

from router.engines.client import CONNECT_SECONDS, CallFailed
from router.membership.discovery.access import ClusterAccess

T = TypeVar("T")
_PAGE_ITEMS = 100  # A page this small is decoded and applied without holding up the loop.
_CALL_SECONDS = 15.0
_MAX_MESSAGE_BYTES = 64 << 20


class ResourceQuery(NamedTuple, Generic[T]):
    """Which objects to list or watch, and the type that each is decoded into."""

    api_path: str
    plural: str
    shape: type[T]
    selectors: dict[str, str]


class _ListMetadata(Struct, rename="camel"):
    resource_version: str
    next_page: str = field(default="", name="continue")


class _ObjectList(Struct):
    metadata: _ListMetadata
    items: list[msgspec.Raw] | None = None


class _WatchEvent(Struct):
    type: str
    object: msgspec.Raw


class _StatusDetails(Struct, rename="camel"):
    retry_after_seconds: int = 0


class _ApiStatus(Struct):
    code: int = 500
    message: str = ""
    details: _StatusDetails = field(default_factory=_StatusDetails)


class ListPage(NamedTuple, Generic[T]):
    items: list[T]
    resource_version: str


class ObjectChange(NamedTuple, Generic[T]):
    object: T
    is_deleted: bool


class KubeApiError(CallFailed):
    """The API server's refusal in its own words, and how long it asks us to stay away."""

    def __init__(self, status: _ApiStatus, plural: str) -> None:
        super().__init__(status.message, status.code)
        self.plural = plural
        self.retry_after_seconds = status.details.retry_after_seconds


class KubeApi:
    """Owns the HTTP calls to one namespace of the API server. A refusal raises `KubeApiError`."""

    def __init__(self, http: aiohttp.ClientSession, access: ClusterAccess, namespace: str) -> None:
        self._http = http
        self._access = access
        self._namespace = namespace

    async def pages(self, query: ResourceQuery[T]) -> AsyncIterator[ListPage[T]]:
        params = {"limit": str(_PAGE_ITEMS)}
        while True:
            async with self._get(query, params, _CALL_SECONDS) as response:
                page = msgspec.json.decode(await _body(response), type=_ObjectList)
            items = [msgspec.json.decode(item, type=query.shape) for item in page.items or ()]
            yield ListPage(items, page.metadata.resource_version)
            if not page.metadata.next_page:
                return
            params["continue"] = page.metadata.next_page

    @asynccontextmanager
    async def watch(
        self, query: ResourceQuery[T], version: str, seconds: int
    ) -> AsyncIterator[AsyncIterator[ObjectChange[T]]]:
        """The server ends the watch after `seconds`. Our later deadline catches a dead link."""
        params = {"watch": "true", "resourceVersion": version, "timeoutSeconds": str(seconds)}
        async with self._get(query, params, seconds + min(seconds, _CALL_SECONDS)) as response:
            yield _changes(response, query)

    @asynccontextmanager
    async def _get(
        self, query: ResourceQuery[Any], params: dict[str, str], seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        access = self._access
        async with self._http.get(
            f"{access.server}/{query.api_path}/namespaces/{self._namespace}/{query.plural}",
            params=query.selectors | params,
            headers={"Authorization": f"Bearer {access.token}"} if access.token else {},
            ssl=access.tls,
            server_hostname=access.server_name,
            proxy=access.proxy,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=CONNECT_SECONDS),
        ) as response:
            if response.status != 200:
                raise KubeApiError(await _status_of(response), query.plural)
            yield response


async def _status_of(response: aiohttp.ClientResponse) -> _ApiStatus:
    try:
        status = msgspec.json.decode(await _body(response), type=_ApiStatus)
    except (msgspec.DecodeError, UnicodeError):
        status = _ApiStatus(message=response.reason or "")
    status.code = response.status
    # Kubernetes always gives Retry-After in seconds, never as a date.
    retry_after = response.headers.get("Retry-After", "")
    if retry_after.isdecimal() and len(retry_after) < 10:
        status.details.retry_after_seconds = int(retry_after)
    return status


async def _body(response: aiohttp.ClientResponse) -> bytearray:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        _check_size(body)
    return body


async def _changes(
    response: aiohttp.ClientResponse, query: ResourceQuery[T]
) -> AsyncIterator[ObjectChange[T]]:
    # Lines are split here because a Pod can be longer than aiohttp's line reader allows.
    rest = b""
    async for chunk in response.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        _check_size(rest)
        for line in filter(None, lines):
            event = msgspec.json.decode(line, type=_WatchEvent)
            if event.type == "ERROR":
                raise KubeApiError(msgspec.json.decode(event.object, type=_ApiStatus), query.plural)
            if event.type in ("ADDED", "MODIFIED", "DELETED"):
                changed = msgspec.json.decode(event.object, type=query.shape)
                yield ObjectChange(changed, event.type == "DELETED")


def _check_size(message: bytes | bytearray) -> None:
    if len(message) > _MAX_MESSAGE_BYTES:
        raise CallFailed("the answer is too large", 200)
