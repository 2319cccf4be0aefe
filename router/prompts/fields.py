"""Decodes a JSON body once, at a bounded cost, and as leniently as an engine would."""

import asyncio
import json
from typing import Any

import msgspec
from msgspec import Struct

from indexer.events.decode import DECODE_ERRORS
from indexer.kernel import cut_tokens
from indexer.kernel.packed import pack_hashes
from router.core.errors import BadInput
from router.core.json_cost import (
    FieldSpan,
    field_spans,
    parsed_bytes,
    too_complex,
)
from router.core.memory import MemoryCharge
from router.prompts.text import Json

_MAX_VALUES = 80_000  # Each may be a message or a part, which Python then walks several times.
_CUT_AT_ONCE_BYTES = 8 << 20
_MAX_CUT_TOKENS = 8 << 20
_SLICE_BYTES = 512 << 10
_SKIMMED_BYTES = 256 << 10
_SKIM_MEMORY_BYTES = 16 << 20
_PROMPT_FIELDS = ("prompt", "messages", "input")
# To overlook one of these would give a wrong answer, or let a request past a check.
_NEVER_SKIPPED = (
    *("model", "cache_salt", "lora_name", "lora_path", "priority", "previous_response_id"),
    *("token_ids", "block_hashes", "media", "exclude", "request_id"),
    *("kv_transfer_params", "ec_transfer_params"),
)


class DecodedBody(Struct, frozen=True):
    fields: Json
    size_bytes: int
    tokens: bytes | None = None
    """A list of token ids that was cut out of the body. Its field is then null."""
    is_plain_json: bool = True
    is_skimmed: bool = False
    """True where the body was too costly to read, so its first bytes stand in for its prompt."""
    memory_bytes: int = 0
    """The most that `fields` take."""
    hashes: bytes | None = None
    """The packed `block_hashes` of a skimmed body. Its field is then an empty list."""


def bad_json(error: Exception) -> BadInput:
    if isinstance(error, msgspec.ValidationError):
        return BadInput("bad_field", f"{error}.")
    cause = {UnicodeDecodeError: "it is not UTF-8", RecursionError: "it nests too deeply"}
    return BadInput("bad_json", f"The body is not JSON: {cause.get(type(error), error)}.")


async def decode_body(
    utf8: bytes, token_field: bytes | None = None, charge: MemoryCharge | None = None
) -> DecodedBody:
    """If `token_field` holds token ids, the kernel reads those.

    `charge` grows by what the fields take, and by one more copy for whoever tokenizes them.
    """
    body, tokens = await without_tokens(utf8, token_field, charge) if token_field else (utf8, None)
    size = await parsed_bytes(body, max_values=_MAX_VALUES)
    if charge:
        charge.add(_SKIM_MEMORY_BYTES if size is None else size + len(body))
    if size is None:
        body, hashes = await without_hashes(body, charge)
        fields = await _skim(body)
        return DecodedBody(fields, len(utf8), tokens, False, True, _SKIM_MEMORY_BYTES, hashes)
    fields, is_plain_json = _decode(body)
    if not isinstance(fields, dict):
        raise BadInput("bad_json", "The body must be a JSON object.")
    if size > _CUT_AT_ONCE_BYTES:
        await asyncio.sleep(0)  # Routing it may take as long again.
    return DecodedBody(fields, len(utf8), tokens, is_plain_json, False, size)


async def without_tokens(
    utf8: bytes, name: bytes, charge: MemoryCharge | None = None
) -> tuple[bytes, bytes | None]:
    """Return the body with null in place of a list of token ids, and those ids, packed."""
    if len(utf8) > _CUT_AT_ONCE_BYTES:
        return await _cut_from_large(utf8, name, charge)
    body, tokens = cut_tokens(utf8, name)
    if tokens is None:
        return utf8, None
    if charge:
        charge.add(len(body) + len(tokens))
    return body, tokens


async def _cut_from_large(
    utf8: bytes, name: bytes, charge: MemoryCharge | None
) -> tuple[bytes, bytes | None]:
    span = (await _spans_by_name(utf8)).get(name.decode())
    if not (span and (tokens := await _read_tokens(utf8, span, charge))):
        return utf8, None
    if charge:
        charge.add(len(utf8) - (span.end - span.colon))
    view = memoryview(utf8)
    return b"".join([view[: span.colon], b":null", view[span.end :]]), tokens


