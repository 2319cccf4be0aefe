"""Assembles the application: each group of routes, handed the parts that it uses."""

from api.dashboard import dashboard_routes
from api.http.access import Access
from api.http.application import Application
from api.proxy.handler import Proxy
from api.proxy.unscheduled import UnscheduledProxy
from api.proxy.upstream import Upstream
from api.reporting.metrics import Metrics
from api.routes.dynamo import DynamoIndexer
from api.routes.events import event_routes
from api.routes.models import model_routes
from api.routes.operations import VERSION, overview_routes, probe_routes
from api.routes.prefixes import prefix_routes
from api.routes.questions import Questions
from api.routes.reservations import reservation_routes
from api.routes.workers import worker_routes
from router.service.service import Service


def create_app(service: Service, access: Access, upstream: Upstream) -> Application:
    metrics = Metrics(service)
    app = Application(
        access,
        service.memory,
        service.options.max_body_bytes,
        metrics.requests,
        service.journal,
        title="kvrouter",
        version=VERSION,
        description="Sends each LLM request to the worker that will answer it soonest.",
    )
    app.closed_connections = metrics.closed_connections
    fleet = service.fleet
    questions = Questions(
        fleet, service.parser, service.prompts, service.scheduler, service.recorder, access
    )
    app.add(
        Proxy(service.parser, service.tracking, upstream, access).routes(),
        UnscheduledProxy(
            fleet, service.parser, service.homes, upstream, access, service.history.fallbacks
        ).routes(),
        model_routes(fleet),
        questions.routes(),
        questions.dashboard_routes(),
        reservation_routes(service.scheduler, access),
        worker_routes(fleet, service.registry),
        event_routes(service.registry, service.push),
        prefix_routes(fleet, service.catalog, service.warmer, service.prompts, service.records),
        *DynamoIndexer(fleet, service.registry, service.records, service.prompts, access).routes(),
        probe_routes(lambda: service.ready, fleet, metrics),
        overview_routes(service, lambda: not access.is_open),
        dashboard_routes(),
    )
    app.build_table()
    return app
