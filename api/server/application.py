"""Where every request enters, is handed to its route, and is counted as it ends."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from api.server.call import Call
from api.server.channel import Channel, ClientLeft
from api.server.errors import NoWebSocket, error_reply
from api.server.framework import run_fastapi
from api.server.gate import Gate
from api.server.head import RequestHead
from api.server.http_channel import HttpChannel
from api.server.routes import Endpoint, EndpointTable
from router.errors import (
    InternalError,
    NoRoute,
    Overloaded,
    RouterError,
    Unavailable,
    WrongMethod,
    quoted,
)
from router.scheduling.memory import RequestMemory
from router.service.service import Service
from router.telemetry.requests.record import CLIENT_LEFT, RequestRecord

log = logging.getLogger(__name__)
_REFUSAL = "kvrouter.refusal"


class Application:
    """The ASGI application: plain endpoints for the proxy and the questions, and then FastAPI."""

    def __init__(
        self,
        service: Service,
        gate: Gate,
        fastapi: FastAPI,
        endpoints: EndpointTable,
        labels: Mapping[str, str],
    ) -> None:
        """`labels` names FastAPI's routes in the metrics, by how their paths begin."""
        self.fastapi = fastapi
        self.endpoints = endpoints
        self.requests: Counter[tuple[str, int]] = Counter()
        """By label and status."""
        self.closed_connections: Counter[str] = Counter()
        """Those that the router closed itself, by cause."""
        self._gate = gate
        self._labels = labels
        self._budget = service.memory
        self._journal = service.journal
        self._max_body_bytes = service.options.max_body_bytes
        may_skip_records = not service.journal.needs_every_record
        self.at_once_urls = {
            e.path.encode(): e for e in endpoints if e.at_once and may_skip_records
        }
        self._cors = CORSMiddleware(
            self._serve_http,
            allow_origins=gate.access.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_for_listed_site = self._cors.allow_origins and self._is_for_listed_site(scope)
        await (self._cors if is_for_listed_site else self._serve_http)(scope, receive, send)

    async def serve(self, head: RequestHead, channel: Channel) -> None:
        """Every request of every front end comes here, unless it was answered at once."""
        record = RequestRecord(route="other")
        call = Call(head, channel, RequestMemory(self._budget), record)
        status = 500
        try:
            if head.is_from_gateway and not self.is_picker_route(head.path):
                self._gate.begin_record(call)
                raise NoRoute(f"The picker does not serve {quoted(head.path)}.")
            endpoints, call.path_id = self.endpoints.at(head.path)
            if endpoints:
                endpoint = self._admit(call, endpoints)
                if head.method == "POST":
                    await self._gate.read_body(call)
                status = await endpoint.handler(call)
            else:
                status = await self._serve_other_route(call)
        except RouterError as error:
            status = _refuse(call, error)
        except ClientLeft:
            status = 200 if record.is_answered else CLIENT_LEFT
        except asyncio.CancelledError:  # The drain is over, and this request ends here.
            stopping = Unavailable("shutting_down", "The router is stopping. Send this again.")
            status = _refuse(call, stopping)
        except Exception:
            log.exception("A request to the %s route failed", record.route)
            status = _refuse(call, InternalError())
        finally:
            call.body = b""  # A traceback may keep the call until a full collection.
            call.memory.release()
            self.requests[record.route, status] += 1
            if record.id:
                self._journal.end(record, status, time.monotonic())

    def is_picker_route(self, path: str) -> bool:
        endpoints, _ = self.endpoints.at(path)
        return any(e.in_picker for e in endpoints.values()) or _is_about_models(path)

    def answer_at_once(self, url: bytes, scope: Scope, body: bytes) -> bytes | None:
        """Answer a whole request without a task or a record, which cost as much as a decision.

        None leaves the request to `serve`, and so does any error.
        """
        endpoint = self.at_once_urls[url]
        head = RequestHead("POST", endpoint.path, b"", scope["headers"])
        if len(body) > self._max_body_bytes or head.header(b"origin"):
            return None
        assert endpoint.at_once is not None
        try:
            self._gate.access.check(head, endpoint.key)
            answer = endpoint.at_once(head, body)
        except Overloaded as refusal:
            scope[_REFUSAL] = refusal  # It has been counted, so it must not be met again.
            return None
        except Exception:  # noqa: BLE001
            return None
        if answer is not None:
            self.requests[endpoint.label, 200] += 1
            self._journal.window.step.requests += 1
        return answer

    async def _serve_http(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = RequestHead(
            scope["method"], scope["path"], scope["query_string"], scope["headers"], scope
        )
        channel = HttpChannel(head, receive, send, self._budget)
        await self.serve(head, channel)
        await channel.finish()

    def _admit(self, call: Call, endpoints: Mapping[str, Endpoint]) -> Endpoint:
        head = call.head
        endpoint = endpoints.get(head.method) or next(iter(endpoints.values()))
        call.record.route = endpoint.label
        call.record.is_forwarded = endpoint.forwards and head.method == endpoint.method
        if head.method == "OPTIONS" and head.header(b"origin") and not head.is_from_gateway:
            self._gate.access.check_origin(head)  # A browser's preflight never has a key.
        self._gate.admit(call, endpoint.key)
        if head.method != endpoint.method:
            is_websocket = head.header(b"upgrade", b"").lower() == b"websocket"
            raise NoWebSocket() if is_websocket else WrongMethod(", ".join(sorted(endpoints)))
        if _REFUSAL in head.scope:
            raise head.scope[_REFUSAL]
        return endpoint

    async def _serve_other_route(self, call: Call) -> int:
        head = call.head
        is_push = head.method == "POST" and head.path.endswith("/events")
        labels = (label for start, label in self._labels.items() if head.path.startswith(start))
        call.record.route = "events" if is_push else next(labels, "other")
        try:
            return await run_fastapi(self.fastapi, call)
        except NoRoute as error:
            if head.method == "POST":  # A client with the wrong base URL ends up here.
                self._gate.begin_record(call)
            meant = "/v1" + head.path.removeprefix("/v1/v1")
            advice = "/docs lists the routes."
            if self._is_for_clients(meant):
                advice = f"Change the client's base URL, so that it leads to {meant[:120]}."
            raise NoRoute(f"{error} {advice}") from None

    def _is_for_clients(self, path: str) -> bool:
        endpoints, _ = self.endpoints.at(path)
        return any(e.key == "api" for e in endpoints.values()) or _is_about_models(path)

    def _is_for_listed_site(self, scope: Scope) -> bool:
        origin = dict(scope["headers"]).get(b"origin")
        if origin is None or not self._cors.is_allowed_origin(origin.decode("latin-1")):
            return False
        return self._is_for_clients(scope["path"]) or scope["path"].startswith("/v1/reservations")


def _is_about_models(path: str) -> bool:
    return path == "/v1/models" or path.startswith("/v1/models/")


def _refuse(call: Call, error: RouterError) -> int:
    call.record.on_refused(error)
    return call.channel.send(*error_reply(error, call.record.id, call.head.path))
