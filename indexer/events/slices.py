"""Cuts a large batch into slices, between which the event loop may run."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from indexer.events.model import Event, Removed, Stored
from indexer.kernel.packed import HASH_BYTES, TOKEN_BYTES, hashes_between, hashes_in

SLICE_BLOCKS = 16_384
_BLOCKS_PER_EVENT = 16  # An event costs about as much to apply as this many blocks.
_ARRAY_16, _ARRAY_32 = b"\xdc", b"\xdd"


def in_slices(events: Sequence[Event]) -> Iterator[list[Event]]:
    """Yield the events in order, with long ones in pieces. There is always at least one slice."""
    current: list[Event] = []
    blocks = 0
    for event in events:
        for piece in _pieces(event):
            if blocks >= SLICE_BLOCKS:
                yield current
                current, blocks = [], 0
            current.append(piece)
            blocks += _BLOCKS_PER_EVENT + len(getattr(piece, "hashes", b"")) // HASH_BYTES
    yield current


def _pieces(event: Event) -> Iterator[Event]:
    """Only the first piece counts as an event, so that the totals stay those of the wire."""
    if not isinstance(event, Stored | Removed) or len(event.hashes) <= SLICE_BLOCKS * HASH_BYTES:
        yield event
        return
    if isinstance(event, Stored) and event.tokens and not event.dense:
        yield event  # Nothing says which tokens belong to which block.
        return
    for start in range(0, len(event.hashes) // HASH_BYTES, SLICE_BLOCKS):
        hashes = hashes_between(event.hashes, start, start + SLICE_BLOCKS)
        count = 0 if start else event.count
        if isinstance(event, Removed):
            yield replace(event, hashes=hashes, count=count)
        else:
            yield _stored_piece(event, start, hashes, count)


def _stored_piece(event: Stored, start: int, hashes: bytes, count: int) -> Stored:
    stop = start + len(hashes) // HASH_BYTES
    step = event.block_size * TOKEN_BYTES
    return replace(
        event,
        hashes=hashes,
        parent=hashes_in(event.hashes)[start - 1] if start else event.parent,
        tokens=event.tokens[start * step : stop * step + event.lookahead * TOKEN_BYTES],
        extra_keys=event.extra_keys and event.extra_keys[start:stop],
        wire_hashes=_wire_between(event, start, stop),
        keys=event.keys and hashes_between(event.keys, start, stop),
        count=count,
    )


def _wire_between(event: Stored, start: int, stop: int) -> bytes:
    """Pools need digests, which all have one width. Hashes of mixed widths are left out."""
    wire = event.wire_hashes
    header = 3 if wire.startswith(_ARRAY_16) else 5
    width, rest = divmod(len(wire) - header, len(event.hashes) // HASH_BYTES)
    items = wire[header + start * width : header + stop * width]
    if rest or width < 1 or items[::width] != wire[header : header + 1] * (stop - start):
        return b""
    return _ARRAY_32 + (stop - start).to_bytes(4, "big") + items
