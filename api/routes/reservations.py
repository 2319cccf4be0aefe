"""`/v1/reservations`."""

import time

from fastapi import APIRouter, Depends

from api.server.dependencies import ServiceDep, TenantDep, api_key

routes = APIRouter(prefix="/v1/reservations", tags=["Questions"], dependencies=[Depends(api_key)])


@routes.post("/{id}/first-token", status_code=204)
async def report_first_token(id: str, service: ServiceDep, tenant: TenantDep) -> None:
    """The prefill is over. This is also how the router learns each worker's speed."""
    service.scheduler.ledger.report(id, tenant, time.monotonic(), finished=False)


@routes.delete("/{id}", status_code=204)
async def release_reservation(id: str, service: ServiceDep, tenant: TenantDep) -> None:
    service.scheduler.ledger.report(id, tenant, time.monotonic(), finished=True)
