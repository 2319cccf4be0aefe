"""What a shared pool is believed to hold. It announces no evictions, so every belief expires."""

import math
from collections import OrderedDict
from itertools import takewhile
from typing import NamedTuple

import msgspec

from indexer.events.model import Shape, Stored
from indexer.kernel.packed import hashes_in
from indexer.keys.prompt import Prompt
from indexer.pools.layout import PoolLayout

MAX_REMEMBERED_HASHES = 1_000_000
MAX_CLAIMS = 200_000
PRESENT_SECONDS = 5.0
ABSENT_SECONDS = 1.0
_FULL_HASH_BYTES = 32
_MAX_BLOCKS_PER_PROMPT = 8192  # each costs a microsecond or two of the event loop


class Chunk(NamedTuple):
    group: int
    name: str


class Pool:
    """Owns what is known of one shared pool: the engines' full hashes, and the master's answers."""

    def __init__(self, layout: PoolLayout) -> None:
        self.layout = layout
        self.shape: Shape | None = None
        self.saw_short_hashes = False
        self._full_hashes: OrderedDict[int, bytes] = OrderedDict()  # these outlive GPU eviction
        self._claims: OrderedDict[Chunk, tuple[bool, float]] = OrderedDict()
        # The last prompt's chunks are kept, because each request asks for them twice.
        self._last_asked: tuple[Prompt, list[list[Chunk]]] | None = None

    def learn(self, event: Stored, keys: bytes) -> None:
        self._last_asked = None
        hashes = msgspec.msgpack.decode(event.wire_hashes) if event.wire_hashes else []
        full = [_as_full_hash(item) for item in hashes]
        self.saw_short_hashes = None in full
        self.shape = Shape(event.block_size, event.lookahead)
        for key, digest in zip(hashes_in(keys), full, strict=False):
            if digest:
                self._full_hashes[key] = digest
                self._full_hashes.move_to_end(key)
        while len(self._full_hashes) > MAX_REMEMBERED_HASHES:
            self._full_hashes.popitem(last=False)

    def chunks_of(self, prompt: Prompt) -> list[list[Chunk]]:
        """Each group's chunks, as far as the engine's hashes for the prompt are known."""
        if self.shape is None:
            return []
        if self._last_asked is None or self._last_asked[0] is not prompt:
            self._last_asked = prompt, self._name_chunks(prompt, self.shape)
        return self._last_asked[1]

    def _name_chunks(self, prompt: Prompt, shape: Shape) -> list[list[Chunk]]:
        keys = hashes_in(prompt.keys(shape))[:_MAX_BLOCKS_PER_PROMPT]
        hashes = [x for x in takewhile(bool, map(self._full_hashes.get, keys)) if x]
        # A prefix that never leaves the GPU is announced only once, so use must keep it too.
        for key in keys[: len(hashes)]:
            self._full_hashes.move_to_end(key)
        return [
            [
                Chunk(number, self.layout.chunk_name(hashes[end - span : end]))
                for end in (range(span, len(hashes) + 1, span) if span else ())
            ]
            for number, span in enumerate(self._spans(shape))
        ]

    def holds(self, chunk: Chunk, now: float) -> bool | None:
        """None if the master has not been asked lately."""
        present, expires_at = self._claims.get(chunk, (False, 0.0))
        return present if now < expires_at else None

    def record(self, chunk: Chunk, present: bool, now: float) -> None:
        self._claims[chunk] = (present, now + (PRESENT_SECONDS if present else ABSENT_SECONDS))
        self._claims.move_to_end(chunk)
        if len(self._claims) > MAX_CLAIMS:
            self._claims.popitem(last=False)

    def tokens(self, prompt: Prompt, now: float) -> int:
        """The longest boundary on which every group agrees."""
        by_group = self.chunks_of(prompt)
        if self.shape is None or not all(by_group):
            return 0
        spans = self._spans(self.shape)
        blocks = min(len(chunks) * span for chunks, span in zip(by_group, spans, strict=True))
        states = []
        for group, chunks, span in zip(self.layout.groups, by_group, spans, strict=True):
            if group.kind == "mamba":
                states.append((chunks, span))
            else:
                unbroken = takewhile(lambda chunk: self.holds(chunk, now), chunks)
                blocks = min(blocks, span * len(list(unbroken)))
        step = math.lcm(*spans)
        for end in range(blocks - blocks % step, 0, -step):
            if all(self.holds(chunks[end // span - 1], now) for chunks, span in states):
                return min(end * self.shape.block_size, prompt.reusable)
        return 0

    def _spans(self, shape: Shape) -> list[int]:
        return [self.layout.hashes_per_chunk(g, shape.block_size) for g in self.layout.groups]


def _as_full_hash(item: object) -> bytes | None:
    if isinstance(item, str):  # pushed as JSON
        try:
            item = bytes.fromhex(item)
        except ValueError:
            return None
    return item if isinstance(item, bytes) and len(item) == _FULL_HASH_BYTES else None
