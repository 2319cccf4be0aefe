"""Stored events whose parent is unknown, kept until it is found."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

import msgspec

from indexer.events.model import Stored, Tier
from indexer.kernel import BlockTable
from indexer.kernel.packed import hashes_in, pack_hashes

MAX_ORPHAN_BYTES = 8 << 20
_EVENT_OVERHEAD_BYTES = 500


def _size_of(event: Stored) -> int:
    texts = (event.extra_keys, event.lora_name, event.cache_salt, event.kind)
    arrays = len(event.tokens) + len(event.wire_hashes) + 8 * len(event.hashes)
    return arrays + len(msgspec.msgpack.encode(texts)) + _EVENT_OVERHEAD_BYTES


class Orphans:
    """Owns the stored events that wait for their parent, within a limit in bytes."""

    def __init__(self) -> None:
        self.by_parent: OrderedDict[int, list[tuple[Stored, Tier]]] = OrderedDict()
        self._alive = {tier: BlockTable() for tier in Tier}  # not yet removed by the engine
        self._bytes = 0

    def keep(self, event: Stored, parent: int, tier: Tier) -> None:
        self.by_parent.setdefault(parent, []).append((event, tier))
        self._alive[tier].add(event.hashes, event.hashes)
        self._bytes += _size_of(event)
        while self._bytes > MAX_ORPHAN_BYTES:
            self.take(next(iter(self.by_parent)))

    def remove(self, hashes: bytes, tier: Tier) -> None:
        self._alive[tier].remove(hashes)

    def take(self, parent: int) -> list[tuple[Stored, Tier, bytes]]:
        """Give up a parent's events, each with those of its hashes that the engine still has."""
        taken = []
        for event, tier in self.by_parent.pop(parent, ()):
            alive, _, _ = self._alive[tier].lookup(event.hashes)
            self._alive[tier].remove(alive)
            self._bytes -= _size_of(event)
            taken.append((event, tier, alive))
        return taken

    def parents_among(self, hashes: bytes) -> list[int]:
        return [name for name in hashes_in(hashes) if name in self.by_parent]

    def is_head(self, parent: int) -> bool:
        """Whether the chain of orphans starts here, rather than under another orphan."""
        return self._alive[Tier.GPU].get(parent) is None

    def newest_heads(self, most: int) -> Iterator[tuple[int, Stored]]:
        heads = list(islice(filter(self.is_head, reversed(self.by_parent)), most))
        for parent in heads:
            if events := self.by_parent.get(parent):
                yield parent, events[-1][0]


def keys_of_survivors(event: Stored, keys: bytes, alive: bytes) -> bytes:
    if alive == event.hashes:
        return keys
    key_of = dict(zip(hashes_in(event.hashes), hashes_in(keys), strict=True))
    return pack_hashes(key_of[name] for name in hashes_in(alive))
