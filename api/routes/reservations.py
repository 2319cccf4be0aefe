"""`/v1/reservations`."""

import time

from fastapi import Request

from api.http.access import Access
from api.http.asgi import head_of
from api.http.routes import Routes
from router.scheduling.scheduler import Scheduler


def reservation_routes(scheduler: Scheduler, access: Access) -> Routes:
    routes = Routes("api", "reservations", prefix="/v1/reservations", tags=["Questions"])

    @routes.post("/{id}/first-token", status_code=204)
    async def report_first_token(id: str, request: Request) -> None:
        """The prefill is over. This is also how the router learns each worker's speed."""
        scheduler.report(
            id, time.monotonic(), finished=False, tenant=access.tenant_of(head_of(request))
        )

    @routes.delete("/{id}", status_code=204)
    async def release_reservation(id: str, request: Request) -> None:
        scheduler.report(
            id, time.monotonic(), finished=True, tenant=access.tenant_of(head_of(request))
        )

    return routes
