"""Reads a JSON body's fields at a bounded cost, and sets those that tenants' rules change."""

import asyncio
import json
import re
from collections.abc import Container, Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from indexer import DECODE_ERRORS
from indexer.kernel import TOKEN_BYTES, count_values, cut_tokens, pack_hashes
from router.engines.text import Json
from router.errors import BadInput
from router.prompts.json_cost import MAX_NUMBERS, parsed_bytes, require_affordable, too_complex
from router.requests.tenants.isolation import GUARDED_FIELDS
from router.scheduling.memory import RequestMemory

_LARGE_BYTES = 1 << 20
_SKIMMED_FIELD_BYTES = 256 << 10
_STAND_IN_BYTES = 512 << 10
_MAX_REWRITTEN_FIELDS = 1 << 18
_PROMPT_FIELDS = ("prompt", "messages", "input", "input_ids", "text")
_FIRST_OF_BATCH = re.compile(rb"\[\s*(\[[\d,\s]*\])")
_ROUTING_FIELDS = (
    *("model", "lora_name", "lora_path", "previous_response_id", "stream", "store", "background"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "n"),
    *("return_logprob", "logprob_start_len"),
    *("token_ids", "block_hashes", "block_size", "media"),
    *("api", "policy", "exclude", "reserve", "wait", "explain"),
    *GUARDED_FIELDS,
)
# Decoding to this builds no value, and passes over every other field.
_TopLevel = msgspec.defstruct(
    "TopLevel", [(name, Raw, Raw()) for name in _PROMPT_FIELDS + _ROUTING_FIELDS]
)


class DecodedBody(Struct, frozen=True):
    fields: Json
    size_bytes: int
    tokens: bytes | None = None
    """A list of token ids that was cut out of the body. Its field is then null."""
    is_plain_json: bool = True
    is_skimmed: bool = False
    """True where the body was too costly to read, so its first bytes stand in for its prompt."""


def bad_json(error: Exception) -> BadInput:
    if isinstance(error, msgspec.ValidationError):
        return BadInput("bad_field", f"{error}.")
    cause = "it nests too deeply" if isinstance(error, RecursionError) else error
    return BadInput("bad_json", f"The body is not JSON in UTF-8: {cause}.")


async def decode_body(body: bytes, token_field: bytes | None, memory: RequestMemory) -> DecodedBody:
    """`memory` grows by what the fields take, and by one more copy for whoever tokenizes them."""
    rest, tokens = without_tokens(body, token_field, memory) if token_field else (body, None)
    size = parsed_bytes(rest)
    if len(body) > _LARGE_BYTES:
        await asyncio.sleep(0)
    try:
        if size is None:
            return DecodedBody(await _skim(rest, memory), len(body), tokens, False, True)
        memory.reserve(size + len(rest))
        fields, is_plain_json = _decode(rest)
    except (ValueError, RecursionError) as error:
        raise bad_json(error) from None
    if not isinstance(fields, dict):
        raise BadInput("bad_json", "The body must be a JSON object.")
    return DecodedBody(fields, len(body), tokens, is_plain_json)


def without_tokens(body: bytes, name: bytes, memory: RequestMemory) -> tuple[bytes, bytes | None]:
    """Return the body with null in place of a list of token ids, and those ids, packed."""
    if len(body) > _LARGE_BYTES:  # The kernel's buffer and its copy must fit before they are made.
        memory.reserve(0, promised=2 * TOKEN_BYTES * count_values(body))
    rest, tokens = cut_tokens(body, name)
    if tokens is not None:
        memory.reserve(len(rest) + len(tokens))
    return rest, tokens


def checked_hashes(hashes: list[int]) -> bytes:
    if hashes and not -(2**63) <= min(hashes) <= max(hashes) < 2**64:
        raise BadInput("bad_field", "Each of `block_hashes` must fit in 64 bits.")
    return pack_hashes(hashes)


def with_fields(body: bytes, read: DecodedBody, changes: Mapping[str, str | None]) -> bytes:
    """The body with these fields set, or removed for None. The others keep their bytes."""
    added = {name: value for name, value in changes.items() if value is not None}
    if changes.keys().isdisjoint(read.fields):
        view, end = memoryview(body), body.rindex(b"}")
        comma = b"," if b'"' in body else b""
        return b"".join([view[:end], comma, msgspec.json.encode(added)[1:-1], view[end:]])
    if read.is_skimmed and body.count(b":") > _MAX_REWRITTEN_FIELDS:
        raise too_complex(f"Send it without `{min(changes.keys() & read.fields.keys())}`.")
    if read.is_plain_json or read.is_skimmed:
        fields = msgspec.json.decode(body, type=dict[str, Raw])
        return msgspec.json.encode(_without(fields, changes) | added)
    require_affordable(body)  # This parser also reads the token ids that were cut out before.
    return json.dumps(_without(json.loads(body), changes) | added).encode()


def _without(fields: Json, names: Container[str]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def _decode(text: bytes) -> tuple[Any, bool]:
    """Also return whether it is strict JSON."""
    try:
        return msgspec.json.decode(text), True
    except DECODE_ERRORS:
        # Engines read JSON with Python's own parser, which lets NaN and lone surrogates through.
        return json.loads(text.decode()), False


async def _skim(body: bytes, memory: RequestMemory) -> Json:
    """Parse only what routing needs. The engine will judge the rest."""
    found = msgspec.structs.asdict(msgspec.json.decode(body, type=_TopLevel))
    await asyncio.sleep(0)
    fields: Json = {}
    for name in filter(found.get, _ROUTING_FIELDS):
        text = bytes(found[name])
        if name == "block_hashes":
            memory.reserve(require_affordable(text, MAX_NUMBERS))
        else:
            memory.reserve(require_affordable(text, max_bytes=_SKIMMED_FIELD_BYTES))
        fields[name] = msgspec.json.decode(text)
    listed = memoryview(found["prompt"] or found["input_ids"])[:_STAND_IN_BYTES]
    if first := _FIRST_OF_BATCH.match(listed):  # A batch is routed by its first prompt.
        memory.reserve(require_affordable(bytes(first[1]), MAX_NUMBERS))
        fields["prompt"] = msgspec.json.decode(first[1])
    elif any(map(found.get, _PROMPT_FIELDS)):
        fields["prompt"] = body[:_STAND_IN_BYTES].decode("latin-1")
    return fields
