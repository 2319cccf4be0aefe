"""`POST /v1/workers/{id}/events`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import parse_qsl
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct

from api.http.call import MSGPACK_ARRAYS, Call
from api.http.routes import Routes, json_content
from api.routes.large_batches import decode_large_json, decode_large_msgpack
from indexer.events.decode import BadBatch, decode_batch, decode_json_batch
from indexer.events.model import Batch, Outcome
from router.core.errors import BadInput
from router.fleet.worker import Worker
from router.membership.registry import WorkerRegistry

Push = Callable[[str, Batch, int | None, str | None], Awaitable[Outcome]]
"""Applies a batch, given its worker's id, its number and its epoch."""
_STORED = {"type": "BlockStored", "block_hashes": [11], "parent_block_hash": None}
_EXAMPLE = [0.0, [_STORED | {"token_ids": [1, 2, 3, 4], "block_size": 4}], 0]
_MAX_EPOCH_LENGTH = 256
_AT_ONCE_BYTES = 64 << 10  # Even with an event in every byte, this is decoded in one short step.
_BATCH_COPIES = 3  # The packed arrays, the events, and the message to other replicas.
_Turns = WeakKeyDictionary[Worker, asyncio.Lock]


class PushAnswer(Struct):
    applied: int
    skipped: int


def event_routes(registry: WorkerRegistry, push: Push) -> Routes:
    routes = Routes("ingest", "events", tags=["Workers"])
    content = json_content({"type": "array", "minItems": 2, "items": {}}, _EXAMPLE)
    content["application/msgpack"] = {"schema": {"type": "string", "format": "binary"}}
    parameters = [
        {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}},
        {"name": "seq", "in": "query", "schema": {"type": "integer", "minimum": 0}},
        {"name": "epoch", "in": "query", "schema": {"type": "string", "maxLength": 256}},
    ]
    routes.plain(
        "POST",
        "/v1/workers/{id:path}/events",
        partial(_push, registry, push, _Turns()),
        "Push one batch of events",
        answer=PushAnswer,
        openapi={"parameters": parameters, "requestBody": {"required": True, "content": content}},
    )
    return routes


async def _push(registry: WorkerRegistry, push: Push, turns: _Turns, call: Call) -> int:
    id = call.path_id
    worker = await registry.find(id)
    query = dict(parse_qsl(call.head.query.decode("latin-1"), keep_blank_values=True))
    seq, epoch = query.get("seq"), query.get("epoch")
    if seq is not None and not (seq.isdecimal() and len(seq) <= 20 and int(seq) < 2**64):
        raise BadInput("bad_seq", "`seq` must be a whole number from 0 to 2^64 - 1.")
    if epoch is not None and len(epoch) > _MAX_EPOCH_LENGTH:
        raise BadInput("bad_epoch", f"`epoch` must have at most {_MAX_EPOCH_LENGTH} characters.")
    if worker not in turns:
        turns[worker] = asyncio.Lock()
    async with turns[worker]:  # A small batch must not overtake a large one that came before it.
        batch = await _decode(call)
    outcome = await push(id, batch, None if seq is None else int(seq), epoch)
    return call.channel.send(200, msgspec.json.encode(PushAnswer(*outcome)))


async def _decode(call: Call) -> Batch:
    """The first byte tells the two forms apart, so a forgotten Content-Type does no harm."""
    says_msgpack = b"msgpack" in (call.head.header(b"content-type") or b"")
    is_msgpack = call.body and (
        call.body[0] in MSGPACK_ARRAYS or (says_msgpack and call.body[:1] != b"[")
    )
    try:
        if len(call.body) <= _AT_ONCE_BYTES:
            call.charge.add(_BATCH_COPIES * len(call.body))
            return decode_batch(call.body) if is_msgpack else decode_json_batch(call.utf8)
        if is_msgpack:
            return await decode_large_msgpack(call.body, call.charge)
        return await decode_large_json(call.utf8, call.charge)
    except BadBatch as error:
        raise BadInput("bad_batch", str(error)) from None
