"""vLLM's and SGLang's batches, in their array and map forms."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from indexer.events.model import MAX_LOOKAHEAD, Batch, Cleared, Event, Removed, Skipped, Stored
from indexer.kernel import RawEvent, engine_hash, split_batch
from indexer.kernel.packed import HASH_BYTES, MAX_TOKEN, TOKEN_BYTES, U64_MASK, pack_tokens

_Size = Annotated[int, Meta(ge=0, lt=2**31)]
_Lookahead = Annotated[
    list[Annotated[int, Meta(ge=0, le=MAX_TOKEN)]], Meta(max_length=MAX_LOOKAHEAD)
]
_DETAIL_LENGTH = 120
_KNOWN_OWNERS = (None, "framework", "kvcr")
# msgspec raises the last two, rather than its own error, for bad UTF-8 and deep nesting.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class BadBatch(ValueError):
    """The payload is no batch at all. One bad event inside a batch is only skipped."""


class _BatchEnvelope(Struct, array_like=True, gc=False):
    timestamp: Any
    events: None
    rank: _Size | None = None


class _SaltSlot(Struct, gc=False):
    """SGLang 0.5.19 puts this where vLLM's arrays have `lora_name`."""

    cache_salt: str | None = None


class _StoredMap(Struct, tag="BlockStored", gc=False):
    # The kernel has set each array that it could pack to nil, so anything else is malformed.
    block_hashes: None
    parent_block_hash: Raw = Raw()
    token_ids: None = None
    block_size: _Size | None = None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | _SaltSlot | None = None
    extra_keys: list[Any] | None = None
    group_idx: _Size | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: _Size | None = None
    ownership: Any = None
    cache_salt: str | None = None
    lookahead_token_ids: list[_Lookahead] | None = None


class _RemovedMap(Struct, tag="BlockRemoved", gc=False):
    block_hashes: None
    medium: str | None = None
    group_idx: _Size | None = None
    ownership: Any = None


class _ClearedMap(Struct, tag="AllBlocksCleared", gc=False):
    pass


class _StoredArray(Struct, tag="BlockStored", array_like=True, gc=False):
    """The array form ends at `extra_keys`; whatever a build appends is unknown, and ignored."""

    block_hashes: None
    parent_block_hash: Raw
    token_ids: None
    block_size: _Size | None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | _SaltSlot | None = None
    extra_keys: list[Any] | None = None


class _RemovedArray(Struct, tag="BlockRemoved", array_like=True, gc=False):
    block_hashes: None
    medium: str | None = None


class _ClearedArray(Struct, tag="AllBlocksCleared", array_like=True, gc=False):
    pass


_envelopes = msgspec.msgpack.Decoder(_BatchEnvelope)
_maps = msgspec.msgpack.Decoder(_StoredMap | _RemovedMap | _ClearedMap)
_arrays = msgspec.msgpack.Decoder(_StoredArray | _RemovedArray | _ClearedArray)
_anything = msgspec.msgpack.Decoder()
_STORED, _CLEARED = (_StoredMap, _StoredArray), (_ClearedMap, _ClearedArray)
_ARRAY_MARKERS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])


def decode_batch(payload: bytes) -> Batch:
    try:
        rest, raw_events = split_batch(payload)
        envelope = _envelopes.decode(rest)
    except (ValueError, *DECODE_ERRORS) as error:
        raise BadBatch(f"The MessagePack batch cannot be read: {error}.") from None
    stamp = envelope.timestamp
    sent_at = stamp if type(stamp) in (float, int) and 0 < stamp < math.inf else None
    return Batch([decode_event(raw) for raw in raw_events], envelope.rank, sent_at)


def decode_json_batch(payload: bytes) -> Batch:
    try:
        parts = msgspec.json.decode(payload)
    except DECODE_ERRORS as error:
        raise BadBatch(f"The JSON batch cannot be read as UTF-8: {error}.") from None
    if not isinstance(parts, list) or len(parts) < 2 or not isinstance(parts[1], list):
        raise BadBatch("A batch is an array: [timestamp, events, rank].")
    parts[1] = [as_msgpack(event) for event in parts[1]]
    return decode_batch(bytes(as_msgpack(parts)))


def as_msgpack(value: object) -> Raw:
    try:
        return Raw(msgspec.msgpack.encode(value))
    except (OverflowError, RecursionError):  # nil stands in, and is then malformed
        return Raw(b"\xc0")


def decode_event(raw: RawEvent) -> Event:
    try:
        wire = (_arrays if raw.fields[0] in _ARRAY_MARKERS else _maps).decode(raw.fields)
        if isinstance(wire, _CLEARED):
            return Cleared(raw.count)
        if raw.hashes is None:
            return Skipped("malformed", raw.count, "`block_hashes` must be a list of hashes")
        if getattr(wire, "ownership", None) not in _KNOWN_OWNERS:
            return Skipped("unknown_owner", raw.count)
        if isinstance(wire, _STORED):
            return _stored(wire, raw, raw.hashes)
        return Removed(raw.hashes, wire.medium, getattr(wire, "group_idx", 0) or 0, raw.count)
    except (TypeError, ValueError, OverflowError, *DECODE_ERRORS) as error:
        # msgspec reports an unknown tag as an invalid value, and other faults in other words.
        detail = str(error)[:_DETAIL_LENGTH]
        unknown = detail.startswith("Invalid value")
        if detail.startswith("Expected `null`"):  # The kernel could not pack this field.
            detail = f"Expected a list of whole numbers{detail[detail.rfind(' - at') :]}"
        return Skipped("unknown_type" if unknown else "malformed", raw.count, detail)


def _stored(wire: _StoredMap | _StoredArray, raw: RawEvent, hashes: bytes) -> Stored:
    tokens = raw.tokens or b""
    block_size = wire.block_size or 0
    token_count = len(tokens) // TOKEN_BYTES - raw.paired
    event = Stored(
        hashes,
        _parent(wire.parent_block_hash),
        tokens,
        block_size,
        int(raw.paired),
        dense=0 < token_count == len(hashes) // HASH_BYTES * block_size,
        medium=wire.medium,
        extra_keys=wire.extra_keys,
        wire_hashes=raw.wire_hashes or b"",
        count=raw.count,
    )
    if isinstance(wire.lora_name, _SaltSlot):
        event.cache_salt = wire.lora_name.cache_salt
    elif wire.lora_name:
        event.lora_name = wire.lora_name
    elif wire.lora_id:
        # Old engines give only a counter. No request can name it, but it is not the base model.
        event.lora_name = f"\0{wire.lora_id}"
    if isinstance(wire, _StoredMap):
        event.group = wire.group_idx or 0
        event.kind = wire.kv_cache_spec_kind
        event.window_tokens = wire.kv_cache_spec_sliding_window
        event.cache_salt = wire.cache_salt or event.cache_salt
        if wire.lookahead_token_ids and event.dense and not raw.paired:
            # Every other block's lookahead is the start of the block after it.
            event.tokens += pack_tokens(wire.lookahead_token_ids[-1])
            event.lookahead = len(wire.lookahead_token_ids[-1])
    return event


def _parent(raw: Raw) -> int | None:
    value = _anything.decode(raw) if raw else None
    if value is None:
        return None
    if type(value) is int:
        return value & U64_MASK
    return engine_hash(value.encode() if isinstance(value, str) else value)
