"""Lists and watches one namespace's Pods."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
import msgspec
from msgspec import Struct, field

from router.fleet.client import CONNECT_SECONDS, CallFailed
from router.membership.discovery.access import ClusterAccess
from router.membership.discovery.pod_specs import Pod

_PAGE_PODS = 100  # small enough to decode and apply without holding up the loop
_CALL_SECONDS = 15.0
_MAX_MESSAGE_BYTES = 64 << 20


class _ListMetadata(Struct, rename="camel"):
    resource_version: str
    next_page: str = field(default="", name="continue")


class Page(Struct):
    metadata: _ListMetadata
    items: list[Pod] | None = None


class _Event(Struct):
    type: str
    object: msgspec.Raw


class _Refusal(Struct):
    code: int = 500
    message: str = ""


class Change(NamedTuple):
    pod: Pod
    is_deleted: bool


class PodApi:
    """A refusal raises `CallFailed`, with the server's own words."""

    def __init__(
        self, http: aiohttp.ClientSession, access: ClusterAccess, namespace: str, selector: str
    ) -> None:
        self._http, self._access, self._selector = http, access, selector
        self._url = f"{access.server}/api/v1/namespaces/{namespace}/pods"

    async def pages(self) -> AsyncIterator[Page]:
        query = {"limit": str(_PAGE_PODS)}
        while True:
            async with self._get(query, _CALL_SECONDS) as response:
                page = msgspec.json.decode(await _body(response), type=Page)
            yield page
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    @asynccontextmanager
    async def watch(self, version: str, seconds: int) -> AsyncIterator[AsyncIterator[Change]]:
        """The server ends it after `seconds`. Our own deadline catches a dead connection."""
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": str(seconds)}
        async with self._get(query, seconds + min(seconds, _CALL_SECONDS)) as response:
            yield _changes(response)

    @asynccontextmanager
    async def _get(
        self, query: dict[str, str], seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        access = self._access
        async with self._http.get(
            self._url,
            params={"labelSelector": self._selector, **query},
            headers={"Authorization": f"Bearer {access.token}"} if access.token else {},
            ssl=access.tls,
            server_hostname=access.server_name,
            proxy=access.proxy,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=CONNECT_SECONDS),
        ) as response:
            if response.status != 200:
                try:
                    words = msgspec.json.decode(await _body(response), type=_Refusal).message
                except (msgspec.DecodeError, UnicodeError):
                    words = response.reason or ""
                raise CallFailed(words, response.status)
            yield response


async def _body(response: aiohttp.ClientResponse) -> bytearray:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        _check_size(body)
    return body


async def _changes(response: aiohttp.ClientResponse) -> AsyncIterator[Change]:
    # Not aiohttp's line reader: a Pod can be longer than its limit.
    rest = b""
    async for chunk in response.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        _check_size(rest)
        for line in filter(None, lines):
            event = msgspec.json.decode(line, type=_Event)
            if event.type == "ERROR":
                refusal = msgspec.json.decode(event.object, type=_Refusal)
                raise CallFailed(refusal.message, refusal.code)
            if event.type in ("ADDED", "MODIFIED", "DELETED"):
                yield Change(msgspec.json.decode(event.object, type=Pod), event.type == "DELETED")


def _check_size(message: bytes | bytearray) -> None:
    if len(message) > _MAX_MESSAGE_BYTES:
        raise CallFailed("the answer is too large", 200)
