"""`/v1/prefixes`."""

import asyncio

from fastapi import Depends
from pydantic import BaseModel

from api.http.routes import Routes
from api.reporting.views import PrefixView, prefix_view
from router.core.json_cost import MAX_WORK
from router.fleet.fleet import Fleet
from router.prefixes.catalog import Catalog, PrefixSpec
from router.prefixes.warmer import Warmer
from router.prompts.request import PromptBuilder
from router.state.records import Records


class PrefixList(BaseModel):
    prefixes: list[PrefixView]


async def _pause() -> None:
    """Parsing, validating, storing and reading a long prefix each hold the loop for a while."""
    await asyncio.sleep(0)


def prefix_routes(
    fleet: Fleet, catalog: Catalog, warmer: Warmer, prompts: PromptBuilder, records: Records
) -> Routes:
    routes = Routes(
        "admin",
        "prefixes",
        max_work=MAX_WORK,
        prefix="/v1/prefixes",
        tags=["Named prefixes (experimental)"],
    )

    @routes.post("", status_code=201, dependencies=[Depends(_pause)])
    async def add_prefix(spec: PrefixSpec) -> PrefixView:
        """Keeps a prompt warm on `copies` workers. The prompt is stored."""
        fleet.model(spec.model)
        prompts.check_length(len(spec.token_ids or ()))
        await _pause()
        prefix = await catalog.create(spec)
        await _pause()
        await warmer.read(prefix)
        return prefix_view(warmer, prefix)

    @routes.get("")
    async def list_prefixes() -> PrefixList:
        return PrefixList(prefixes=[prefix_view(warmer, p) for p in catalog.prefixes.values()])

    @routes.get("/{id:path}")
    async def get_prefix(id: str) -> PrefixView:
        if id not in catalog.prefixes:
            await records.refresh()
        return prefix_view(warmer, catalog.get(id))

    @routes.delete("/{id:path}", status_code=204)
    async def delete_prefix(id: str) -> None:
        """Stops warming it. The engines evict it when they see fit."""
        await catalog.delete(id)

    return routes
