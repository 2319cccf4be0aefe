"""Adds the plain ASGI routes, which FastAPI does not see, to its schema."""

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from msgspec import Struct

from api.proxy.request import APIS
from api.routes import dynamo
from api.routes.events import PushAnswer
from api.routes.questions import OverlapAnswer, OverlapQuestion, RouteAnswer, RouteQuestion

Json = dict[str, Any]
_REFERENCE = "#/components/schemas/{name}"
_TOKENS = {"model": "my-model", "token_ids": [1, 2, 3, 4]}
_CHAT = {"model": "my-model", "messages": [{"role": "user", "content": "Hello"}]}
_STORED = {"type": "BlockStored", "block_hashes": [11], "parent_block_hash": None}
_BATCH = [0.0, [_STORED | {"token_ids": [1, 2, 3, 4], "block_size": 4}], 0]
_PROXY_EXAMPLES: dict[str, Json] = {
    "chat": _CHAT,
    "completions": {"model": "my-model", "prompt": "Hello"},
    "responses": {"model": "my-model", "input": "Hello"},
    "messages": _CHAT | {"max_tokens": 64},
    "embeddings": {"model": "my-model", "input": "Hello"},
}
_DYNAMO = "Dynamo indexer drop-in"
_DYNAMO_BODIES = {
    "/register": dynamo.Registration,
    "/unregister": dynamo.Unregistration,
    "/query": dynamo.Query,
    "/query_by_hash": dynamo.HashQuery,
}


class ErrorDetail(Struct):
    message: str
    type: str
    code: str


class Error(Struct):
    error: ErrorDetail


def _json(shape: type | Json, example: Any = None) -> Json:
    schema = shape if isinstance(shape, dict) else {"$ref": _REFERENCE.format(name=shape.__name__)}
    return {"application/json": {"schema": schema} | ({"example": example} if example else {})}


def _operation(
    tag: str, summary: str, body: Json | None, answer: Json | None, status: str = "200"
) -> Json:
    responses = {status: {"description": "Success"} | ({"content": answer} if answer else {})}
    sent = {"requestBody": {"required": True, "content": body}} if body else {}
    return {"tags": [tag], "summary": summary, "responses": responses, **sent}


def _plain_paths() -> Json:
    batch = _json({"type": "array", "minItems": 2, "items": {}}, _BATCH)
    binary = {"application/msgpack": {"schema": {"type": "string", "format": "binary"}}}
    push = _operation("Workers", "Push one batch of events", batch | binary, _json(PushAnswer))
    push["parameters"] = [
        {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}},
        {"name": "seq", "in": "query", "schema": {"type": "integer", "minimum": 0}},
        {"name": "epoch", "in": "query", "schema": {"type": "string", "maxLength": 256}},
    ]
    posts = {
        "/v1/route": _operation(
            "Questions", "Pick a worker", _json(RouteQuestion, _TOKENS), _json(RouteAnswer)
        ),
        "/v1/overlap": _operation(
            "Questions",
            "Ask what each worker has cached",
            _json(OverlapQuestion, _TOKENS),
            _json(OverlapAnswer),
        ),
        "/v1/workers/{id}/events": push,
    }
    for path, api in APIS.items():
        body = _json({"type": "object"}, _PROXY_EXAMPLES[api.name])
        posts[path] = _operation("Proxy", "Forwarded unchanged to the best worker", body, None)
    for path, shape in _DYNAMO_BODIES.items():
        status = "201" if path == "/register" else "200"
        posts[path] = _operation(
            _DYNAMO, shape.__name__, _json(shape), _json({"type": "object"}), status
        )
    return {path: {"post": operation} for path, operation in posts.items()} | {
        "/workers": {"get": _operation(_DYNAMO, "List instances", None, _json({"type": "array"}))},
        "/health": {"get": _operation(_DYNAMO, "Liveness", None, None)},
    }


def build_schema(app: FastAPI) -> Json:
    schema = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    shapes = [RouteQuestion, OverlapQuestion, RouteAnswer, OverlapAnswer, PushAnswer, Error]
    _, components = msgspec.json.schema_components(
        [*shapes, *_DYNAMO_BODIES.values()], ref_template=_REFERENCE
    )
    schemas = schema["components"]["schemas"]
    for unused in ("HTTPValidationError", "ValidationError"):  # ours are 400s, in OpenAI's shape
        schemas.pop(unused, None)
    schemas |= components
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"key": []}, {}]
    schema["paths"] = _plain_paths() | schema["paths"]
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            has_other_shapes = path in APIS or _DYNAMO in operation["tags"]  # workers' are relayed
            content = {} if has_other_shapes else {"content": _json(Error)}
            operation["responses"]["default"] = {"description": "An error", **content}
    return schema
