"""A drop-in for NVIDIA Dynamo's standalone indexer, with its bodies and statuses."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta, Struct

from api.http.access import Access
from api.http.call import Call, Handler
from api.http.routes import Routes
from indexer.blocks.tables import ANY_TIER, ON_GPU
from indexer.events.decode import DECODE_ERRORS
from indexer.events.model import Tier
from indexer.kernel.packed import pack_tokens
from indexer.keys.prompt import Prompt
from router.core.errors import BadInput, Duplicate, NotFound, RouterError
from router.core.json_cost import require_affordable
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.fleet.spec import by_rank
from router.fleet.worker import Worker
from router.membership.registry import Fields, WorkerRegistry
from router.prompts.fields import checked_hashes, without_hashes, without_tokens
from router.prompts.request import CacheIdentity, PromptBuilder, Token
from router.state.records import Records
from router.tenants.isolation import check_adapter, check_hashes, salt_for

T = TypeVar("T")
_Instance = Annotated[int, Meta(ge=0)]
_Rank = Annotated[int, Meta(ge=0, lt=4096)]
_OK = {"status": "ok"}
PLAIN_TEXT = ((b"content-type", b"text/plain; charset=utf-8"),)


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


async def _decode(call: Call, body: bytes, shape: type[T]) -> T:
    if b"json" not in (call.head.header(b"content-type") or b"").lower():
        raise _Unreadable(415, "Send the body with `Content-Type: application/json`.")
    call.charge.add(await require_affordable(body))
    try:
        return msgspec.json.decode(body, type=shape)
    except DECODE_ERRORS as error:
        is_field = isinstance(error, msgspec.ValidationError)
        raise _Unreadable(422 if is_field else 400, f"The body cannot be read: {error}.") from None


def in_dynamo_style(answer: Callable[[Call], Awaitable[Any]], status: int = 200) -> Handler:
    async def handle(call: Call) -> int:
        try:
            return call.channel.send(status, msgspec.json.encode(await answer(call)))
        except _Unreadable as error:
            return call.channel.send(error.status, str(error).encode(), PLAIN_TEXT)
        except RouterError as error:
            return call.channel.send(error.status, msgspec.json.encode({"error": str(error)}))

    return handle


async def _health(call: Call) -> int:
    return call.channel.send(200, b"", ())


def _as_list(endpoints: dict[int, str]) -> list[str | None] | None:
    return [endpoints.get(rank) for rank in range(max(endpoints) + 1)] if endpoints else None


def _block_size(worker: Worker) -> int:
    return worker.spec.block_size or worker.targets[0].index.shape.block_size


class DynamoIndexer:
    """Answers Dynamo's indexer routes from the router's own registry and index."""

    def __init__(
        self,
        fleet: Fleet,
        registry: WorkerRegistry,
        records: Records,
        prompts: PromptBuilder,
        access: Access,
    ) -> None:
        self._fleet = fleet
        self._registry = registry
        self._records = records
        self._prompts = prompts
        self._tenants = prompts.tenants
        self._access = access

    def routes(self) -> list[Routes]:
        tags = ["Dynamo indexer drop-in"]
        admin = Routes("admin", "dynamo", tags=tags)
        api = Routes("api", "dynamo", tags=tags)
        public = Routes("none", "dynamo", tags=tags)
        for group, path, answer, body, status in (
            (admin, "/register", self.register, Registration, 201),
            (admin, "/unregister", self.unregister, Unregistration, 200),
            (api, "/query", self.query, Query, 200),
            (api, "/query_by_hash", self.query_by_hash, HashQuery, 200),
        ):
            group.plain(
                "POST",
                path,
                in_dynamo_style(answer, status),
                body.__name__,
                body=body,
                answer={"type": "object"},
                status=status,
                has_our_errors=False,
            )
        admin.plain(
            "GET",
            "/workers",
            in_dynamo_style(self.workers),
            "List instances",
            answer={"type": "array"},
            has_our_errors=False,
        )
        public.plain("GET", "/health", _health, "Liveness")
        return [admin, api, public]

    async def register(self, call: Call) -> Any:
        asked = await _decode(call, call.utf8, Registration)
        id, rank, place = (
            asked.instance_id,
            asked.dp_rank or 0,
            (asked.model_name, asked.routing_group),
        )

        def amend(worker: Worker | None) -> Fields:
            events = by_rank(worker.spec.events) if worker else {}
            replay = by_rank(worker.spec.replay) if worker else {}
            if worker and (worker.model, worker.spec.routing_group) != place:
                where = f"model={worker.model} routing_group={worker.spec.routing_group}"
                raise Duplicate("", f"instance {id} is already registered for {where}")
            if rank in events:
                raise Duplicate("", f"instance {id} dp_rank {rank} already registered")
            self._check_block_size(asked)
            replay |= {rank: asked.replay_endpoint} if asked.replay_endpoint else {}
            return {
                "model": asked.model_name,
                "routing_group": asked.routing_group,
                "block_size": asked.block_size,
                "events": _as_list(events | {rank: asked.endpoint}),
                "replay": _as_list(replay),
            }

        await self._registry.update(str(id), amend)
        return _OK

    async def unregister(self, call: Call) -> Any:
        asked = await _decode(call, call.utf8, Unregistration)
        await self._records.refresh()
        worker = self._fleet.workers.get(str(asked.instance_id))
        if (
            not worker
            or asked.model_name not in worker.names
            or asked.routing_group not in (None, worker.spec.routing_group)
        ):
            raise NotFound("", f"instance {asked.instance_id} not found")
        events, replay = by_rank(worker.spec.events), by_rank(worker.spec.replay)
        # Dynamo reads `dp_rank` only beside a `routing_group`.
        if None in (asked.dp_rank, asked.routing_group) or list(events) == [asked.dp_rank]:
            await self._registry.delete(worker.id)
        elif asked.dp_rank is not None and asked.dp_rank in events:
            del events[asked.dp_rank]
            replay.pop(asked.dp_rank, None)
            changes = {"events": _as_list(events), "replay": _as_list(replay)}
            await self._registry.update(worker.id, lambda _: changes)
        else:
            raise NotFound("", f"instance {worker.id} dp_rank {asked.dp_rank} not found")
        return _OK

    async def workers(self, call: Call) -> Any:
        wanted = dict(parse_qsl(call.head.query.decode("latin-1")))
        listed = []
        for worker in self._fleet.workers.values():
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
            if all(
                wanted.get(name, entry[name]) == entry[name]
                for name in ("model_name", "routing_group")
            ):
                listed.append(entry)
        return listed

    async def query(self, call: Call) -> Any:
        body, tokens = await without_tokens(call.utf8, b"token_ids", charge=call.charge)
        asked = await _decode(call, body, Query)
        if tokens is None and asked.token_ids is None:
            raise _Unreadable(422, "`token_ids` must be an array.")
        model = self._model(asked.model_name, asked.routing_group)
        check_adapter(self._tenants, asked.lora_name, self._fleet.names)
        salt = salt_for(self._tenants, self._access.tenant_of(call.head), asked.cache_salt)
        identity = CacheIdentity(asked.lora_name, salt or asked.cache_salt)
        prompt = self._prompts.of_tokens(tokens or pack_tokens(asked.token_ids or ()), identity)
        prompt.reusable = prompt.length  # Dynamo counts blocks held, the last token's too
        return _scores(model, asked.routing_group, prompt)

    async def query_by_hash(self, call: Call) -> Any:
        body, hashes = await without_hashes(call.utf8, call.charge)
        asked = await _decode(call, body, HashQuery)
        is_admin = "admin" in self._access.keys_held(call.head)
        check_hashes(self._tenants, self._access.tenant_of(call.head), is_admin=is_admin)
        if asked.cache_salt is not None:
            raise BadInput(
                "", "cache_salt is not accepted by /query_by_hash; hash the blocks with it"
            )
        model = self._model(asked.model_name, asked.routing_group)
        first = next(w for w in model.workers if w.spec.routing_group == asked.routing_group)
        try:
            hashes = hashes or checked_hashes(asked.block_hashes)
        except BadInput as error:
            raise _Unreadable(422, str(error)) from None
        return _scores(
            model, asked.routing_group, Prompt.from_local_hashes(hashes, _block_size(first))
        )

    def _model(self, name: str, group: str) -> Model:
        model = self._fleet.model(name) if name in self._fleet.names else None
        if model is None or all(worker.spec.routing_group != group for worker in model.workers):
            raise NotFound("", f"no indexer for model={name} routing_group={group}")
        return model

    def _check_block_size(self, asked: Registration) -> None:
        for other in self._fleet.workers.values():
            is_sibling = (other.model, other.spec.routing_group) == (
                asked.model_name,
                asked.routing_group,
            )
            if is_sibling and other.spec.block_size not in (None, asked.block_size):
                raise Duplicate(
                    "",
                    f"block_size mismatch for model={asked.model_name} "
                    f"routing_group={asked.routing_group}: "
                    f"existing={other.spec.block_size}, requested={asked.block_size}",
                )


def _scores(model: Model, group: str, prompt: Prompt) -> Any:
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
    return {"scores": scores, "frequencies": [], "instances": instances}
