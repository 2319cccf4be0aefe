"""`/v1/workers`."""

import asyncio
import time

from fastapi import Response
from pydantic import BaseModel

from api.http.routes import Routes
from api.reporting.views import WorkerView, worker_view
from router.core.errors import BadInput
from router.fleet.fleet import Fleet
from router.fleet.spec import WorkerFields, WorkerSpec
from router.membership.registry import WorkerRegistry

_VIEWS_PER_TURN = 64


class WorkerList(BaseModel):
    workers: list[WorkerView]


async def worker_views(fleet: Fleet) -> list[WorkerView]:
    views = []
    for number, worker in enumerate(list(fleet.workers.values()), 1):
        if not worker.removed:
            views.append(worker_view(worker, time.monotonic()))
        if number % _VIEWS_PER_TURN == 0:
            await asyncio.sleep(0)
    return views


def worker_routes(fleet: Fleet, registry: WorkerRegistry) -> Routes:
    routes = Routes("admin", "workers", prefix="/v1/workers", tags=["Workers"])

    @routes.post("", status_code=201)
    async def add_worker(spec: WorkerSpec) -> WorkerView:
        """A live engine needs only `url`. A worker without one needs `id` and `model`."""
        return worker_view(await registry.create(spec), time.monotonic())

    @routes.get("")
    async def list_workers() -> WorkerList:
        return WorkerList(workers=await worker_views(fleet))

    @routes.get("/{id:path}")
    async def get_worker(id: str) -> WorkerView:
        return worker_view(await registry.find(id), time.monotonic())

    @routes.put("/{id:path}", responses={201: {"model": WorkerView, "description": "Created"}})
    async def put_worker(id: str, fields: WorkerFields, response: Response) -> WorkerView:
        """Creates or updates. Fields left out stay as they are; `null` clears a nullable one."""
        if fields.id not in (None, id):
            raise BadInput("bad_worker", "The body's `id` differs from the path's. Leave it out.")
        changes = fields.model_dump(mode="json", exclude_unset=True)
        worker, is_new = await registry.update(id, lambda _: changes)
        response.status_code = 201 if is_new else 200
        return worker_view(worker, time.monotonic())

    @routes.delete("/{id:path}", status_code=204)
    async def delete_worker(id: str) -> None:
        await registry.delete(id)

    return routes
