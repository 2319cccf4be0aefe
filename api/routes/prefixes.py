"""`/v1/prefixes`."""

from fastapi import APIRouter
from pydantic import BaseModel

from api.reporting.views import PrefixView, prefix_view
from router.prefixes.catalog import PrefixSpec
from router.service.service import Service


class PrefixList(BaseModel):
    prefixes: list[PrefixView]


def prefix_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/prefixes", tags=["Named prefixes (experimental)"])
    catalog = service.catalog

    @routes.post("", status_code=201)
    async def add_prefix(spec: PrefixSpec) -> PrefixView:
        """Keeps a prompt warm on `copies` workers. The prompt is stored."""
        service.fleet.model(spec.model)
        service.prompts.check_length(len(spec.token_ids or ()))
        prefix = await catalog.create(spec)
        await service.warmer.read(prefix)
        return prefix_view(service, prefix)

    @routes.get("")
    async def list_prefixes() -> PrefixList:
        return PrefixList(prefixes=[prefix_view(service, p) for p in catalog.prefixes.values()])

    @routes.get("/{id:path}")
    async def get_prefix(id: str) -> PrefixView:
        if id not in catalog.prefixes:
            await service.records.refresh()
        return prefix_view(service, catalog.get(id))

    @routes.delete("/{id:path}", status_code=204)
    async def delete_prefix(id: str) -> None:
        """Stops warming it. The engines evict it when they see fit."""
        await catalog.delete(id)

    return routes
