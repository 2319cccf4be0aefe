"""A line of a request trace in Mooncake's format, as it is recorded and as it is simulated."""

from typing import Annotated

from msgspec import Meta, Struct

TRACE_BLOCK = 512
MAX_TOKENS = 2**24

Milliseconds = Annotated[float, Meta(ge=0, le=1e18)]
Length = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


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
