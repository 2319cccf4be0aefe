"""Probes, metrics, and the data behind the dashboard."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from api.routes.reporting.failures import outcomes_view
from api.routes.reporting.metrics import Metrics
from api.routes.reporting.requests import request_view, tenant_views
from api.routes.reporting.views import prefix_view
from api.routes.workers import worker_views
from api.server.dependencies import CALL, AccessDep, ServiceDep, admin_key
from api.server.head import RequestHead
from router.errors import Unavailable
from router.scheduling.history import HISTORY_STEP_SECONDS
from router.scheduling.pressure import pressures
from router.service.problems import router_problems
from router.service.service import Service

probes = APIRouter(tags=["Operations"])
# These are left out of the schema: they serve only this release's dashboard and `kvrouter status`.
overview = APIRouter(
    prefix="/dashboard", dependencies=[Depends(admin_key)], include_in_schema=False
)
VERSION = version("kvrouter")
_LISTED_REQUESTS = 8
_FOUND_REQUESTS = 50


@probes.get("/healthz")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@probes.get("/readyz")
async def readiness(service: ServiceDep) -> dict[str, str]:
    """200 once stored state is restored and caught up, or `startup_seconds` have passed."""
    if not service.ready:
        raise Unavailable("starting", "Still restoring and catching up. Ask again shortly.")
    return {"status": "ready"}


@probes.get("/readyz/workers")
async def worker_readiness(service: ServiceDep, model: str | None = None) -> dict[str, str]:
    """Like `/readyz`, but also 503 while no worker can serve, or none can serve `model`."""
    await readiness(service)
    names = [name for name in service.fleet.names if model in (None, name)]
    if not any(service.fleet.model(name).servers for name in names):
        raise Unavailable("no_worker", "No worker can serve. `kvrouter status` shows why.")
    return {"status": "ready"}


def metrics_routes(metrics: Metrics, may_see_tenants: Callable[[RequestHead], bool]) -> APIRouter:
    routes = APIRouter(tags=["Operations"])

    @routes.get("/metrics", response_class=Response)
    async def prometheus_metrics(request: Request) -> Response:
        """Series that name a tenant need the admin key, or `metrics_port`."""
        page = await metrics.page(with_tenants=may_see_tenants(request.scope[CALL].head))
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes


def _found_requests(service: Service, sought: str, only_errors: bool) -> list[dict[str, Any]]:
    limit = _FOUND_REQUESTS if sought or only_errors else _LISTED_REQUESTS
    now = time.monotonic()
    records = service.journal.recent.find(sought, limit, now, only_errors=only_errors)
    return [request_view(record, now) for record in records]


@overview.get("/requests")
async def recent_requests(
    service: ServiceDep, find: str = "", errors: bool = False
) -> dict[str, Any]:
    return {"requests": _found_requests(service, find, errors)}


@overview.get("/data")
async def dashboard_data(service: ServiceDep, access: AccessDep) -> dict[str, Any]:
    history = service.history
    journal = service.journal
    workers = await worker_views(service.fleet)
    now = time.monotonic()
    by_model = pressures(service.fleet, service.scheduler, now)
    return {
        "version": VERSION,
        "now": time.time(),
        "ready": service.ready,
        "policy": service.options.policy,
        "models": service.fleet.names,
        "replicas": service.scheduler.replicas,
        "held_requests": service.scheduler.queue.size,
        "holds_requests": service.options.hold,
        "pressure": [pressure._asdict() for pressure in by_model],
        "blocks": service.index.blocks,
        "max_blocks": service.index.max_blocks,
        "problems": [problem._asdict() for problem in router_problems(service)],
        "needs_api_key": not access.is_open,
        "outcomes": outcomes_view(service, by_model, now),
        "has_had_errors": journal.recent.has_errors,
        "requests": _found_requests(service, "", False),
        "tenants": tenant_views(service, now),
        "tenant_names": list(service.tenants.listed),
        "has_tenants": service.tenants.is_shared,
        "reasons": history.reasons,
        "history_step_seconds": HISTORY_STEP_SECONDS,
        "history": list(history.points),
        "decisions": list(reversed(history.latest)),
        "shared_prefixes": history.popular.largest(now),
        "named_prefixes": [
            prefix_view(service.warmer, p) for p in service.catalog.prefixes.values()
        ],
        "workers": workers,
    }
