"""`/v1/reservations`."""

import time

from fastapi import APIRouter

from router.service.service import Service


def reservation_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/reservations", tags=["Questions"])

    @routes.post("/{id}/first-token", status_code=204)
    async def report_first_token(id: str) -> None:
        """The prefill is over. This is also how the router learns each worker's speed."""
        service.ledger.report(id, time.monotonic(), finished=False)

    @routes.delete("/{id}", status_code=204)
    async def release_reservation(id: str) -> None:
        service.ledger.report(id, time.monotonic(), finished=True)

    return routes
