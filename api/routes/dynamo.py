"""A drop-in for NVIDIA Dynamo's standalone indexer, with its bodies and statuses."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial, wraps
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Response
from msgspec import Meta, Struct

from api.server.access import Access
from api.server.call import Call
from api.server.dependencies import CallDep, ServiceDep, admin_key
from api.server.openapi import json_content
from api.server.routes import Endpoint
from indexer import ANY_TIER, DECODE_ERRORS, ON_GPU, Prompt, Tier
from indexer.kernel import pack_tokens
from router.errors import BadInput, Duplicate, NotFound, RouterError
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.fleet.spec import by_rank
from router.fleet.worker import Worker
from router.membership.registry import Fields
from router.prompts.fields import checked_hashes, without_tokens
from router.prompts.json_cost import MAX_NUMBERS, MAX_VALUES, require_affordable
from router.prompts.request import CacheIdentity, Token
from router.requests.tenants.isolation import check_adapter, check_hashes, salt_for
from router.service.service import Service

T = TypeVar("T")
_Instance = Annotated[int, Meta(ge=0)]
_Rank = Annotated[int, Meta(ge=0, lt=4096)]
_OK = {"status": "ok"}
_TAG = "Dynamo indexer drop-in"
_ADMIN = [Depends(admin_key)]

routes = APIRouter(tags=[_TAG], responses={"default": {"description": "An error"}})


class Registration(Struct):
    instance_id: _Instance
    endpoint: str
    model_name: str
    block_size: Annotated[int, Meta(ge=0)]
    routing_group: str = "default"
    dp_rank: _Rank | None = None
    replay_endpoint: str | None = None


class Unregistration(Struct):
    instance_id: _Instance
    model_name: str
    routing_group: str | None = None
    dp_rank: Annotated[int, Meta(ge=0)] | None = None


class Query(Struct):
    token_ids: list[Token] | None
    model_name: str
    routing_group: str = "default"
    lora_name: str | None = None
    cache_salt: str | None = None


class HashQuery(Struct):
    block_hashes: list[int]
    model_name: str
    routing_group: str = "default"
    cache_salt: str | None = None


class _Unreadable(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _decode(call: Call, body: bytes, shape: type[T], max_values: int = MAX_VALUES) -> T:
    if b"json" not in (call.head.header(b"content-type") or b"").lower():
        raise _Unreadable(415, "Send the body with `Content-Type: application/json`.")
    call.memory.reserve(require_affordable(body, max_values))
    try:
        return msgspec.json.decode(body, type=shape)
    except DECODE_ERRORS as error:
        is_field = isinstance(error, msgspec.ValidationError)
        raise _Unreadable(
            422 if is_field else 400, f"The body cannot be read as UTF-8 JSON: {error}."
        ) from None


def _reply(body: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def _with_dynamos_errors(route: Callable[..., Awaitable[Response]]) -> Callable[..., Any]:
    @wraps(route)
    async def answer(*args: Any, **kwargs: Any) -> Response:
        try:
            return await route(*args, **kwargs)
        except _Unreadable as error:
            return Response(str(error), error.status, media_type="text/plain")
        except RouterError as error:
            return _reply({"error": str(error)}, error.status)

    return answer


def endpoints(service: Service, access: Access) -> Iterator[Endpoint]:
    async def answer(route: Callable[..., Awaitable[Response]], call: Call) -> int:
        reply = await route(call, service, access)
        return call.channel.send(reply.status_code, bytes(reply.body), reply.raw_headers)

    question = partial(
        Endpoint, label="dynamo", tag=_TAG, answer={"type": "object"}, has_our_errors=False
    )
    yield question("POST", "/query", partial(answer, query), "Query", body=Query)
    yield question(
        "POST", "/query_by_hash", partial(answer, query_by_hash), "HashQuery", body=HashQuery
    )


def _takes(shape: type) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": json_content(shape)}}


def _as_list(endpoints: dict[int, str]) -> list[str | None] | None:
    return [endpoints.get(rank) for rank in range(max(endpoints) + 1)] if endpoints else None


def _place_of(worker: Worker) -> tuple[str | None, str]:
    return worker.model, worker.spec.routing_group


def _block_size(worker: Worker) -> int:
    return worker.spec.block_size or worker.targets[0].index.shape.block_size


@routes.get("/health")
async def liveness() -> Response:
    return Response()


@routes.post("/register", status_code=201, dependencies=_ADMIN, openapi_extra=_takes(Registration))
@_with_dynamos_errors
async def register(call: CallDep, service: ServiceDep) -> Response:
    asked = _decode(call, call.body, Registration)
    id, rank = asked.instance_id, asked.dp_rank or 0
    place = (asked.model_name, asked.routing_group)

    def amend(worker: Worker | None) -> Fields:
        events = by_rank(worker.spec.events) if worker else {}
        replay = by_rank(worker.spec.replay) if worker else {}
        if worker and _place_of(worker) != place:
            where = f"model={worker.model} routing_group={worker.spec.routing_group}"
            raise Duplicate("", f"instance {id} is already registered for {where}")
        if rank in events:
            raise Duplicate("", f"instance {id} dp_rank {rank} already registered")
        _check_block_size(service.fleet, asked)
        replay |= {rank: asked.replay_endpoint} if asked.replay_endpoint else {}
        return {
            "model": asked.model_name,
            "routing_group": asked.routing_group,
            "block_size": asked.block_size,
            "events": _as_list(events | {rank: asked.endpoint}),
            "replay": _as_list(replay),
        }

    await service.registry.update(str(id), amend)
    return _reply(_OK, 201)


@routes.post("/unregister", dependencies=_ADMIN, openapi_extra=_takes(Unregistration))
@_with_dynamos_errors
async def unregister(call: CallDep, service: ServiceDep) -> Response:
    asked = _decode(call, call.body, Unregistration)
    await service.records.refresh()
    worker = service.fleet.workers.get(str(asked.instance_id))
    if (
        not worker
        or asked.model_name not in worker.names
        or asked.routing_group not in (None, worker.spec.routing_group)
    ):
        raise NotFound("", f"instance {asked.instance_id} not found")
    events, replay = by_rank(worker.spec.events), by_rank(worker.spec.replay)
    # Dynamo reads `dp_rank` only beside a `routing_group`.
    if None in (asked.dp_rank, asked.routing_group) or list(events) == [asked.dp_rank]:
        await service.registry.delete(worker.id)
    elif asked.dp_rank is not None and asked.dp_rank in events:
        del events[asked.dp_rank]
        replay.pop(asked.dp_rank, None)
        changes = {"events": _as_list(events), "replay": _as_list(replay)}
        await service.registry.update(worker.id, lambda _: changes)
    else:
        raise NotFound("", f"instance {worker.id} dp_rank {asked.dp_rank} not found")
    return _reply(_OK)


@routes.get("/workers", dependencies=_ADMIN)
async def list_instances(
    service: ServiceDep, model_name: str = "", routing_group: str = ""
) -> Response:
    listed = []
    for worker in service.fleet.workers.values():
        endpoints = {str(f.source.rank or 0): f.source.events for f in worker.followers}
        entry = {
            "instance_id": int(worker.id)
            if worker.id.isascii() and worker.id.isdecimal()
            else worker.id,
            "source": "zmq",
            "status": "active" if worker.state == "ready" else "pending",
            "model_name": worker.model,
            "routing_group": worker.spec.routing_group,
            "block_size": _block_size(worker),
            "endpoints": endpoints,
            "listeners": {r: {"endpoint": e, "status": "active"} for r, e in endpoints.items()},
        }
        if model_name in ("", worker.model) and routing_group in ("", worker.spec.routing_group):
            listed.append(entry)
    return _reply(listed)


@_with_dynamos_errors
async def query(call: Call, service: Service, access: Access) -> Response:
    body, tokens = without_tokens(call.body, b"token_ids", call.memory)
    asked = _decode(call, body, Query)
    if tokens is None and asked.token_ids is None:
        raise _Unreadable(422, "`token_ids` must be an array.")
    model = _model(service.fleet, asked.model_name, asked.routing_group)
    check_adapter(service.tenants, asked.lora_name, service.fleet.names)
    salt = salt_for(service.tenants, access.tenant_of(call.head), asked.cache_salt)
    identity = CacheIdentity(asked.lora_name, salt or asked.cache_salt)
    prompt = service.prompts.of_tokens(tokens or pack_tokens(asked.token_ids or ()), identity)
    prompt.reusable = prompt.length  # Dynamo counts blocks held, the last token's too
    return _scores(model, asked.routing_group, prompt)


@_with_dynamos_errors
async def query_by_hash(call: Call, service: Service, access: Access) -> Response:
    asked = _decode(call, call.body, HashQuery, MAX_NUMBERS)
    is_admin = "admin" in access.keys_held(call.head)
    check_hashes(service.tenants, access.tenant_of(call.head), is_admin=is_admin)
    if asked.cache_salt is not None:
        raise BadInput("", "cache_salt is not accepted by /query_by_hash; hash the blocks with it")
    model = _model(service.fleet, asked.model_name, asked.routing_group)
    first = next(w for w in model.workers if w.spec.routing_group == asked.routing_group)
    try:
        hashes = checked_hashes(asked.block_hashes)
    except BadInput as error:
        raise _Unreadable(422, str(error)) from None
    return _scores(model, asked.routing_group, Prompt.from_local_hashes(hashes, _block_size(first)))


def _model(fleet: Fleet, name: str, group: str) -> Model:
    model = fleet.model(name) if name in fleet.names else None
    if model is None or all(worker.spec.routing_group != group for worker in model.workers):
        raise NotFound("", f"no indexer for model={name} routing_group={group}")
    return model


def _check_block_size(fleet: Fleet, asked: Registration) -> None:
    for other in fleet.workers.values():
        is_sibling = _place_of(other) == (asked.model_name, asked.routing_group)
        if is_sibling and other.spec.block_size not in (None, asked.block_size):
            raise Duplicate(
                "",
                f"block_size mismatch for model={asked.model_name} "
                f"routing_group={asked.routing_group}: "
                f"existing={other.spec.block_size}, requested={asked.block_size}",
            )


def _scores(model: Model, group: str, prompt: Prompt) -> Response:
    matches = model.matcher.match(prompt)
    instances: dict[str, dict[str, Any]] = {}
    for target in model.targets:
        match = matches.get(target.index.id)
        if match and match[ANY_TIER] and target.worker.spec.routing_group == group:
            entry = instances.setdefault(target.worker.id, {"dp": {}})
            for tier in Tier:
                entry[tier.name.lower()] = max(entry.get(tier.name.lower(), 0), match[tier])
            entry["longest_matched"] = entry["disk"]
            if match[ON_GPU]:
                entry["dp"][str(target.rank)] = match[ON_GPU]
    scores = {id: entry["dp"] for id, entry in instances.items() if entry["dp"]}
    return _reply({"scores": scores, "frequencies": [], "instances": instances})
