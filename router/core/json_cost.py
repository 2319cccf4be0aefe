"""Tells what a JSON body would cost to parse, and where its fields lie, without parsing it.

A parser cannot pause, and some bodies within the size limit would take it many seconds. These
functions read a slice at a time, and let the event loop run between slices. They do not validate.
"""

import asyncio
import re
from array import array
from collections.abc import AsyncIterator
from itertools import accumulate
from typing import NamedTuple

from indexer.kernel import count_values
from router.core.errors import BadInput, TooLarge

MAX_WORK = 24 << 20
"""Work is counted in bytes of plain text. This much is parsed and routed in about 100 ms."""
MAX_FIELDS = 4096
_SLICE_BYTES = 128 << 10
_SMALL_BYTES = 512 << 10
_WORK_BY_MARK = {b",": 48, b":": 48, b'"': 16, b"[": 96, b"{": 96}
_WORK_PER_ESCAPE = 8
_WORK_PER_WIDE_BYTE = 2
_WORK_PER_LONG_NUMBER_BYTE = 16  # Reading a number takes time that grows with its square.
_BYTES_PER_VALUE = 96
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_DEPTH_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
_MARK = re.compile(rb"[][{},:]")
_OPENING = re.compile(rb"[ \t\r\n]*+\{")
_SPACE = re.compile(rb"[ \t\r\n]*+")
_MOST_SPACE_BYTES = 1 << 20


class FieldSpan(NamedTuple):
    """Where one top-level field lies: its name before `colon`, and its value after."""

    start: int
    colon: int
    end: int


async def parsed_bytes(
    utf8: bytes, max_work: int = MAX_WORK, max_values: int = 500_000
) -> int | None:
    """The most memory that the parsed body takes, or None if parsing it would stall the loop."""
    if len(utf8) <= _SMALL_BYTES and max_work >= MAX_WORK:
        values = count_values(utf8)  # This errs high, as it also looks within strings.
        if values <= max_values:
            return _memory_of(utf8, _may_be_wide(utf8), values)
    work = len(utf8)
    values = 0
    is_wide = False
    async for piece, bare in blanked_slices(utf8):
        work += _extra_work(piece, bare)
        values += count_values(bare)
        if work > max_work or values > max_values:
            return None
        is_wide = is_wide or _may_be_wide(piece)
    return _memory_of(utf8, is_wide, values)


async def require_affordable(utf8: bytes, max_work: int = MAX_WORK) -> int:
    """Like `parsed_bytes`, for a body that is of no use unless it is read whole."""
    size = await parsed_bytes(utf8, max_work)
    if size is None:
        raise too_complex(
            f"This route reads up to {max_work >> 20} MiB of JSON, and less of one with many "
            "values. Send less at once."
        )
    return size


def too_complex(advice: str) -> TooLarge:
    return TooLarge("body_too_complex", f"The body would take too long to read. {advice}")


async def field_spans(utf8: bytes) -> list[FieldSpan]:
    """Find the fields of a JSON object, however large or deep their values are."""
    if not _OPENING.match(utf8, 0, _MOST_SPACE_BYTES):
        raise BadInput("bad_json", "The body must be a JSON object.")
    marks: list[int] = []
    depth = offset = 0
    async for piece, bare in blanked_slices(utf8):
        found, depth = _top_level_marks(bare, depth)
        marks += [offset + at for at in found]
        offset += len(piece)
        if len(marks) > 2 * MAX_FIELDS + 1:
            raise too_complex(f"It may have {MAX_FIELDS} fields.")
    shape = bytes(utf8[at] for at in marks)
    is_whole = depth == 0 and re.fullmatch(rb"\{(:(,:)*)?\}", shape)
    if not (is_whole and len(utf8) - marks[-1] < _MOST_SPACE_BYTES) or not _SPACE.fullmatch(
        utf8, marks[-1] + 1
    ):
        raise BadInput("bad_json", "The body is not JSON: it is not one whole object.")
    return [
        FieldSpan(marks[n] + 1, marks[n + 1], marks[n + 2]) for n in range(0, len(marks) - 2, 2)
    ]


async def blanked_slices(utf8: bytes) -> AsyncIterator[tuple[bytes, bytes]]:
    """Yield each slice, and a copy of it with zero bytes in place of the contents of strings."""
    in_string = is_escaped = False
    for start in range(0, len(utf8), _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        piece = utf8[start : start + _SLICE_BYTES]
        plain = b"_" + piece[1:] if is_escaped else piece
        if b"\\" in plain:
            plain = plain.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        is_escaped = plain.endswith(b"\\")
        parts = plain.split(b'"')
        strings = slice(0 if in_string else 1, None, 2)
        parts[strings] = map(bytes, map(len, parts[strings]))
        in_string ^= len(parts) % 2 == 0
        yield piece, b'"'.join(parts)


def _memory_of(utf8: bytes, is_wide: bool, values: int) -> int:
    return len(utf8) * (4 if is_wide else 1) + values * _BYTES_PER_VALUE


def _may_be_wide(text: bytes) -> bool:
    """One emoji makes Python keep every character of its string in four bytes."""
    return not text.isascii() or (b"\\" in text and b"\\u" in text)


def _extra_work(piece: bytes, bare: bytes) -> int:
    outside = bare.translate(_DIGITS_AS_ZEROS, b"\0")
    work = len(outside) + sum(outside.count(mark) * cost for mark, cost in _WORK_BY_MARK.items())
    if b"0" * 64 in outside:
        work += len(outside) * _WORK_PER_LONG_NUMBER_BYTE
    if b"\\" in piece:
        work += piece.count(b"\\") * _WORK_PER_ESCAPE
    return work if piece.isascii() else work + len(piece) * _WORK_PER_WIDE_BYTE


def _top_level_marks(bare: bytes, depth: int) -> tuple[list[int], int]:
    """Return where the outer object's own punctuation lies, and the depth after this slice."""
    closings = bare.count(b"]") + bare.count(b"}")
    if depth - closings > 1:
        return [], depth + bare.count(b"[") + bare.count(b"{") - closings
    if not _MARK.search(bare):
        return [], depth
    depths = list(accumulate(array("b", bare.translate(_DEPTH_STEPS)), initial=depth))
    marks: list[int] = []
    at = 0
    while len(marks) <= 2 * MAX_FIELDS + 1:
        if depths[at] > 1:
            try:
                at = depths.index(1, at)
            except ValueError:
                break
        if not (found := _MARK.search(bare, at)):
            break
        at = found.end()
        if depths[at] <= 1:
            marks.append(found.start())
    return marks, depths[-1]
