"""Tells whether a JSON text can be parsed at once, as the parser cannot pause the event loop."""

from indexer.kernel import count_values
from router.errors import TooLarge

MAX_BYTES = 24 << 20  # This much text is parsed and routed in about 100 ms.
MAX_VALUES = 80_000  # Each may be a message or a part, which Python then walks several times.
MAX_NUMBERS = 1 << 22  # A list of hashes or tokens is packed without such a walk.
_MAX_CONTAINERS = 1 << 18
_SMALL_BYTES = 2 << 20
_BYTES_PER_VALUE = 96
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 100  # Reading a number takes time that grows with the square of its length.


def too_complex(advice: str) -> TooLarge:
    return TooLarge("body_too_complex", f"The body would take too long to read. {advice}")


def parsed_bytes(
    text: bytes, max_values: int = MAX_VALUES, max_bytes: int = MAX_BYTES
) -> int | None:
    """The most memory that the parsed text takes, or None if it is past the limits."""
    if len(text) > max_bytes:
        return None
    values = count_values(text)  # This errs high, as it also looks within strings.
    if len(text) > _SMALL_BYTES or values > min(max_values, MAX_VALUES):
        # A value has at most four quotes, so whatever has more is cut short and refused below.
        most_quotes = 4 * min(max_values, _MAX_CONTAINERS)
        pieces = text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', most_quotes)
        bare = b"".join(pieces[::2])
        values = count_values(bare)
        if (
            len(pieces) > most_quotes
            or values > max_values
            or bare.count(b"[") + bare.count(b"{") > _MAX_CONTAINERS
            or _LONG_NUMBER in bare.translate(_DIGITS_AS_ZEROS)
        ):
            return None
    # One emoji makes Python keep every character of its string in four bytes.
    may_be_wide = not text.isascii() or (b"\\" in text and b"\\u" in text)
    return len(text) * (4 if may_be_wide else 1) + values * _BYTES_PER_VALUE


def require_affordable(
    text: bytes, max_values: int = MAX_VALUES, max_bytes: int = MAX_BYTES
) -> int:
    """Like `parsed_bytes`, for a text that is of no use unless it is read whole."""
    size = parsed_bytes(text, max_values, max_bytes)
    if size is None:
        raise too_complex(
            f"The limits here are {max_bytes} bytes and {max_values} values. Send less."
        )
    return size
