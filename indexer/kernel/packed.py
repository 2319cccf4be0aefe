"""Conversions to and from the packed forms that the kernel takes."""

from array import array
from collections.abc import Iterable, Sequence

TOKEN_BYTES = 4
HASH_BYTES = 8
MAX_TOKEN = 2**32 - 1
U64_MASK = 2**64 - 1


def pack_tokens(tokens: Iterable[int]) -> bytes:
    return array("I", tokens).tobytes()


def pack_hashes(hashes: Iterable[int]) -> bytes:
    """Signed and unsigned spellings of a hash pack alike."""
    return array("Q", [value & U64_MASK for value in hashes]).tobytes()


def tokens_in(packed: bytes) -> Sequence[int]:
    return memoryview(packed).cast("I")


def hashes_in(packed: bytes) -> Sequence[int]:
    return memoryview(packed).cast("Q")


def hashes_between(packed: bytes, start: int, stop: int) -> bytes:
    return packed[start * HASH_BYTES : stop * HASH_BYTES]
