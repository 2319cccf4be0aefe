"""Where every request enters: its route is found, its key and size checked, and the route run."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.http.access import Access
from api.http.asgi import (
    GATEWAY_RELAY,
    JSON_TYPE,
    Call,
    ClientLeft,
    header,
    send_error,
)
from api.http.fast_path import FastPath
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
        self.fast_paths: dict[bytes, FastPath] = {}
        """The POST routes that may be answered from the HTTP parser, by URL."""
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
                self.fast_paths[route.path.encode()] = FastPath(
                    partial(self._at_once, entry, route.at_once), partial(self._admit, entry)
                )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord(route="other")
        status = 500
        try:
            entry = self._check(scope, record)
            call = Call(scope, receive, send, MemoryCharge(self._memory), record)
            status = await self._run(entry, call)
        except RouterError as error:
            record.on_refused(error)
            status = await send_error(send, error, record.id, scope["path"])
        except ClientLeft:
            status = 200 if record.is_answered else CLIENT_LEFT
        except asyncio.CancelledError:  # The drain is over, and this task ends here.
            stopping = Unavailable("shutting_down", "The router is stopping. Send this again.")
            status = await _give_up(send, stopping, record, scope["path"])
        except Exception:
            log.exception("A request to the %s route failed", record.route)
            status = await _give_up(send, InternalError(), record, scope["path"])
        finally:
            self._requests[record.route, status] += 1
            if record.id:
                self._journal.end(record, status, time.monotonic())

    def openapi(self) -> dict[str, Any]:
        self.openapi_schema = self.openapi_schema or build_schema(self)
        return self.openapi_schema

    def build_middleware_stack(self) -> ASGIApp:
        """Leave out the outermost layer, which would answer errors that `__call__` answers."""
        return super().build_middleware_stack().app  # type: ignore[attr-defined, no-any-return]

    def _check(self, scope: Scope, record: RequestRecord) -> TableEntry:
        """Find the request's route, and refuse the request if it may not use that."""
        try:
            entries = self._entries_at(scope["path"], scope["method"])
        except NoRoute:
            if scope["method"] == "POST":  # A client with the wrong base URL ends up here.
                self._begin(record, scope)
            raise
        route, key, record.route, methods = entries[0]
        if key == "api":
            record.is_forwarded = isinstance(route, PlainRoute) and route.forwards
            self._begin(record, scope)
        from_gateway = GATEWAY_RELAY in scope
        if from_gateway and id(route) not in self._in_picker:
            raise NoRoute(f"The picker does not serve {quoted(scope['path'])}.")
        if key != "none":
            self._access.check(scope, key)
        if key == "api":
            record.on_accepted(self._access.tenant_of(scope))
        if scope["method"] not in methods:
            raise WrongMethod(", ".join(sorted({m for e in entries for m in e.methods})))
        return entries[0]

    def _begin(self, record: RequestRecord, scope: Scope) -> None:
        """Only clients' requests enter the journal: probes, events and administration do not."""
        given_id = (header(scope, b"x-request-id") or b"").decode(errors="replace")
        self._journal.begin(record, given_id, time.monotonic())
        if tracer := self._journal.tracer:
            headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
            tracer.begin(record, headers)

    async def _run(self, entry: TableEntry, call: Call) -> int:
        route = entry.route
        try:
            if entry.key != "none" and call.scope["method"] in _METHODS_WITH_BODY:
                await call.read_body(self._max_body_bytes)
                call.record.read_at = time.monotonic()
            if not isinstance(route, PlainRoute):
                return await self._through_fastapi(route, call)
            if route.param_convertors:
                call.scope["path_params"] = route.matches(call.scope)[1]["path_params"]
            return await route.handler(call)
        finally:
            call.drop_body()  # A traceback may keep the call until the next full collection.
            call.charge.release()

    def _admit(self, entry: TableEntry, scope: Scope, size: int) -> MemoryCharge | None:
        charge = MemoryCharge(self._memory)
        try:
            if entry.key != "none":
                self._access.check(scope, entry.key)
            charge.add(size)
        except RouterError:
            return None
        return charge

    def _entries_at(self, path: str, method: str) -> list[TableEntry]:
        """The route that takes this method, or else all that are at this path."""
        entries = self._by_path.get(path) or [
            entry for entry in self._with_parameters if entry.route.path_regex.match(path)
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

    def _at_once(
        self, entry: TableEntry, answer: AtOnce, scope: Scope, body: bytes
    ) -> bytes | None:
        """A request that fails here comes again the usual way, and gets its error there."""
        try:
            if entry.key != "none":
                self._access.check(scope, entry.key)
            reply = answer(scope, body)
        except Exception:  # noqa: BLE001
            return None
        if reply is not None:
            self._requests[entry.label, 200] += 1
            self._journal.window.step.requests += 1
        return reply

    async def _through_fastapi(self, route: Route | Mount, call: Call) -> int:
        """Bodies are JSON whatever their Content-Type, as on the plain routes."""
        if call.body:
            max_work = self._groups.get(id(route), _UNGROUPED).max_work
            rest, tokens = call.utf8, None
            if max_work > _UNGROUPED.max_work and len(call.utf8) > _FEW_FIELDS_BYTES:
                await field_spans(call.utf8)  # It refuses more fields than pydantic could report.
                rest, tokens = await without_tokens(call.utf8, b"token_ids")
            call.charge.add(2 * await require_affordable(rest, max_work))
            call.charge.add(_PARSED_TOKEN_GROWTH * len(tokens or b""))
        status = 500
        unread = [{"type": "http.request", "body": call.utf8}]
        headers = [JSON_TYPE, *(pair for pair in call.scope["headers"] if pair[0] != JSON_TYPE[0])]

        async def receive() -> Message:
            return unread.pop() if unread else await call.receive()

        async def send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await call.send(message)

        await super().__call__({**call.scope, "headers": headers, "route": route}, receive, send)
        return status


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


async def _give_up(send: Send, error: RouterError, record: RequestRecord, path: str) -> int:
    """The server refuses a second reply, and cuts the one that has begun."""
    record.on_refused(error)
    with suppress(RuntimeError, TimeoutError):
        async with asyncio.timeout(0):  # A client that has stopped reading is not waited for.
            await send_error(send, error, record.id, path)
    return error.status
