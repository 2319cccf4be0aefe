"""Reads request traces in Mooncake's JSON Lines format."""

import gzip
import io
import zlib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from indexer.events.decode import DECODE_ERRORS
from router.core.text import as_utf8

TRACE_BLOCK = 512
_FORMAT = (
    "Each line is one object with input_length, output_length and hash_ids, "
    "and with timestamp, or session_id and delay."
)


class BadTrace(ValueError):
    pass


Milliseconds = Annotated[float, Meta(ge=0, le=1e18)]
Length = Annotated[int, Meta(ge=0, le=2**24)]


class TraceRequest(Struct, gc=False, omit_defaults=True):
    timestamp: Milliseconds | None
    input_length: Length
    output_length: Length
    hash_ids: list[int]
    """One for each 512 tokens. Equal ids after equal ids mean an equal prefix."""
    session_id: str | int | None = None
    delay: Milliseconds | None = None
    """The time since the session's previous reply."""
    estimated: bool = False
    """True where the length was worked out from text, with no tokenizer."""


class _Line(TraceRequest, kw_only=True):
    timestamp: Milliseconds | None = None


def read_trace(path: Path) -> list[TraceRequest]:
    """In order of arrival, or in the file's order if some line has no `timestamp`."""
    decoder, requests = msgspec.json.Decoder(_Line, strict=False), list[TraceRequest]()
    try:
        with _open_text(path) as lines:
            for number, line in enumerate(lines, 1):
                if text := line.strip().lstrip("\ufeff"):
                    requests.append(_read_line(decoder, text, f"{path}, line {number}"))
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise BadTrace(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    if not requests:
        raise BadTrace(f"{path} holds no requests.")
    if all(request.timestamp is not None for request in requests):
        requests.sort(key=lambda request: request.timestamp or 0)
    return requests


def _open_text(path: Path) -> io.TextIOWrapper:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    return io.TextIOWrapper(io.BytesIO(as_utf8(data)), "utf-8", errors="replace")


def _read_line(decoder: "msgspec.json.Decoder[_Line]", text: str, where: str) -> TraceRequest:
    try:
        request = decoder.decode(text)
    except DECODE_ERRORS as error:
        raise BadTrace(f"{where}: {error}. {_FORMAT}") from None
    if request.timestamp is None and request.session_id is None:
        raise BadTrace(f"{where} has no `timestamp` and no `session_id`. {_FORMAT}")
    if len(request.hash_ids) > -(-request.input_length // TRACE_BLOCK):
        raise BadTrace(
            f"{where}: {len(request.hash_ids)} hash_ids are too many for {request.input_length} "
            f"tokens. Each id stands for {TRACE_BLOCK} tokens."
        )
    return request
