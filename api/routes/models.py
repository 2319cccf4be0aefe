"""`/v1/models`."""

import time
from typing import Any

from api.http.routes import Routes
from router.fleet.fleet import Fleet


def model_routes(fleet: Fleet) -> Routes:
    routes = Routes("api", "models", prefix="/v1/models", in_picker=True, tags=["Proxy"])
    started = int(time.time())

    def card(name: str) -> dict[str, Any]:
        model = fleet.model(name)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "kvrouter",
            "parent": model.base if model.adapter else None,
        }

    @routes.get("")
    async def list_models() -> dict[str, Any]:
        """Every worker's models, aliases and adapters."""
        return {"object": "list", "data": [card(name) for name in fleet.names]}

    @routes.get("/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        return card(name)

    return routes
