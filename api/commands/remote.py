"""A running router, as the commands that call its admin routes meet it."""

import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from rich.console import Console
from rich.text import Text
from yarl import URL

from api.server.settings import as_keys
from indexer import DECODE_ERRORS
from router.engines.client import describe
from router.errors import CannotStart
from router.fleet.spec import normal_url

Json = dict[str, Any]
_CALL_SECONDS = 10.0


def plain(text: object, style: str = "") -> Text:
    """Neither markup nor terminal controls, whatever a worker has named itself."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    return Text(shown, style)


def describe_handover(worker: Json) -> str:
    return f"{worker['id']} is draining: {_what_is_left(worker)}."


def _what_is_left(worker: Json) -> str:
    handover = worker["handover"]
    if handover["can_stop"]:
        return "it can be stopped"
    in_flight = f"{worker['active_requests']:,} request(s) in flight"
    if handover["seconds_left"] and not handover["sessions"]:
        seconds = handover["seconds_left"]
        return f"it may hold sessions that this router did not see, for {seconds:.0f} s more"
    if not handover["sessions"]:
        return in_flight if worker["active_requests"] else "a peer is pulling from it"
    return (
        f"only it holds {handover['tokens']:,} tokens of {handover['sessions']:,} session(s), "
        f"for {handover['seconds_left']:.0f} s more at most; {in_flight}"
    )


class RouterRefused(Exception):
    """The message says what to do about it."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RemoteRouter:
    """Owns the calls to one router, and puts their failures in its operator's words."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http = http
        self.url = url

    async def call(self, method: str, path: str, body: Json | None = None) -> Json:
        url = URL(self.url + path, encoded=True)
        try:
            async with self._http.request(method, url, json=body, allow_redirects=False) as reply:
                status, text = reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RouterRefused(self._why_unreached(error)) from None
        if status in (401, 403):
            advice = "Give --admin-key, or start the router with one."
            raise RouterRefused(f"{self.url} wants its admin key. {advice}", status)
        try:
            answer = msgspec.json.decode(text, type=Json)
            if status >= 300:
                raise RouterRefused(answer["error"]["message"], status)
        except (KeyError, TypeError, *DECODE_ERRORS):
            raise self.not_a_router() from None
        return answer

    def not_a_router(self) -> RouterRefused:
        return RouterRefused(f"{self.url} is not a kvrouter. Give the router's address with --url.")

    def _why_unreached(self, error: Exception) -> str:
        url, cause = self.url, describe(error)
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            why = getattr(error.certificate_error, "verify_message", cause)
            return f"{url} is not trusted: {why}. Give --ca-cert, and a name in its certificate."
        if url.startswith("http://") and "refused" not in cause:
            cause += "; if it has --tls-cert, use https://"
        return f"No router answers at {url}: {cause}. Start one, or give --url."


async def with_router(
    url: str,
    admin_key: str | None,
    ca_cert: Path | None,
    work: Callable[[RemoteRouter], Awaitable[bool]],
) -> bool:
    """What `work` returns, or False once its failure has been printed."""
    try:
        url = normal_url(url)
    except ValueError as error:
        raise CannotStart(f"--url: {error}.") from None
    try:
        admin_key = next(iter(as_keys(admin_key)), None)  # During a rotation there are several.
    except ValueError as error:
        raise CannotStart(f"--admin-key: {error}.") from None
    try:
        tls = ssl.create_default_context(cafile=ca_cert)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise CannotStart(f"--ca-cert {ca_cert} cannot be read: {cause}.") from None
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=tls, force_close=True),
        headers={"authorization": f"Bearer {admin_key}"} if admin_key else None,
        timeout=aiohttp.ClientTimeout(_CALL_SECONDS),
    ) as http:
        router = RemoteRouter(http, url)
        try:
            return await work(router)
        except (RouterRefused, KeyError, TypeError) as error:
            refusal = error if isinstance(error, RouterRefused) else router.not_a_router()
    Console(stderr=True).print(plain(f"Error: {refusal}"), soft_wrap=True)
    return False
