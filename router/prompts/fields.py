"""Decodes a JSON body once, at a bounded cost, and as leniently as an engine would."""

import asyncio
import json
from typing import NamedTuple

import msgspec
from msgspec import Raw

from indexer.events.decode import DECODE_ERRORS
from indexer.kernel import cut_tokens
from router.core.errors import BadInput
from router.prompts.text import Json

_MAX_VALUES = 250_000
_SLICE_BYTES = 512 << 10
_SMALL_FIELD_BYTES = 64 << 10
_PROMPT_FIELDS = ("prompt", "messages", "input")


class DecodedBody(NamedTuple):
    fields: Json
    size_bytes: int
    tokens: bytes | None = None
    """A list of token ids that was cut out of the body. Its field is then null."""
    is_plain_json: bool = True
    is_skimmed: bool = False
    """True where the body had too many values, so that its first bytes stand in for its prompt."""


def bad_json(error: Exception) -> BadInput:
    if isinstance(error, msgspec.ValidationError):
        return BadInput("bad_field", f"{error}.")
    cause = {UnicodeDecodeError: "it is not UTF-8", RecursionError: "it nests too deeply"}
    return BadInput("bad_json", f"The body is not JSON: {cause.get(type(error), error)}.")


async def decode_body(utf8: bytes, *token_fields: bytes) -> DecodedBody:
    """The first of `token_fields` that holds token ids is read by the kernel."""
    body, tokens = utf8, None
    for name in token_fields:
        if tokens is None:
            body, tokens = cut_tokens(body, name)
    if len(body) > _SLICE_BYTES and await _has_too_many_values(body):
        return DecodedBody(_skim(body), len(utf8), tokens, False, True)
    try:
        fields, is_plain_json = msgspec.json.decode(body), True
    except DECODE_ERRORS as error:
        # Engines read JSON with Python's own parser, which lets NaN and lone surrogates through.
        try:
            fields, is_plain_json = json.loads(body), False
        except (ValueError, RecursionError):
            raise bad_json(error) from None
    if not isinstance(fields, dict):
        raise BadInput("bad_json", "The body must be a JSON object.")
    return DecodedBody(fields, len(utf8), tokens, is_plain_json)


async def _has_too_many_values(body: bytes) -> bool:
    """Making objects of millions would stop the loop for seconds. This errs on the high side."""
    values = 0
    for start in range(0, len(body), _SLICE_BYTES):
        values += sum(body.count(mark, start, start + _SLICE_BYTES) for mark in b",[{")
        if values > _MAX_VALUES:
            return True
        await asyncio.sleep(0)
    return False


def _skim(body: bytes) -> Json:
    """Read only the small fields, and a question's flat list of hashes."""
    try:
        raw_fields = msgspec.json.decode(body, type=dict[str, Raw])
        fields = {
            name: msgspec.json.decode(raw)
            for name, raw in raw_fields.items()
            if len(raw) <= _SMALL_FIELD_BYTES and name not in _PROMPT_FIELDS
        }
        if hashes := raw_fields.get("block_hashes"):
            fields["block_hashes"] = msgspec.json.decode(hashes, type=list[int] | None)
    except DECODE_ERRORS as error:
        raise bad_json(error) from None
    if any(name in raw_fields for name in _PROMPT_FIELDS):
        fields["prompt"] = body[:_SLICE_BYTES].decode("latin-1")
    return fields
