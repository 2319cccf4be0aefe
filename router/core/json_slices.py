"""Parses a large JSON text a slice at a time, so that the event loop runs in between.

The text is cut at commas. Each slice gets the brackets that make it whole, and what it parses to
is joined to what came before.
"""

import secrets
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from router.core.json_cost import blanked_slices, too_complex

_MAX_DEPTH = 32
_MAX_UNCUT_BYTES = 4 << 20
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
_CLOSINGS = bytes.maketrans(b"[{", b"]}")
_CONTINUED = secrets.token_hex(16)  # This key stands for the field in which a cut fell.


async def parse_in_slices(utf8: bytes) -> AsyncIterator[tuple[Any, int]]:
    """After each slice, yield the value so far and about how many values the slice added.

    The caller may take away any but the last item of a list. Raises msgspec's errors.
    """
    value: Any = None
    opened = b""
    async for text, bare, is_last in _between_commas(utf8):
        if opened and bare.lstrip()[:1] in (b"", b"]", b"}"):
            raise msgspec.DecodeError("a value is missing after a comma")
        if not is_last and bare.rstrip()[-1:] in (b"", b"[", b"{"):
            raise msgspec.DecodeError("a value is missing before a comma")
        still_open = b"" if is_last else _unclosed(opened + bare.translate(None, _NOT_BRACKETS))
        opening = opened[:-1].replace(b"{", b'{"%b":' % _CONTINUED.encode()) + opened[-1:]
        part = msgspec.json.decode(opening + text + still_open[::-1].translate(_CLOSINGS))
        if opened:
            _join(value, part, len(opened))
        else:
            value = part
        if not (is_last or still_open):
            raise msgspec.DecodeError("trailing characters")
        opened = still_open
        yield value, bare.count(b",") + bare.count(b"[") + bare.count(b"{")


async def _between_commas(utf8: bytes) -> AsyncIterator[tuple[bytes, bytes, bool]]:
    """Yield each slice, its copy with strings blanked, and whether it is the last."""
    text = bare = b""
    async for more, more_bare in blanked_slices(utf8):
        text += more
        bare += more_bare
        if (comma := bare.rfind(b",")) >= 0:
            yield text[:comma], bare[:comma], False
            text, bare = text[comma + 1 :], bare[comma + 1 :]
        elif len(text) > _MAX_UNCUT_BYTES:
            raise too_complex(f"One value may have {_MAX_UNCUT_BYTES >> 20} MiB.")
    yield text, bare, True


def _unclosed(brackets: bytes) -> bytes:
    for _ in range(_MAX_DEPTH):
        brackets, before = brackets.replace(b"[]", b"").replace(b"{}", b""), brackets
        if brackets == before and len(brackets) <= _MAX_DEPTH:
            return brackets
    raise too_complex(f"It may nest {_MAX_DEPTH} deep, and its brackets must match.")


def _join(value: Any, part: Any, depth: int) -> None:
    """Down to `depth`, the first item of `part` continues the last item of `value`."""
    if isinstance(value, list):
        if depth > 1:
            _join(value[-1], part.pop(0), depth - 1)
        value += part
        return
    if depth > 1:
        last = value[next(reversed(value))]
        continued = part.pop(_CONTINUED)
        if type(last) is not type(continued):
            raise msgspec.DecodeError("an object has the same key twice")
        _join(last, continued, depth - 1)
    for key in part.keys() & value.keys():  # A repeated key must come last, where it was read.
        del value[key]
    value |= part
