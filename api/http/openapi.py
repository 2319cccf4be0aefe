"""Completes FastAPI's schema with the plain routes' types and the router's shape of error."""

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from msgspec import Struct

from api.http.routes import SCHEMA_REFERENCE, Json, PlainRoute, json_content


class ErrorDetail(Struct):
    message: str
    type: str
    code: str


class Error(Struct):
    error: ErrorDetail


def build_schema(app: FastAPI) -> Json:
    schema = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    shapes = [s for route in app.routes if isinstance(route, PlainRoute) for s in route.shapes]
    _, components = msgspec.json.schema_components([*shapes, Error], ref_template=SCHEMA_REFERENCE)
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
