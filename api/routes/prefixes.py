"""`/v1/prefixes`."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from api.routes.reporting.views import PrefixView, prefix_view
from api.server.dependencies import ServiceDep, admin_key, read_call
from indexer import DECODE_ERRORS
from router.membership.prefixes import PrefixSpec
from router.prompts.fields import without_tokens
from router.prompts.json_cost import require_affordable

_PARSED_TOKEN_GROWTH = 16  # A token takes 4 bytes packed, and about 64 in a few Python lists.


class PrefixList(BaseModel):
    prefixes: list[PrefixView]


class _QuickRequest(Request):
    """A prefix is a whole prompt, so it may be far larger than other routes' bodies."""

    async def body(self) -> bytes:
        call = await read_call(self.scope)
        rest, tokens = without_tokens(call.body, b"token_ids", call.memory)
        call.memory.reserve(2 * require_affordable(rest))
        call.memory.reserve(_PARSED_TOKEN_GROWTH * len(tokens or b""))
        return call.body

    async def json(self) -> Any:
        """Python's own parser takes twice as long on a long text."""
        body = (await read_call(self.scope)).body
        try:
            return msgspec.json.decode(body)
        except DECODE_ERRORS:
            return json.loads(body)  # FastAPI reports only this parser's errors well.


class _QuickRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_quickly(request: Request) -> Response:
            return await handle(_QuickRequest(request.scope, request.receive))

        return handle_quickly


async def _pause() -> None:
    """Parsing, validating, storing and reading a long prefix each hold the loop for a while."""
    await asyncio.sleep(0)


routes = APIRouter(
    prefix="/v1/prefixes",
    tags=["Named prefixes (experimental)"],
    dependencies=[Depends(admin_key)],
    route_class=_QuickRoute,
)


@routes.post("", status_code=201, dependencies=[Depends(_pause)])
async def add_prefix(spec: PrefixSpec, service: ServiceDep) -> PrefixView:
    """Keeps a prompt warm on `copies` workers. The prompt is stored."""
    service.fleet.model(spec.model)
    service.prompts.check_length(len(spec.token_ids or ()))
    await _pause()
    prefix = await service.catalog.create(spec)
    await _pause()
    await service.warmer.read(prefix)
    return prefix_view(service.warmer, prefix)


@routes.get("")
async def list_prefixes(service: ServiceDep) -> PrefixList:
    return PrefixList(
        prefixes=[prefix_view(service.warmer, p) for p in service.catalog.prefixes.values()]
    )


@routes.get("/{id:path}")
async def get_prefix(id: str, service: ServiceDep) -> PrefixView:
    if id not in service.catalog.prefixes:
        await service.records.refresh()
    return prefix_view(service.warmer, service.catalog.get(id))


@routes.delete("/{id:path}", status_code=204)
async def delete_prefix(id: str, service: ServiceDep) -> None:
    """Stops warming it. The engines evict it when they see fit."""
    await service.catalog.delete(id)
