"""Completes FastAPI's schema with the plain endpoints and the router's shape of error."""

import re
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from msgspec import Struct

from api.server.routes import Endpoint, EndpointTable, Json, Shape

_REFERENCE = "#/components/schemas/{name}"


class ErrorDetail(Struct):
    message: str
    type: str
    code: str


class Error(Struct):
    error: ErrorDetail


def json_content(shape: Shape, example: Any = None) -> Json:
    if isinstance(shape, type):
        shape = {"$ref": _REFERENCE.format(name=shape.__name__)}
    return {"application/json": {"schema": shape} | ({"example": example} if example else {})}


def build_schema(app: FastAPI, endpoints: EndpointTable, *more_shapes: type) -> Json:
    """`more_shapes` are the msgspec types that FastAPI's routes name through `json_content`."""
    schema = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    schema["servers"] = [{"url": "."}]  # Relative to the schema, so a path prefix is kept.
    paths: Json = {}
    for endpoint in endpoints:
        if endpoint.tag:
            paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint)
    schema["paths"] = paths | schema["paths"]
    shapes = [s for e in endpoints for s in (e.body, e.answer) if isinstance(s, type)]
    shapes += [*more_shapes, Error]
    _, components = msgspec.json.schema_components(shapes, ref_template=_REFERENCE)
    schemas = schema["components"]["schemas"]
    # Bad input gets a 400 in OpenAI's shape, never FastAPI's 422.
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    schemas |= components
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"key": []}, {}]
    for operations in schema["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            ours = {"description": "An error", "content": json_content(Error)}
            operation["responses"].setdefault("default", ours)
    return schema


def _operation(endpoint: Endpoint) -> Json:
    responses: Json = {"200": {"description": "Success"}}
    operation: Json = {
        "summary": endpoint.summary,
        # As FastAPI makes it, since generated clients take their methods' names from it.
        "operationId": re.sub(r"\W", "_", endpoint.summary + endpoint.path)
        + f"_{endpoint.method.lower()}",
        "tags": [endpoint.tag],
        "responses": responses,
    }
    if endpoint.answer:
        responses["200"]["content"] = json_content(endpoint.answer)
    if not endpoint.has_our_errors:
        responses["default"] = {"description": "An error"}
    if endpoint.body:
        content = json_content(endpoint.body, endpoint.example)
        operation["requestBody"] = {"required": True, "content": content}
    for name in re.findall(r"{(\w+)}", endpoint.path):
        parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [parameter]
    return operation
