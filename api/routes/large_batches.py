"""Decodes a large pushed batch in slices, and refuses only what no engine could send."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from indexer import DECODE_ERRORS, BadBatch, Batch, Event, as_msgpack, decode_batch, decode_event
from indexer.kernel import split_batch
from router.prompts.json_cost import MAX_NUMBERS, require_affordable, too_complex
from router.scheduling.memory import RequestMemory

_MAX_EVENTS = 1 << 21
_MAX_JSON_CONTAINERS = 1 << 20
_LEAST_EVENT_BYTES = 16  # The shortest event, ["AllBlocksCleared"], has 18.
_MAX_ENVELOPE_BYTES = 64 << 10
_MAX_FIELDS_BYTES = 16 << 20
_MAX_FIELDS_VALUES = 1 << 20
_MAX_LIST_ITEMS = 1 << 23
_ARRAY_32 = 0xDD
_EVENTS_PER_SLICE = 2048
_BYTES_PER_SLICE = 1 << 20
_FIELDS_BYTES_PER_SLICE = 256 << 10
_BYTES_PER_EVENT = 256
_BYTES_PER_VALUE = 40
_ONE_BYTE_NUMBERS = bytes(range(0x80))
_FEW = Meta(max_length=64)
_fields = msgspec.msgpack.Decoder(Annotated[dict[str, Raw], _FEW] | Annotated[list[Raw], _FEW])


@dataclass(slots=True)
class _AnyObject:
    """A JSON object, passed over. A union may hold only one untagged Struct."""


class _AnyArray(Struct, array_like=True, gc=False):
    """A JSON array, passed over."""


async def decode_large_batch(payload: bytes, memory: RequestMemory, *, is_json: bool) -> Batch:
    def as_wire(raws: list[Raw]) -> list[Raw]:
        return [_from_json(raw, memory) for raw in raws] if is_json else raws

    memory.reserve(len(payload))  # This is for the message to other replicas.
    most = min(_MAX_EVENTS, len(payload) // _LEAST_EVENT_BYTES)
    codec = msgspec.json if is_json else msgspec.msgpack
    events: list[Event] = []
    try:
        if is_json:
            # A JSON list does not give its length, so its items are counted before they are kept.
            if payload.count(b"[") + payload.count(b"{") > _MAX_JSON_CONTAINERS:
                raise too_complex(f"In JSON it may have {_MAX_JSON_CONTAINERS} lists and objects.")
            codec.decode(payload, type=_envelope(_AnyObject | _AnyArray, most))
            await asyncio.sleep(0)
        parts = codec.decode(payload, type=_envelope(Raw, most))
        if len(parts.timestamp) + len(parts.rank) > _MAX_ENVELOPE_BYTES:
            raise too_complex("Its timestamp or its rank is not a number.")
        timestamp, *rank = as_wire([raw for raw in (parts.timestamp, parts.rank) if raw])
        batch = decode_batch(msgspec.msgpack.encode([timestamp, [], *rank]))
        for raws in _in_slices(parts.events):
            await asyncio.sleep(0)
            events += await _decode_slice(as_wire(raws), memory)
    except DECODE_ERRORS as error:
        if f"length <= {most}" in str(error):
            raise too_complex(f"A batch of its size may have {most} events.") from None
        form = "UTF-8 JSON" if is_json else "MessagePack"
        raise BadBatch(f"The batch cannot be read as {form}: {error}.") from None
    batch.events = events
    return batch


def _envelope(event: Any, most: int) -> Any:
    events = Annotated[list[event], Meta(max_length=most)]
    return msgspec.defstruct(
        "Envelope", [("timestamp", Raw), ("events", events), ("rank", Raw, Raw())], array_like=True
    )


def _from_json(raw: Raw, memory: RequestMemory) -> Raw:
    """The same value in MessagePack, which is what the kernel reads."""
    memory.reserve(0, promised=require_affordable(bytes(raw), MAX_NUMBERS))
    return as_msgpack(msgspec.json.decode(raw))


def _in_slices(raws: list[Raw]) -> Iterator[list[Raw]]:
    start = size = 0
    for stop, raw in enumerate(raws, 1):
        size += len(raw)
        if size > _BYTES_PER_SLICE or stop - start == _EVENTS_PER_SLICE or stop == len(raws):
            yield raws[start:stop]
            start, size = stop, 0


def _check_lists(event: Raw) -> None:
    """A hash of one byte takes eight when packed, so a list's length is checked before that."""
    try:
        fields = _fields.decode(event)
    except DECODE_ERRORS:
        raise too_complex("One of its events is both very large and malformed.") from None
    for raw in fields.values() if isinstance(fields, dict) else fields:
        field = memoryview(raw)
        if field[0] == _ARRAY_32 and int.from_bytes(field[1:5], "big") > _MAX_LIST_ITEMS:
            raise too_complex(f"One event may have {_MAX_LIST_ITEMS} hashes, and as many tokens.")


async def _decode_slice(raws: list[Raw], memory: RequestMemory) -> list[Event]:
    if len(raws[-1]) > _MAX_LIST_ITEMS:
        _check_lists(raws[-1])
        await asyncio.sleep(0)
    try:
        _, split = split_batch(msgspec.msgpack.encode([0, raws]))
    except ValueError as error:
        raise BadBatch(f"The batch cannot be read: {error}.") from None
    arrays = (array for raw in split for array in (raw.hashes, raw.wire_hashes, raw.tokens))
    memory.reserve(_BYTES_PER_EVENT * len(split) + sum(map(len, filter(None, arrays))))
    events = []
    unpaused_bytes = 0
    for raw in split:
        unpaused_bytes += len(raw.fields)
        if unpaused_bytes > _FIELDS_BYTES_PER_SLICE:
            unpaused_bytes = 0
            await asyncio.sleep(0)
        if len(raw.fields) > _BYTES_PER_EVENT:
            memory.reserve(_BYTES_PER_VALUE * _count_values(raw.fields))
        events.append(decode_event(raw))
    return events


def _count_values(fields: bytes) -> int:
    """Every list, map and string starts with a byte of 0x80 or more."""
    values = len(fields.translate(None, _ONE_BYTE_NUMBERS))
    if len(fields) > _MAX_FIELDS_BYTES or values > _MAX_FIELDS_VALUES:
        raise too_complex(
            f"Besides its hashes and tokens, one event may have {_MAX_FIELDS_BYTES >> 20} MiB "
            f"and about {_MAX_FIELDS_VALUES} values."
        )
    return values
