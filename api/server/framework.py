"""Runs FastAPI's routes under the router's limits, and with its shape of error."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import iter_route_contexts
from starlette.exceptions import HTTPException
from starlette.types import Message

from api.server.call import Call
from api.server.channel import ClientLeft
from api.server.dependencies import CALL, read_call
from api.server.gate import Gate
from api.server.head import JSON_TYPE, Headers
from router.errors import BadInput, NoRoute, RouterError, WrongMethod, explained, quoted
from router.prompts.json_cost import require_affordable
from router.service.service import Service

_MAX_BYTES = 1 << 20
_MAX_VALUES = 20_000  # Each value may become an error, which costs far more than parsing it.


def new_fastapi(service: Service, gate: Gate, **about: Any) -> FastAPI:
    quiet: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False, telemetry=quiet, **about)
    app.state.service = service
    app.state.gate = gate
    for kind in (RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _raise_as_ours)
    return app


async def run_fastapi(app: FastAPI, call: Call) -> int:
    """Return the reply's status. A body is JSON whatever its Content-Type, as on plain routes."""
    head, channel = call.head, call.channel
    scope = {
        **head.scope,
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "method": head.method,
        "path": head.path,
        "query_string": head.query,
        "headers": [JSON_TYPE, *(pair for pair in head.headers if pair[0] != JSON_TYPE[0])],
        CALL: call,
    }
    status = 500
    unsent_headers: Headers | None = None

    async def receive() -> Message:
        await read_call(scope)
        call.memory.reserve(2 * require_affordable(call.body, _MAX_VALUES, _MAX_BYTES))
        return {"type": "http.request", "body": call.body}

    async def send(message: Message) -> None:
        nonlocal status, unsent_headers
        if message["type"] == "http.response.start":
            status, unsent_headers = message["status"], message["headers"]
            return
        body, is_last = message.get("body", b""), not message.get("more_body")
        headers, unsent_headers = unsent_headers, None
        if headers is not None and is_last:
            channel.send(status, body, headers)
            return
        if headers is not None:
            channel.begin(status, headers)
        if is_last:
            channel.end(body)
        elif not channel.write(body):
            await channel.drain()

    await app(scope, receive, send)
    return status


async def _raise_as_ours(request: Request, error: Exception) -> Any:
    """`Application` answers every error, so that all are counted and have one shape."""
    if isinstance(error, RequestValidationError):
        raise BadInput("bad_field", explained(error.errors()))
    if not isinstance(error, HTTPException):
        raise error
    if isinstance(error.__cause__, RouterError | ClientLeft):  # It came from reading the body.
        raise error.__cause__
    if error.__cause__ and error.status_code == 400:
        raise BadInput("bad_json", "The body cannot be read as UTF-8 JSON.")
    if error.status_code == 405:
        raise WrongMethod(_methods_at(request.app, request.scope["path"]))
    if error.status_code == 404 and "route" not in request.scope:
        raise NoRoute(f"There is no route {request.method} {quoted(request.scope['path'])}.")
    refusal = BadInput("refused", str(error.detail))
    refusal.status = error.status_code
    raise refusal


def _methods_at(app: FastAPI, path: str) -> str:
    """FastAPI names only the methods of the first route at a path."""
    routes = [r for r in iter_route_contexts(app.routes) if r.methods and r.path_regex.match(path)]
    return ", ".join(sorted({method for r in routes for method in r.methods or ()})) or "GET"
