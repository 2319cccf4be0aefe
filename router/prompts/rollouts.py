"""Which model and which workers a body on an engine's own token route is for."""

import re

from router.engines.text import Json
from router.engines.token_route import TokenRoute
from router.errors import BadInput, NotFound, Unavailable, quoted
from router.fleet.fleet import Fleet
from router.fleet.model import Model

_FIT_FOR_A_HEADER = re.compile(r"[!-~]{1,200}")


def default_model(fleet: Fleet, route: TokenRoute) -> str | None:
    """For a body that names none, the only model whose workers have this route."""
    workers = fleet.workers.values()
    names = {w.model for w in workers if w.model and w.engine.token_route is route}
    if not fleet.names:
        raise Unavailable("no_worker", "No worker has named its model yet. Try again soon.")
    return names.pop() if len(names) == 1 else None


def check_adapter_named(route: TokenRoute, model: Model, body: Json) -> None:
    if model.adapter and not (route.reads_model or body.get("lora_path")):
        raise BadInput(
            "bad_field",
            f"{route.path} ignores `model`, and would run the base model. "
            f"Set `lora_path` to {quoted(model.adapter)}.",
        )


def workers_without(route: TokenRoute, model: Model) -> set[str]:
    """A server of an unknown kind may have the route, so it is tried if no other is known to."""
    routes = {worker.engine.token_route for worker in model.workers}
    wanted = route if route in routes else None
    if wanted not in routes:
        paths = " or ".join(sorted(other.path for other in routes if other))
        raise NotFound(
            "route_not_served",
            f"The engines that serve {quoted(model.name)} have no {route.path}. Use {paths}.",
        )
    return {worker.id for worker in model.workers if worker.engine.token_route is not wanted}


def own_id(route: TokenRoute, body: Json) -> str | None:
    id = body.get(route.id_field or "")
    return (
        id if route.id_field and isinstance(id, str) and _FIT_FOR_A_HEADER.fullmatch(id) else None
    )
