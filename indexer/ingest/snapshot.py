"""One rank's index as bytes, as in docs/stored-formats.md. Every release must read it."""

import struct
import time
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from indexer.blocks.groups import MAX_GROUPS, SideGroup
from indexer.blocks.rank import RankIndex
from indexer.events.decode import DECODE_ERRORS
from indexer.events.model import MAX_LOOKAHEAD, Shape, Tier
from indexer.ingest.stream import Stream
from indexer.kernel import RECORD_BYTES, BlockTable, xxh3

MAGIC = b"KVROUTER"
VERSION = 1
_PREAMBLE = struct.Struct("<8sI")
_FRAME = struct.Struct("<IQ")  # the payload's length and checksum
_RECORDS_PER_FRAME = 16_384  # a few milliseconds to load

_Size = Annotated[int, Meta(ge=1, lt=2**31)]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class BadSnapshot(ValueError):
    pass


class _Group(Struct):
    group: _Count
    block_size: _Size
    needed: Annotated[int, Meta(ge=0, lt=2**62)]


class _Table(Struct):
    side_group: int | None
    tier: Tier
    records: Annotated[int, Meta(ge=0, lt=2**32)]


class Header(Struct):
    last_seq: int | None
    fingerprint: int
    epoch: str | None
    position: tuple[int, int]
    """The caller's bookmark, and a 0."""
    engine_started_at: float | None
    block_size: _Size | None
    lookahead: Annotated[int, Meta(ge=0, le=MAX_LOOKAHEAD)]
    main_group: int | None = msgspec.field(name="spine_group")
    side_groups: Annotated[list[_Group], Meta(max_length=MAX_GROUPS)]
    tables: list[_Table]
    store_only_seconds: Annotated[float, Meta(ge=0)] | None = None
    clear_drops_every_tier: bool = False


def capture(stream: Stream, engine_started_at: float | None, bookmark: int = 0) -> Iterator[bytes]:
    """Copy the rank as it is now. The chunks are framed as they are drawn, later.

    `bookmark` is the caller's own, and comes back as `Snapshot.bookmark`.
    """
    rank = stream.rank
    since = rank.store_only_since
    tables: list[tuple[int | None, Tier, BlockTable]] = [
        (number, tier, table)
        for number, group in rank.groups.side.items()
        for tier, table in group.tiers.items()
    ]
    tables += [(None, tier, table) for tier, table in rank.main_group.tiers.items()]
    header = Header(
        stream.last_seq,
        stream.fingerprint,
        stream.epoch,
        (bookmark, 0),
        engine_started_at,
        rank.learnt_shape.block_size if rank.learnt_shape else None,
        rank.shape.lookahead,
        rank.groups.main,
        [_Group(number, g.block_size, g.needed) for number, g in rank.groups.side.items()],
        [_Table(number, tier, len(table)) for number, tier, table in tables],
        None if since is None else max(0.0, time.monotonic() - since),
        rank.traits.clear_drops_every_tier,
    )
    return _frames(header, [piece for _, _, table in tables for piece in table.export()])


def _frames(header: Header, pieces: list[bytes]) -> Iterator[bytes]:
    step = _RECORDS_PER_FRAME * RECORD_BYTES
    payloads = (piece[at : at + step] for piece in pieces for at in range(0, len(piece), step))
    encoded = msgspec.json.encode(header)
    checksum = xxh3(encoded)
    yield _PREAMBLE.pack(MAGIC, VERSION) + _FRAME.pack(len(encoded), checksum) + encoded
    for payload in payloads:
        checksum = xxh3(payload, checksum)  # chained, so frames cannot be swapped
        yield _FRAME.pack(len(payload), checksum) + payload


