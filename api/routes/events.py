"""`POST /v1/workers/{id}/events`."""

import asyncio
from collections.abc import Iterable
from typing import Annotated
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, Field

from api.routes.large_batches import decode_large_batch
from api.server.call import Call
from api.server.dependencies import CallDep, ServiceDep, ingest_key
from api.server.openapi import json_content
from indexer import BadBatch, Batch, Skipped, decode_batch, decode_json_batch
from router.errors import BadInput
from router.fleet.worker import Worker

routes = APIRouter(tags=["Workers"], dependencies=[Depends(ingest_key)])
_MSGPACK_ARRAYS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_STORED = {"type": "BlockStored", "block_hashes": [11], "parent_block_hash": None}
_EXAMPLE = [0.0, [_STORED | {"token_ids": [1, 2, 3, 4], "block_size": 4}], 0]
_MAX_EPOCH_LENGTH = 256
_AT_ONCE_BYTES = 64 << 10  # Even with an event in every byte, this is decoded in one short step.
_BATCH_COPIES = 3  # The packed arrays, the events, and the message to other replicas.
_CONTENT = json_content({"type": "array", "minItems": 2, "items": {}}, _EXAMPLE) | {
    "application/msgpack": {"schema": {"type": "string", "format": "binary"}}
}
_EVENTS_SEARCHED = 10_000
_CAUSES = {
    "malformed": "A field has the wrong type, or `token_ids` lacks `block_size` tokens a hash",
    "unknown_type": "Its `type` is not BlockStored, BlockRemoved or AllBlocksCleared",
    "unknown_owner": "Its `ownership` names a cache that is not the engine's",
    "unknown_medium": "Its `medium` names no tier that the router knows",
    "unknown_parent": "No earlier event stored its `parent_block_hash`",
    "unknown_block": "Neither its own fields nor an earlier event say what its blocks hold",
    "other_block_size": "Its `block_size` is not that of the rank's other blocks",
    "too_many_groups": "The rank has too many cache groups",
}
_turns: WeakKeyDictionary[Worker, asyncio.Lock] = WeakKeyDictionary()


class PushAnswer(BaseModel):
    applied: int
    skipped: int
    reasons: dict[str, int] | None = Field(None, description="The skipped events, by reason.")
    message: str | None = Field(None, description="What was wrong with them.")


@routes.post(
    "/v1/workers/{id:path}/events",
    summary="Push one batch of events",
    response_model_exclude_none=True,
    openapi_extra={"requestBody": {"required": True, "content": _CONTENT}},
)
async def push_events(
    id: str,
    call: CallDep,
    service: ServiceDep,
    seq: Annotated[str | None, Query(description="The batch's number, from 0 to 2^64 - 1.")] = None,
    epoch: Annotated[str | None, Query(description="Changes when the engine restarts.")] = None,
) -> PushAnswer:
    worker = await service.registry.find(id)
    if seq is not None and not (seq.isdecimal() and len(seq) <= 20 and int(seq) < 2**64):
        raise BadInput("bad_seq", "`seq` must be a whole number from 0 to 2^64 - 1.")
    if epoch is not None and len(epoch) > _MAX_EPOCH_LENGTH:
        raise BadInput("bad_epoch", f"`epoch` must have at most {_MAX_EPOCH_LENGTH} characters.")
    # A small batch must not overtake a large one that came before it.
    async with _turns.setdefault(worker, asyncio.Lock()):
        batch = await _decode(call)
    applied, skipped = await service.push(id, batch, None if seq is None else int(seq), epoch)
    answer = PushAnswer(applied=applied, skipped=sum(skipped.values()))
    if skipped:
        answer.reasons, answer.message = dict(skipped), _why_skipped(batch, skipped)
    return answer


def _why_skipped(batch: Batch, reasons: Iterable[str]) -> str:
    """One example for each reason. Only the start of a huge batch is searched for one."""
    unread = (event for event in batch.events[:_EVENTS_SEARCHED] if isinstance(event, Skipped))
    causes = _CAUSES | {event.reason: event.detail for event in unread if event.detail}
    return " ".join(
        f"{reason}: {causes.get(reason, 'See docs/cache-index.md')}." for reason in reasons
    )


async def _decode(call: Call) -> Batch:
    """The first byte tells the two forms apart, so a forgotten Content-Type does no harm."""
    says_msgpack = b"msgpack" in (call.head.header(b"content-type") or b"")
    is_msgpack = call.body and (
        call.body[0] in _MSGPACK_ARRAYS or (says_msgpack and call.body[:1] != b"[")
    )
    try:
        if len(call.body) <= _AT_ONCE_BYTES:
            call.memory.reserve(_BATCH_COPIES * len(call.body))
            return decode_batch(call.body) if is_msgpack else decode_json_batch(call.body)
        return await decode_large_batch(call.body, call.memory, is_json=not is_msgpack)
    except BadBatch as error:
        raise BadInput("bad_batch", str(error)) from None