async def _read_tokens(utf8: bytes, span: FieldSpan, charge: MemoryCharge | None) -> bytes | None:
    """Each slice of the list is dressed as a body of its own, for the kernel to read."""
    pieces: list[bytes] = []
    count = 0
    start = span.colon + 1
    while start < span.end:
        end = utf8.find(b",", start + _SLICE_BYTES, span.end)
        end = span.end if end < 0 else end
        if end - start > 2 * _SLICE_BYTES:
            return None
        opening = b'{"t":[' if pieces else b'{"t":'
        closing = b"]}" if end < span.end else b"}"
        rest, tokens = cut_tokens(opening + utf8[start:end] + closing, b"t")
        if tokens is None or b"".join(rest.split()) != b'{"t":null}':
            return None
        count += utf8.count(b",", start, end) + 1
        if count > _MAX_CUT_TOKENS:
            raise too_complex(f"A list may have {_MAX_CUT_TOKENS} token ids.")
        if charge:
            charge.add(2 * len(tokens))
        pieces.append(tokens)
        start = end + 1
        await asyncio.sleep(0)
    return b"".join(pieces)


def _decode(text: bytes) -> tuple[Any, bool]:
    """Also return whether it is strict JSON."""
    try:
        return msgspec.json.decode(text), True
    except DECODE_ERRORS as error:
        # Engines read JSON with Python's own parser, which lets NaN and lone surrogates through.
        try:
            return json.loads(text), False
        except (ValueError, RecursionError):
            raise bad_json(error) from None


async def _spans_by_name(utf8: bytes) -> dict[str, FieldSpan]:
    spans = await field_spans(utf8)
    if sum(span.colon - span.start for span in spans) > _SLICE_BYTES:
        raise too_complex("The names of its fields are too long.")
    return {str(_decode(utf8[span.start : span.colon])[0]): span for span in spans}


def checked_hashes(hashes: list[int]) -> bytes:
    if hashes and not -(2**63) <= min(hashes) <= max(hashes) < 2**64:
        raise BadInput("bad_field", "Each of `block_hashes` must fit in 64 bits.")
    return pack_hashes(hashes)


async def without_hashes(utf8: bytes, charge: MemoryCharge | None) -> tuple[bytes, bytes | None]:
    """Return the body with an empty list in place of a long `block_hashes`, and those, packed."""
    is_long = len(utf8) > _SKIMMED_BYTES // 2
    span = (await _spans_by_name(utf8)).get("block_hashes") if is_long else None
    if span is None or span.end - span.colon <= _SKIMMED_BYTES // 2:
        return utf8, None
    pieces: list[bytes] = []
    start = span.colon + 1
    while start <= span.end:
        end = utf8.find(b",", start + _SKIMMED_BYTES, span.end)
        end = span.end if end < 0 else end
        if end - start > _SLICE_BYTES:
            return utf8, None
        text = (b"[" if pieces else b"") + utf8[start:end] + (b"]" if end < span.end else b"")
        try:
            piece = checked_hashes(msgspec.json.decode(text, type=list[int]))
        except (BadInput, *DECODE_ERRORS):
            piece = b""
        if not piece:  # The caller's own reading names the fault.
            return utf8, None
        if charge:
            charge.add(3 * len(piece))  # The pieces, their join, and the keys.
        pieces.append(piece)
        start = end + 1
        await asyncio.sleep(0)
    view = memoryview(utf8)
    return b"".join([view[: span.colon], b":[]", view[span.end :]]), b"".join(pieces)


async def _skim(body: bytes) -> Json:
    """Read only the smallest fields. The engine will judge the rest."""
    spans = await _spans_by_name(body)
    fields: Json = {}
    room = _SKIMMED_BYTES
    for name, span in sorted(spans.items(), key=lambda item: item[1].end - item[1].colon):
        if name in _PROMPT_FIELDS:
            continue
        room -= span.end - span.colon
        if room >= 0:
            fields[name] = _decode(body[span.colon + 1 : span.end])[0]
        elif name in _NEVER_SKIPPED:
            raise too_complex(f"Its `{name}` is malformed or too long, or it has too many fields.")
    if any(name in spans for name in _PROMPT_FIELDS):
        fields["prompt"] = body[:_SLICE_BYTES].decode("latin-1")
    return fields