class SnapshotReader:
    """Checks a snapshot piece by piece. Nothing is loaded until all of it has proved whole."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._has_preamble = False
        self._checksum = 0
        self._payloads: list[bytes] = []

    def feed(self, chunk: bytes) -> None:
        pending = self._pending
        pending += chunk
        if not self._has_preamble:
            if len(pending) < _PREAMBLE.size:
                return
            magic, version = _PREAMBLE.unpack_from(pending)
            if magic != MAGIC:
                raise BadSnapshot("it is not a kvrouter snapshot")
            if version != VERSION:
                raise BadSnapshot(f"its format is version {version}; this release reads {VERSION}")
            del pending[: _PREAMBLE.size]
            self._has_preamble = True
        while len(pending) >= _FRAME.size:
            size, checksum = _FRAME.unpack_from(pending)
            if len(pending) < _FRAME.size + size:
                return
            payload = bytes(pending[_FRAME.size : _FRAME.size + size])
            del pending[: _FRAME.size + size]
            self._checksum = xxh3(payload, self._checksum)
            if self._checksum != checksum:
                raise BadSnapshot(f"frame {len(self._payloads)} fails its checksum")
            self._payloads.append(payload)

    def finish(self) -> "Snapshot":
        if self._pending or not self._payloads:
            raise BadSnapshot("it is cut short")
        try:
            header = msgspec.json.decode(self._payloads[0], type=Header)
        except DECODE_ERRORS as error:
            raise BadSnapshot(f"its header is malformed: {error}") from None
        if not 0 <= (header.last_seq or 0) < 2**64:
            raise BadSnapshot("its sequence number is out of range")
        return Snapshot(header, _frames_by_table(header, self._payloads[1:]))


def _frames_by_table(header: Header, frames: Sequence[bytes]) -> list[list[bytes]]:
    groups = {None, *(group.group for group in header.side_groups)}
    remaining = iter(frames)
    by_table = []
    for table in header.tables:
        if table.side_group not in groups:
            raise BadSnapshot("a table belongs to no group")
        missing = table.records * RECORD_BYTES
        own = []
        while missing:
            frame = next(remaining, None)
            if frame is None or len(frame) > missing or len(frame) % RECORD_BYTES:
                raise BadSnapshot("it is cut short")
            missing -= len(frame)
            own.append(frame)
        by_table.append(own)
    if next(remaining, None) is not None:
        raise BadSnapshot("it has more records than its header counts")
    return by_table


class Snapshot:
    """Holds a snapshot that has passed its checks, until it is loaded into a rank."""

    def __init__(self, header: Header, frames: list[list[bytes]]) -> None:
        self.header = header
        self.bookmark = header.position[0]
        self.is_loaded = False
        self._frames = frames

    def load_into(self, stream: Stream) -> Iterator[None]:
        """Yields between short steps. No event may be applied to the stream meanwhile.

        An abandoned load leaves the rank empty. One whose rank is dropped or shed ends early.
        """
        rank = stream.rank
        rank.reset()
        main_group = rank.main_group
        is_whole = False
        try:
            for _ in self._load_tables(rank):
                tables = dict(main_group.tiers)
                yield
                if main_group.closed or tables != main_group.tiers:
                    return
            is_whole = True
        finally:
            if not is_whole and not main_group.closed:
                rank.reset()
                rank.start_healing()
        header = self.header
        now = time.monotonic()
        stream.last_seq = stream.last_live_seq = header.last_seq
        stream.fingerprint = header.fingerprint
        stream.epoch = header.epoch
        stream.inherited_at = now
        if header.store_only_seconds is not None:
            rank.store_only_since = now - header.store_only_seconds
        rank.traits.clear_drops_every_tier |= header.clear_drops_every_tier
        rank.start_healing()
        stream.recount(now)
        self.is_loaded = True

    def _load_tables(self, rank: RankIndex) -> Iterator[None]:
        header = self.header
        rank.groups.main = header.main_group
        rank.groups.side = {g.group: SideGroup(g.block_size, g.needed) for g in header.side_groups}
        rank.relayout(Shape(header.block_size, header.lookahead) if header.block_size else None)
        for tier in {entry.tier for entry in header.tables if entry.side_group is None}:
            rank.open_tier(tier)
        for entry, frames in zip(header.tables, self._frames, strict=True):
            if entry.side_group is None:
                table = rank.main_group.tiers[entry.tier]
            else:
                table = rank.groups.side[entry.side_group].table(entry.tier)
            table.reserve(entry.records)
            for frame in frames:
                table.load(frame)
                yield
