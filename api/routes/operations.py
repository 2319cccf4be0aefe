"""Probes, metrics, and the data behind the dashboard."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from api.http.routes import Routes
from api.reporting.failures import outcomes_view
from api.reporting.metrics import Metrics
from api.reporting.requests import request_view, tenant_views
from api.reporting.views import prefix_view
from api.routes.workers import worker_views
from router.core.errors import Unavailable
from router.fleet.fleet import Fleet
from router.scheduling.pressure import pressures
from router.service.problems import router_problems
from router.service.service import Service
from router.telemetry.history import HISTORY_STEP_SECONDS

VERSION = version("kvrouter")
_LISTED_REQUESTS = 8
_FOUND_REQUESTS = 50


def probe_routes(is_ready: Callable[[], bool], fleet: Fleet, metrics: Metrics) -> Routes:
    routes = Routes("none", tags=["Operations"])

    @routes.head("/healthz", include_in_schema=False)
    @routes.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @routes.head("/readyz", include_in_schema=False)
    @routes.get("/readyz")
    async def readiness() -> dict[str, str]:
        """200 once stored state is restored and caught up, or `startup_seconds` have passed."""
        if not is_ready():
            raise Unavailable("starting", "Still restoring and catching up. Ask again shortly.")
        return {"status": "ready"}

    @routes.head("/readyz/workers", include_in_schema=False)
    @routes.get("/readyz/workers")
    async def worker_readiness(model: str | None = None) -> dict[str, str]:
        """Like `/readyz`, but also 503 while no worker can serve, or none can serve `model`."""
        await readiness()
        names = [name for name in fleet.names if model in (None, name)]
        if not any(fleet.model(name).servers for name in names):
            raise Unavailable("no_worker", "No worker can serve. `kvrouter status` shows why.")
        return {"status": "ready"}

    @routes.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(await metrics.page(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes


def overview_routes(service: Service, needs_api_key: Callable[[], bool]) -> Routes:
    """The overview shows every part of the service, so it is handed all of it."""
    routes = Routes("admin", "data")
    journal = service.journal

    def found(sought: str, only_errors: bool) -> list[dict[str, Any]]:
        limit = _FOUND_REQUESTS if sought or only_errors else _LISTED_REQUESTS
        records = journal.recent.find(sought, limit, only_errors=only_errors)
        return [request_view(record, time.monotonic()) for record in records]

    @routes.get("/dashboard/requests", include_in_schema=False)
    async def recent_requests(find: str = "", errors: bool = False) -> dict[str, Any]:
        return {"requests": found(find, errors)}

    # Left out of the schema: it serves this release's dashboard and `kvrouter status` only.
    @routes.get("/dashboard/data", include_in_schema=False)
    async def dashboard_data() -> dict[str, Any]:
        history = service.history
        workers = await worker_views(service.fleet)
        return {
            "version": VERSION,
            "now": time.time(),
            "ready": service.ready,
            "policy": service.options.policy,
            "models": service.fleet.names,
            "replicas": service.scheduler.replicas,
            "held_requests": service.scheduler.queue.size,
            "pressure": [
                pressure._asdict()
                for pressure in pressures(service.fleet, service.scheduler, time.monotonic())
            ],
            "blocks": service.index.blocks,
            "max_blocks": service.index.max_blocks,
            "problems": [problem._asdict() for problem in router_problems(service)],
            "needs_api_key": needs_api_key(),
            "outcomes": outcomes_view(journal.window, service.fleet),
            "has_had_errors": journal.recent.has_errors,
            "requests": found("", False),
            "tenants": tenant_views(journal.window, service.scheduler.accounts.by_label),
            "reasons": history.reasons,
            "history_step_seconds": HISTORY_STEP_SECONDS,
            "history": list(history.points),
            "decisions": list(reversed(history.latest)),
            "shared_prefixes": history.popular.largest(time.monotonic()),
            "named_prefixes": [
                prefix_view(service.warmer, p) for p in service.catalog.prefixes.values()
            ],
            "workers": workers,
        }

    return routes
