"""A trace file's lines, as they are written."""

import gzip
import io
import json
import zlib
from pathlib import Path
from typing import Literal

import msgspec

from router.telemetry.trace import Milliseconds, TraceRequest

ContextMode = Literal[
    "message_array_with_responses", "deltas_without_responses", "deltas_with_responses"
]
"""AIPerf's names for what a later turn lists: its whole prompt, or only what it adds."""

_FORMAT = (
    "Each line is one object with input_length, output_length and hash_ids, "
    "and with timestamp, or session_id and delay."
)


class BadTrace(ValueError):
    pass


class Line(TraceRequest, kw_only=True):
    timestamp: Milliseconds | None = None
    hash_ids: list[int] = []  # noqa: RUF012 (msgspec copies an empty default)
    context_mode: ContextMode | None = None
    chat_id: int | str | None = None
    parent_chat_id: int | str | None = None
    """Only Bailian's traces have this. It is -1 in a first turn."""
    number: int = msgspec.field(default=0, name="_line_number")


def read_lines(path: Path) -> list[Line]:
    """In order of arrival, or in the file's order if some line has no `timestamp`."""
    decoder, lines = msgspec.json.Decoder(Line, strict=False), list[Line]()
    for number, text in enumerate(_open_text(path), 1):
        # Files that were joined have a byte-order mark at the start of each.
        if not (text := text.strip().lstrip("\ufeff")):
            continue
        try:
            line = decoder.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadTrace(f"{path}, line {number}: {error}. {_FORMAT}") from None
        if line.timestamp is None and line.session_id is None:
            raise BadTrace(
                f"{path}, line {number} has no `timestamp` and no `session_id`. {_FORMAT}"
            )
        line.number = number
        lines.append(line)
    if not lines:
        raise BadTrace(f"{path} holds no requests.")
    if all(line.timestamp is not None for line in lines):
        lines.sort(key=lambda line: line.timestamp or 0)
    return lines


def _open_text(path: Path) -> io.TextIOWrapper:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadTrace(f"Cannot read {path}: {reason}.") from None
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace")
