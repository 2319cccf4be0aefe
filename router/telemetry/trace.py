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


class BadTrace(ValueError):
    pass


class TraceRequest(Struct, gc=False):
    timestamp: Annotated[float, Meta(ge=0, le=1e18)]
    """Milliseconds."""
    input_length: Annotated[int, Meta(ge=0, le=2**24)]
    output_length: Annotated[int, Meta(ge=0, le=2**24)]
    hash_ids: list[int]
    """One for each 512 tokens. Equal ids after equal ids mean an equal prefix."""


def read_trace(path: Path) -> list[TraceRequest]:
    """In order of arrival."""
    decoder, requests = msgspec.json.Decoder(TraceRequest, strict=False), []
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
    return sorted(requests, key=lambda request: request.timestamp)


def _open_text(path: Path) -> io.TextIOWrapper:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    return io.TextIOWrapper(io.BytesIO(as_utf8(data)), "utf-8", errors="replace")


def _read_line(
    decoder: "msgspec.json.Decoder[TraceRequest]", text: str, where: str
) -> TraceRequest:
    try:
        request = decoder.decode(text)
    except DECODE_ERRORS as error:
        raise BadTrace(
            f"{where}: {error}. Each line is one object with timestamp, input_length, "
            "output_length and hash_ids."
        ) from None
    if len(request.hash_ids) > -(-request.input_length // TRACE_BLOCK):
        raise BadTrace(
            f"{where}: {len(request.hash_ids)} hash_ids are too many for {request.input_length} "
            f"tokens. Each id stands for {TRACE_BLOCK} tokens."
        )
    return request
