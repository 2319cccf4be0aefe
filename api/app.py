"""The application: every group of routes. Add a new `APIRouter` to the list in `create_app`."""

from functools import cache, partial

from api import dashboard
from api.proxy.handler import Proxy
from api.proxy.unscheduled import UnscheduledProxy
from api.proxy.upstream import Upstream
from api.routes import dynamo, events, models, operations, prefixes, reservations, workers
from api.routes.questions import Questions
from api.routes.reporting.metrics import Metrics
from api.server.access import Access
from api.server.application import Application
from api.server.framework import new_fastapi
from api.server.gate import Gate
from api.server.openapi import build_schema
from api.server.routes import EndpointTable
from router.service.service import Service

# A route's name in `kvrouter_requests_total`, by how its path begins. Any other is "other".
_LABELS = {
    "/v1/models": "models",
    "/v1/reservations": "reservations",
    "/v1/workers": "workers",
    "/v1/prefixes": "prefixes",
    "/dashboard/data": "data",
    "/dashboard/requests": "data",
    "/healthz": "other",
    **dict.fromkeys(("/register", "/unregister", "/workers", "/health"), "dynamo"),
}


def create_app(service: Service, access: Access, upstream: Upstream) -> Application:
    endpoints = EndpointTable(
        *Proxy(service, access, upstream).endpoints(),
        *UnscheduledProxy(service, access, upstream).endpoints(),
        *Questions(service, access).endpoints(),
        *dynamo.endpoints(service, access),
    )
    gate = Gate(access, service.journal, service.options.max_body_bytes)
    fastapi = new_fastapi(
        service,
        gate,
        title="kvrouter",
        version=operations.VERSION,
        description="Sends each LLM request to the worker that will answer it soonest.",
    )
    schema = partial(build_schema, fastapi, endpoints, dynamo.Registration, dynamo.Unregistration)
    fastapi.openapi = cache(schema)  # type: ignore[method-assign]
    app = Application(service, gate, fastapi, endpoints, _LABELS)
    metrics = Metrics(service, app)
    for routes in (
        events.routes,
        models.routes,
        reservations.routes,
        workers.routes,
        prefixes.routes,
        dynamo.routes,
        operations.probes,
        operations.metrics_routes(metrics, access.may_see_tenants),
        operations.overview,
        dashboard.routes,
    ):
        fastapi.include_router(routes)
    return app


def create_metrics_app(service: Service, access: Access, main: Application) -> Application:
    """What `metrics_port` serves: all of the main application's series, and nothing else."""
    gate = Gate(access, service.journal, max_body_bytes=0)
    fastapi = new_fastapi(service, gate, openapi_url=None)
    metrics = Metrics(service, main)
    fastapi.include_router(operations.metrics_routes(metrics, lambda _: True))
    return Application(service, gate, fastapi, EndpointTable(), labels={})
