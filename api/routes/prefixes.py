"""`/v1/prefixes`."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from api.http.routes import Routes
from api.reporting.views import PrefixView, prefix_view
from indexer.events.decode import DECODE_ERRORS
from router.core.json_cost import MAX_WORK
from router.fleet.fleet import Fleet
from router.prefixes.catalog import Catalog, PrefixSpec
from router.prefixes.warmer import Warmer
from router.prompts.request import PromptBuilder
from router.state.records import Records


class PrefixList(BaseModel):
    prefixes: list[PrefixView]


class _QuickRequest(Request):
    """Parses with msgspec, since Python's own parser takes twice as long on a long text."""

    async def json(self) -> Any:
        try:
            return msgspec.json.decode(await self.body())
        except DECODE_ERRORS:
            return await super().json()  # FastAPI reports only this parser's errors well.


class _QuickRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_quickly(request: Request) -> Response:
            return await handle(_QuickRequest(request.scope, request.receive))

        return handle_quickly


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
        route_class=_QuickRoute,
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
