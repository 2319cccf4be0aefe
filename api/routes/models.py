"""`/v1/models`."""

import time
from typing import Any

from fastapi import APIRouter, Depends

from api.server.dependencies import ServiceDep, api_key
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker

routes = APIRouter(prefix="/v1/models", tags=["Proxy"], dependencies=[Depends(api_key)])
_STARTED_AT = int(time.time())


@routes.get("")
async def list_models(service: ServiceDep) -> dict[str, Any]:
    """Every worker's models, aliases and adapters."""
    return {"object": "list", "data": [_card(service.fleet, name) for name in service.fleet.names]}


@routes.get("/{name:path}")
async def get_model(name: str, service: ServiceDep) -> dict[str, Any]:
    return _card(service.fleet, name)


def _card(fleet: Fleet, name: str) -> dict[str, Any]:
    model = fleet.model(name)
    cards = [w.facts.cards[name] for w in model.workers if w.facts and name in w.facts.cards]
    # A client sizes its prompts by this, and any of the workers may get them.
    lengths = [n for worker in model.workers if (n := _context_length(worker, name))]
    shortest = {"max_model_len": min(lengths)} if lengths else {}
    ours = {
        "id": name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "kvrouter",
        "parent": model.base if model.adapter else None,
    }
    return (cards[0] if cards else {}) | shortest | ours


def _context_length(worker: Worker, name: str) -> int | None:
    """An adapter's card has none of its own, and shares its base model's."""
    cards = worker.facts.cards if worker.facts else {}
    lengths = (cards.get(each, {}).get("max_model_len") for each in (name, *worker.names))
    return next((length for length in lengths if type(length) is int), None)
