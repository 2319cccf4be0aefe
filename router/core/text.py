"""Turns JSON into UTF-8, however it was saved."""

import asyncio
import codecs
import json

from router.core.memory import MemoryCharge

_SLICE_BYTES = 128 << 10


def as_utf8(data: bytes) -> bytes:
    """Editors and shells on Windows save JSON with a byte-order mark, or as UTF-16."""
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding, errors="replace").encode()


async def as_utf8_in_turns(data: bytes, charge: MemoryCharge) -> bytes:
    """The same for a body, which may be too large to convert without a pause."""
    encoding = json.detect_encoding(data)
    if encoding == "utf-8":
        return data
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    pieces = []
    for start in range(0, len(data), _SLICE_BYTES):
        end = start + _SLICE_BYTES
        pieces.append(decoder.decode(data[start:end], end >= len(data)).encode())
        charge.add(2 * len(pieces[-1]))
        await asyncio.sleep(0)
    return b"".join(pieces)
