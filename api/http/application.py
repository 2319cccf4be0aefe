"""Where every request enters: its route is found, its key and size checked, and the route run."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable
from typing import Any, NamedTuple

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from api.http.access import Access
from api.http.asgi import run_asgi
from api.http.call import Call, send_error
from api.http.channel import Channel, ClientLeft
from api.http.head import RequestHead
from api.http.openapi import build_schema
from api.http.routes import AtOnce, Key, PlainRoute, Routes
from router.core.errors import (
    BadInput,
    InternalError,
    NoRoute,
    RouterError,
    Unavailable,
    WrongMethod,
    explained,
    quoted,
)
from router.core.json_cost import field_spans, require_affordable
from router.core.memory import MemoryBudget, MemoryCharge
from router.prompts.fields import without_tokens
from router.telemetry.requests.journal import RequestJournal
from router.telemetry.requests.record import CLIENT_LEFT, RequestRecord

log = logging.getLogger(__name__)
_METHODS_WITH_BODY = ("POST", "PUT", "PATCH")
_PARSED_TOKEN_GROWTH = 16  # A token takes 4 bytes packed, and about 64 in a few Python lists.
_FEW_FIELDS_BYTES = 64 << 10
_LARGEST_AT_ONCE_BYTES = 1 << 20
_UNGROUPED = Routes()


class TableEntry(NamedTuple):
    route: Route | Mount
    key: Key
    label: str
    methods: set[str]


class Application(FastAPI):
    """Owns the one table of routes, and checks every request against it."""

    def __init__(
        self,
        access: Access,
        memory: MemoryBudget,
        max_body_bytes: int,
        requests: Counter[tuple[str, int]],
        journal: RequestJournal,
        **about: Any,
    ) -> None:
        """`requests` is counted up by label and status."""
        quiet = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
        super().__init__(docs_url=None, redoc_url=None, telemetry=quiet, **about)  # type: ignore[arg-type]
        self._access = access
        self._memory = memory
        self.closed_connections: Counter[str] = Counter()
        """Those that the router closed itself, by cause."""
        self._max_body_bytes = max_body_bytes
        self._requests = requests
        self._journal = journal
        self._groups = {id(route): Routes("none") for route in self.routes}  # /openapi.json
        self._by_path: dict[str, list[TableEntry]] = {}
        self._with_parameters: list[TableEntry] = []
        self._in_picker: set[int] = set()
        self._at_once: dict[str, tuple[TableEntry, AtOnce]] = {}
        self._largest_at_once_bytes = min(_LARGEST_AT_ONCE_BYTES, max_body_bytes)
        self.router.middleware_stack = _run_found_route
        self.add_exception_handler(RequestValidationError, _raise_as_ours)
        self.add_exception_handler(HTTPException, _raise_as_ours)

    def add(self, *groups: Routes) -> None:
        for group in groups:
            self.router.routes += group.routes
            self._groups |= {id(route): group for route in group.routes}

    def build_table(self) -> None:
        """Call once every route is declared. One that is in no group needs the admin key."""
        may_skip_records = not self._journal.needs_every_record
        for route in self.routes:
            assert isinstance(route, Route | Mount), "Declare routes in a Routes group."
            group = self._groups.get(id(route), _UNGROUPED)
            label = (isinstance(route, PlainRoute) and route.label) or group.label
            methods = (isinstance(route, Route) and route.methods) or {"GET", "HEAD"}
            entry = TableEntry(route, group.key, label, methods)
            if group.in_picker:
                self._in_picker.add(id(route))
            if route.param_convertors or isinstance(route, Mount):
                self._with_parameters.append(entry)
            else:
                self._by_path.setdefault(route.path, []).append(entry)
            if isinstance(route, PlainRoute) and route.at_once and may_skip_records:
                self._at_once[route.path] = (entry, route.at_once)

    async def serve(self, head: RequestHead, channel: Channel) -> None:
        """Every request of every front end comes here, unless it was answered at once."""
        record = RequestRecord(route="other")
        call = Call(head, channel, MemoryCharge(self._memory), record)
        status = 500
        try:
            entry = self._check(head, record)
            if entry.key != "none" and head.method in _METHODS_WITH_BODY:
                await call.read_body(self._max_body_bytes)
                record.read_at = time.monotonic()
            status = await self._run(entry.route, call)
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
            call.body = call.utf8 = b""  # A traceback may keep the call until a full collection.
            call.charge.release()
            self._requests[record.route, status] += 1
            if record.id:
                self._journal.end(record, status, time.monotonic())

    def answer_at_once(self, head: RequestHead, body: bytes) -> bytes | None:
        """Answer a whole request without a task or a record, which cost as much as a decision.

        None leaves the request to `serve`, and so does any error: it is met again there.
        """
        found = self._at_once.get(head.path)
        if found is None or len(body) > self._largest_at_once_bytes:
            return None
        (_, key, label, methods), answer = found
        try:
            if key != "none":
                self._access.check(head, key)
            reply = answer(head, body) if head.method in methods else None
        except Exception:  # noqa: BLE001
            return None
        if reply is not None:
            self._requests[label, 200] += 1
            self._journal.window.step.requests += 1
        return reply

    def openapi(self) -> dict[str, Any]:
        self.openapi_schema = self.openapi_schema or build_schema(self)
        return self.openapi_schema

    def build_middleware_stack(self) -> ASGIApp:
        """Leave out the outermost layer, which would answer errors that `serve` answers."""
        return super().build_middleware_stack().app  # type: ignore[attr-defined, no-any-return]

    def _check(self, head: RequestHead, record: RequestRecord) -> TableEntry:
        """Find the request's route, and refuse the request if it may not use that."""
        try:
            entries = self._entries_at(head.path, head.method)
        except NoRoute:
            if head.method == "POST":  # A client with the wrong base URL ends up here.
                self._begin(record, head)
            raise
        route, key, record.route, methods = entries[0]
        if key == "api":
            record.is_forwarded = type(route) is PlainRoute and route.forwards
            self._begin(record, head)
        if head.is_from_gateway and id(route) not in self._in_picker:
            raise NoRoute(f"The picker does not serve {quoted(head.path)}.")
        if key != "none":
            self._access.check(head, key)
        if key == "api":
            record.on_accepted(self._access.tenant_of(head))
        if head.method not in methods:
            raise WrongMethod(", ".join(sorted({m for e in entries for m in e.methods})))
        return entries[0]

    def _begin(self, record: RequestRecord, head: RequestHead) -> None:
        """Only clients' requests enter the journal: probes, events and administration do not."""
        given_id = head.header(b"x-request-id", b"").decode(errors="replace")
        self._journal.begin(record, given_id, time.monotonic())
        if tracer := self._journal.tracer:
            headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in head.headers}
            tracer.begin(record, headers)

    def _run(self, route: Route | Mount, call: Call) -> Awaitable[int]:
        if type(route) is not PlainRoute:
            return self._through_fastapi(route, call)
        if route.param_convertors and (found := route.path_regex.fullmatch(call.head.path)):
            call.path_id = found[1]
        return route.handler(call)

    def _entries_at(self, path: str, method: str) -> list[TableEntry]:
        """The route that takes this method, or else all that are at this path."""
        entries = self._by_path.get(path) or [
            entry for entry in self._with_parameters if entry.route.path_regex.fullmatch(path)
        ]
        for entry in entries:
            if method in entry.methods:
                return [entry]
        if not entries:
            meant = "/v1" + path.removeprefix("/v1/v1")
            advice = "/docs lists them."
            if any(entry.key == "api" for entry in self._by_path.get(meant, ())):
                advice = f"Change the client's base URL, so that it leads to {meant}."
            raise NoRoute(f"There is no route {method} {quoted(path)}. {advice}")
        return entries

    async def _through_fastapi(self, route: Route | Mount, call: Call) -> int:
        if call.body:
            max_work = self._groups.get(id(route), _UNGROUPED).max_work
            rest, tokens = call.utf8, None
            if max_work > _UNGROUPED.max_work and len(call.utf8) > _FEW_FIELDS_BYTES:
                await field_spans(call.utf8)  # It refuses more fields than pydantic could report.
                rest, tokens = await without_tokens(call.utf8, b"token_ids")
            call.charge.add(2 * await require_affordable(rest, max_work))
            call.charge.add(_PARSED_TOKEN_GROWTH * len(tokens or b""))
        return await run_asgi(self, call, route=route)


async def _run_found_route(scope: Scope, receive: Receive, send: Send) -> None:
    """Stands in for FastAPI's own search, so the route that runs is the one that was checked."""
    route = scope["route"]
    scope.update(route.matches(scope)[1])
    await route.handle(scope, receive, send)


async def _raise_as_ours(request: Request, error: Exception) -> Any:
    if isinstance(error, RequestValidationError):
        raise BadInput("bad_field", explained(error.errors()))
    if isinstance(error, HTTPException) and error.status_code == 404:
        raise NoRoute(f"There is no file {quoted(request.url.path)}.")
    raise BadInput("bad_json", "The body cannot be read as UTF-8 JSON.")


def _refuse(call: Call, error: RouterError) -> int:
    call.record.on_refused(error)
    return send_error(call.channel, error, call.record.id, call.head.path)
