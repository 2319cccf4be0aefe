"""The FastAPI application: every route that is not on a request's hot path."""

from functools import cache, partial

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from api.dashboard import add_dashboard
from api.http.asgi import error_body, error_headers
from api.proxy.request import APIS
from api.reporting.metrics import Metrics
from api.routes.operations import VERSION, operation_routes
from api.routes.prefixes import prefix_routes
from api.routes.reservations import reservation_routes
from api.routes.workers import worker_routes
from api.server.openapi import build_schema
from router.core.errors import BadInput, InternalError, RouterError, explained, quoted
from router.service.service import Service


def create_app(service: Service, metrics: Metrics) -> FastAPI:
    app = FastAPI(
        title="kvrouter",
        version=VERSION,
        description="Sends each LLM request to the worker that will answer it soonest.",
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.include_router(reservation_routes(service))
    app.include_router(worker_routes(service))
    app.include_router(prefix_routes(service))
    app.include_router(operation_routes(service, metrics))
    add_dashboard(app)
    app.openapi = cache(partial(build_schema, app))  # type: ignore[method-assign]
    for kind in (RouterError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _in_openai_shape)
    return app


async def _in_openai_shape(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = BadInput("bad_field", explained(error.errors()))
    if isinstance(error, HTTPException):
        asked = f"{request.method} {quoted(request.url.path)}"
        code, message = {
            404: ("route_not_found", f"There is no route {asked}. {_way_on(request.url.path)}"),
            405: ("method_not_allowed", f"{asked} takes another method. /docs lists them."),
        }.get(error.status_code, ("bad_json", "The body cannot be read as UTF-8 JSON."))
        body = error_body(message, BadInput.type, code)
        return Response(body, error.status_code, error.headers, "application/json")
    if not isinstance(error, RouterError):
        error = InternalError()  # the cause is raised again after this reply, and logged
    headers = {name.decode(): value.decode() for name, value in error_headers(error)}
    return Response(error_body(str(error), error.type, error.code), error.status, headers)


def _way_on(path: str) -> str:
    meant = "/v1" + path.removeprefix("/v1/v1")
    if meant in APIS or meant == "/v1/models":
        return f"Change the client's base URL, so that it leads to {meant}."
    return "/docs lists them."
