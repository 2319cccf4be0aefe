"""`/v1/models`."""

import time
from typing import Any

from api.http.routes import Routes
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker


def model_routes(fleet: Fleet) -> Routes:
    routes = Routes("api", "models", prefix="/v1/models", in_picker=True, tags=["Proxy"])
    started = int(time.time())

    def card(name: str) -> dict[str, Any]:
        model = fleet.model(name)
        cards = [w.facts.cards[name] for w in model.workers if w.facts and name in w.facts.cards]
        # A client sizes its prompts by this, and any of the workers may get them.
        lengths = [n for worker in model.workers if (n := _context_length(worker, name))]
        shortest = {"max_model_len": min(lengths)} if lengths else {}
        ours = {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "kvrouter",
            "parent": model.base if model.adapter else None,
        }
        return (cards[0] if cards else {}) | shortest | ours

    @routes.get("")
    async def list_models() -> dict[str, Any]:
        """Every worker's models, aliases and adapters."""
        return {"object": "list", "data": [card(name) for name in fleet.names]}

    @routes.get("/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        return card(name)

    return routes


def _context_length(worker: Worker, name: str) -> int | None:
    """An adapter's card has none of its own, and shares its base model's."""
    cards = worker.facts.cards if worker.facts else {}
    lengths = (cards.get(each, {}).get("max_model_len") for each in (name, *worker.names))
    return next((length for length in lengths if type(length) is int), None)
