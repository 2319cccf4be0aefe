"""How a route is declared: its method, path, key, schema and handler, all in one place."""

from collections.abc import Callable
from typing import Any, Literal

from fastapi import APIRouter
from fastapi.routing import APIRoute

from api.http.access import Need
from api.http.call import Handler
from api.http.head import RequestHead

Json = dict[str, Any]
Key = Need | Literal["none"]
Shape = type | Json
"""A msgspec `Struct`, or a JSON schema."""
AtOnce = Callable[[RequestHead, bytes], bytes | None]
"""From a request's head and body to a JSON reply. None means that it has changed nothing."""
SCHEMA_REFERENCE = "#/components/schemas/{name}"
_PYDANTIC_WORK = 1 << 20  # Each value may become an error, which costs far more than parsing it.


class Routes(APIRouter):
    """A group of routes that need the same key. A group that names none needs the admin key."""

    def __init__(
        self,
        key: Key = "admin",
        label: str = "other",
        *,
        in_picker: bool = False,
        max_work: int = _PYDANTIC_WORK,
        **options: Any,
    ) -> None:
        """`label` names these routes in `kvrouter_requests_total`.

        With `in_picker`, a gateway's clients reach them too, through the endpoint picker.
        `max_work` bounds a body that FastAPI validates, in the units of `json_cost`.
        """
        super().__init__(**options)
        self.key: Key = key
        self.label = label
        self.max_work = max_work
        self.in_picker = in_picker

    def plain(
        self,
        method: str,
        path: str,
        handler: Handler,
        summary: str,
        *,
        label: str | None = None,
        forwards: bool = False,
        at_once: AtOnce | None = None,
        body: Shape | None = None,
        example: Any = None,
        answer: Shape | None = None,
        status: int = 200,
        has_our_errors: bool = True,
        is_listed: bool = True,
        openapi: Json | None = None,
    ) -> None:
        """Declare a hot route, which skips FastAPI's validation and serialization.

        `at_once` may answer it from the HTTP parser. `openapi` is merged into its operation.
        The requests of a route that `forwards` count in the metrics by model and tenant.
        """
        operation: Json = {"responses": {str(status): {"description": "Success"}}}
        if answer:
            operation["responses"][str(status)]["content"] = json_content(answer)
        if body:
            operation["requestBody"] = {"required": True, "content": json_content(body, example)}
        if not has_our_errors:
            operation["responses"]["default"] = {"description": "An error"}
        route = PlainRoute(
            self.prefix + path,
            lambda: None,  # FastAPI reads a schema from this, and never calls it.
            methods=[method],
            name=summary,
            summary=summary,
            tags=self.tags,
            status_code=status,
            include_in_schema=is_listed,
            openapi_extra=operation | (openapi or {}),
        )
        route.handler = handler
        route.forwards = forwards
        route.at_once = at_once
        route.label = label
        route.shapes = [shape for shape in (body, answer) if isinstance(shape, type)]
        self.routes.append(route)


class PlainRoute(APIRoute):
    """A route whose handler answers a `Call` itself. Its path has at most one parameter."""

    handler: Handler
    forwards: bool
    at_once: AtOnce | None
    label: str | None
    shapes: list[type]


def json_content(shape: Shape, example: Any = None) -> Json:
    if isinstance(shape, type):
        shape = {"$ref": SCHEMA_REFERENCE.format(name=shape.__name__)}
    return {"application/json": {"schema": shape} | ({"example": example} if example else {})}
