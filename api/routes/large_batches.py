"""Decodes a large pushed batch in slices, and refuses only what no engine could send."""

import asyncio
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from indexer.events.decode import (
    DECODE_ERRORS,
    BadBatch,
    as_msgpack,
    decode_batch,
    decode_event,
    json_parts,
)
from indexer.events.model import Batch, Event
from indexer.kernel import split_batch
from router.core.json_cost import too_complex
from router.core.json_slices import parse_in_slices
from router.core.memory import MemoryCharge

_MAX_EVENTS = 1 << 21
_LEAST_EVENT_BYTES = 16  # The shortest event, ["AllBlocksCleared"], has 18.
_MAX_ENVELOPE_BYTES = 64 << 10
_MAX_FIELDS_BYTES = 16 << 20
_MAX_FIELDS_VALUES = 1 << 20
_MAX_JSON_EVENT_VALUES = 1 << 23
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


async def decode_large_msgpack(payload: bytes, charge: MemoryCharge) -> Batch:
    charge.add(len(payload))  # This is for the message to other replicas.
    most = _most_events(payload)
    envelope = msgspec.defstruct(
        "Envelope",
        [
            ("timestamp", Raw),
            ("events", Annotated[list[Raw], Meta(max_length=most)]),
            ("rank", Raw, Raw(b"\xc0")),
        ],
        array_like=True,
    )
    try:
        parts: Any = msgspec.msgpack.decode(payload, type=envelope)
    except DECODE_ERRORS as error:
        if f"length <= {most}" in str(error):
            raise too_complex(f"A batch of its size may have {most} events.") from None
        raise BadBatch(f"The MessagePack batch cannot be read: {error}.") from None
    batch = _empty_batch([parts.timestamp, [], parts.rank])
    batch.events = await _decode_events(parts.events, charge)
    return batch


async def decode_large_json(utf8: bytes, charge: MemoryCharge) -> Batch:
    charge.add(len(utf8))
    events: list[Event] = []
    parts: Any = None
    room = _most_events(utf8)
    held = most_held = 0  # These count the values that are Python objects at one time.

    async def take(items: list[Any], count: int) -> None:
        nonlocal room
        room -= count
        if room < 0:
            raise too_complex(f"A batch of its size may have {_most_events(utf8)} events.")
        raws = [as_msgpack(item) for item in items[:count]]
        await asyncio.sleep(0)
        del items[:count]
        events.extend(await _decode_events(raws, charge))

    try:
        async for parts, values in parse_in_slices(utf8):
            held += values
            charge.add(_BYTES_PER_VALUE * max(0, held - most_held))
            most_held = max(most_held, held)
            if held > _MAX_JSON_EVENT_VALUES:
                raise too_complex(f"One event may have {_MAX_JSON_EVENT_VALUES} values.")
            items = parts[1] if isinstance(parts, list) and len(parts) > 1 else None
            if isinstance(items, list) and len(items) > 1:
                await take(items, len(items) - 1)  # The last may go on in the next slice.
                held = values
    except DECODE_ERRORS as error:
        raise BadBatch(f"The JSON batch cannot be read: {error}.") from None
    items = json_parts(parts)[1]
    await take(items, len(items))
    batch = _empty_batch(parts[:3])
    batch.events = events
    return batch


def _most_events(payload: bytes) -> int:
    return min(_MAX_EVENTS, len(payload) // _LEAST_EVENT_BYTES)


def _empty_batch(parts: list[Any]) -> Batch:
    payload = bytes(as_msgpack(parts))
    if len(payload) > _MAX_ENVELOPE_BYTES:
        raise too_complex("Its timestamp or its rank is not a number.")
    return decode_batch(payload)


async def _decode_events(raws: list[Raw], charge: MemoryCharge) -> list[Event]:
    events: list[Event] = []
    for part in _in_slices(raws):
        await asyncio.sleep(0)
        if len(part[-1]) > _MAX_LIST_ITEMS:
            _check_lists(part[-1])
            await asyncio.sleep(0)
        events += await _decode_slice(part, charge)
    return events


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


async def _decode_slice(raws: list[Raw], charge: MemoryCharge) -> list[Event]:
    try:
        _, split = split_batch(msgspec.msgpack.encode([0, raws]))
    except ValueError as error:
        raise BadBatch(f"The batch cannot be read: {error}.") from None
    arrays = (array for raw in split for array in (raw.hashes, raw.wire_hashes, raw.tokens))
    charge.add(_BYTES_PER_EVENT * len(split) + sum(map(len, filter(None, arrays))))
    events = []
    unpaused_bytes = 0
    for raw in split:
        unpaused_bytes += len(raw.fields)
        if unpaused_bytes > _FIELDS_BYTES_PER_SLICE:
            unpaused_bytes = 0
            await asyncio.sleep(0)
        if len(raw.fields) > _BYTES_PER_EVENT:
            charge.add(_BYTES_PER_VALUE * _count_values(raw.fields))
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
