"""`/v1/workers`."""

import asyncio
import time

from fastapi import APIRouter, Depends, Response
from pydantic import BaseModel

from api.routes.reporting.views import WorkerView, worker_view
from api.server.dependencies import ServiceDep, admin_key
from router.errors import BadInput
from router.fleet.fleet import Fleet
from router.fleet.spec import WorkerFields, WorkerSpec

routes = APIRouter(prefix="/v1/workers", tags=["Workers"], dependencies=[Depends(admin_key)])
_VIEWS_PER_TURN = 64


class WorkerList(BaseModel):
    workers: list[WorkerView]


async def worker_views(fleet: Fleet) -> list[WorkerView]:
    views = []
    for number, worker in enumerate(list(fleet.workers.values()), 1):
        if not worker.removed:
            views.append(worker_view(fleet, worker, time.monotonic()))
        if number % _VIEWS_PER_TURN == 0:
            await asyncio.sleep(0)
    return views


@routes.post("", status_code=201)
async def add_worker(spec: WorkerSpec, service: ServiceDep) -> WorkerView:
    """A live engine needs only `url`. A worker without one needs `id` and `model`."""
    return worker_view(service.fleet, await service.registry.create(spec), time.monotonic())


@routes.get("")
async def list_workers(service: ServiceDep) -> WorkerList:
    return WorkerList(workers=await worker_views(service.fleet))


@routes.get("/{id:path}")
async def get_worker(id: str, service: ServiceDep) -> WorkerView:
    return worker_view(service.fleet, await service.registry.find(id), time.monotonic())


@routes.put("/{id:path}", responses={201: {"model": WorkerView, "description": "Created"}})
async def put_worker(
    id: str, fields: WorkerFields, response: Response, service: ServiceDep
) -> WorkerView:
    """Creates or updates. Fields left out stay as they are; `null` clears a nullable one."""
    if fields.id not in (None, id):
        raise BadInput("bad_worker", "The body's `id` differs from the path's. Leave it out.")
    changes = fields.model_dump(mode="json", exclude_unset=True)
    worker, is_new = await service.registry.update(id, lambda _: changes)
    response.status_code = 201 if is_new else 200
    return worker_view(service.fleet, worker, time.monotonic())


@routes.delete("/{id:path}", status_code=204)
async def delete_worker(id: str, service: ServiceDep) -> None:
    await service.registry.delete(id)
