"""Where every request enters: its key and size are checked, then a plain route or FastAPI runs."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from starlette.types import Message, Receive, Scope, Send

from api.http.access import Access, Need
from api.http.asgi import (
    CLIENT_LEFT,
    JSON_TYPE,
    Call,
    ClientLeft,
    Handler,
    as_utf8,
    read_body,
    send_bytes,
    send_error,
)
from api.proxy.handler import Proxy
from api.proxy.request import APIS
from api.reporting.metrics import Metrics
from api.routes import events
from api.routes.dynamo import DynamoIndexer, in_dynamo_style
from api.routes.questions import Questions
from api.server.app import create_app
from router.core.errors import InternalError, RouterError, Unavailable, WrongMethod
from router.service.service import Service

log = logging.getLogger(__name__)


class Route(NamedTuple):
    name: str
    need: Need | None
    handler: Handler
    method: str | None = "POST"


class Front:
    def __init__(self, service: Service, access: Access) -> None:
        self._access, self._max_body_bytes = access, service.options.max_body_bytes
        metrics = Metrics(service)
        self._requests, self._app = metrics.requests, create_app(service, metrics)
        questions, dynamo = Questions(service, access), DynamoIndexer(service)
        self._questions = questions
        proxy = Proxy(service, access, metrics.fallbacks)
        self._plain = {
            "/v1/route": Route("route", "api", questions.route),
            "/v1/overlap": Route("overlap", "api", questions.overlap),
            **{path: Route(api.name, "api", proxy.handle) for path, api in APIS.items()},
            "/query": Route("dynamo", "api", in_dynamo_style(dynamo.query)),
            "/query_by_hash": Route("dynamo", "api", in_dynamo_style(dynamo.query_by_hash)),
            "/register": Route("dynamo", "admin", in_dynamo_style(dynamo.register, 201)),
            "/unregister": Route("dynamo", "admin", in_dynamo_style(dynamo.unregister)),
            "/workers": Route("dynamo", "admin", in_dynamo_style(dynamo.workers), "GET"),
            "/health": Route(
                "dynamo", None, lambda call: send_bytes(call.send, 200, b"", ()), "GET"
            ),
        }
        self._push = Route("events", "ingest", partial(events.push, service))
        needs: dict[str, Need] = {
            "/v1/reservations": "api",
            "/v1/models": "api",
            "/v1/workers": "admin",
            "/v1/prefixes": "admin",
            "/dashboard/data": "admin",
        }
        self._by_prefix = {
            prefix: Route(prefix.rpartition("/")[2], need, self._to_fastapi, None)
            for prefix, need in needs.items()
        }
        self._open = Route("other", None, self._to_fastapi, None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._plain.get(scope["path"]) or self._other_route(scope)
        try:
            if route.need:
                self._access.check(scope, route.need)
            if route.method and route.method != scope["method"]:
                raise WrongMethod(route.method)
            body = await read_body(scope, receive, self._max_body_bytes)
            status = await route.handler(Call(scope, body, receive, send))
        except RouterError as error:
            status = await send_error(send, error)
        except ClientLeft:
            status = CLIENT_LEFT
        except asyncio.CancelledError:  # the drain is over, and this task ends here
            stopping = Unavailable("shutting_down", "The router is stopping. Send this again.")
            status = await _give_up(send, stopping)
        except Exception:
            log.exception("A request to the %s route failed", route.name)
            status = await _give_up(send, InternalError())
        self._requests[route.name, status] += 1

    def route_at_once(self, scope: Scope, body: bytes) -> bytes | None:
        """What fails here comes again the usual way, and is answered there."""
        try:
            self._access.check(scope, "api")
            reply = self._questions.route_at_once(scope, body)
        except Exception:  # noqa: BLE001
            return None
        self._requests["route", 200] += reply is not None
        return reply

    def _other_route(self, scope: Scope) -> Route:
        path: str = scope["path"]
        is_push = path.startswith(events.PREFIX) and path[len(events.PREFIX) :].endswith(
            events.SUFFIX
        )
        if is_push and scope["method"] == "POST":
            return self._push
        return next(
            (r for prefix, r in self._by_prefix.items() if path.startswith(prefix)), self._open
        )

    async def _to_fastapi(self, call: Call) -> int:
        """Bodies are JSON whatever their Content-Type, as on the plain routes."""
        status, unread = 500, [{"type": "http.request", "body": as_utf8(call.body)}]
        headers = [JSON_TYPE, *(pair for pair in call.scope["headers"] if pair[0] != JSON_TYPE[0])]

        async def receive() -> Message:
            return unread.pop() if unread else await call.receive()

        async def send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await call.send(message)

        await self._app({**call.scope, "headers": headers}, receive, send)
        return status


async def _give_up(send: Send, error: RouterError) -> int:
    """The server refuses a second reply, and cuts the one that has begun."""
    with suppress(RuntimeError, TimeoutError):
        async with asyncio.timeout(0):  # a client that has stopped reading is not waited for
            await send_error(send, error)
    return error.status
