"""The blocks of a rank's main cache group, by tier: its part of the radix."""

from collections.abc import Iterator

from indexer.blocks.tables import RadixTables
from indexer.events.model import GPU, Tier
from indexer.kernel import BlockTable
from indexer.keys.identity import ROOT, Parent

_EVICTED_PER_GENERATION = 32_768
_EARLY_BLOCKS = 131_072


class MainGroup:
    """Owns a rank's tables from engine hash to key: one a tier, and the lately evicted."""

    def __init__(self, radix_tables: RadixTables, owner: int) -> None:
        self._radix_tables = radix_tables
        self._owner = owner
        self.tiers = {GPU: radix_tables.open(owner, GPU)}
        self._evicted: list[BlockTable] = []  # the newer generation first
        self._early: BlockTable | None = None  # CPU blocks whose content no event has told yet
        self.closed = False

    @property
    def blocks(self) -> int:
        return sum(map(len, self.tiers.values()))

    def open(self, tier: Tier) -> None:
        """Start a tier empty, whether or not it held anything."""
        if tier is Tier.CPU:
            self._early = None
        if tier in self.tiers:
            self._radix_tables.close(self.tiers[tier])
        self.tiers[tier] = self._radix_tables.open(self._owner, tier)

    def close(self) -> None:
        self.closed = True
        for table in (*self.tiers.values(), *self._evicted):
            self._radix_tables.close(table)

    def remember_evicted(self, hashes: bytes) -> None:
        """Keep the keys of blocks about to leave the GPU: their offload may be announced later."""
        found, keys, _ = self.tiers[GPU].lookup(hashes)
        if not self._evicted or len(self._evicted[0]) > _EVICTED_PER_GENERATION:
            if len(self._evicted) == 2:
                self._radix_tables.close(self._evicted.pop())
            self._evicted.insert(0, self._radix_tables.open_hidden(self._owner))
        self._evicted[0].add(found, keys)

    def remember_early(self, hashes: bytes) -> None:
        """A block pulled from a peer enters the CPU tier, by its hash alone, before the GPU."""
        if self._early is None or len(self._early) > _EARLY_BLOCKS:
            self._early = BlockTable()
        self._early.add(hashes, hashes, 0, False)

    def forget_early(self, hashes: bytes) -> None:
        if self._early:
            self._early.remove(hashes)

    def place_early(self, stored_hashes: bytes) -> None:
        """The GPU has just stored these blocks, so those that came early have keys now."""
        if self._early and (found := self._early.lookup(stored_hashes)[0]):
            self._early.remove(found)
            hashes, keys, _ = self.tiers[GPU].lookup(found)
            self.tiers[Tier.CPU].add(hashes, keys, 0, False)

    def parent(self, name: int | None) -> Parent | None:
        if name is None:
            return ROOT
        for table in (*self.tiers.values(), *self._evicted):
            key = table.get(name)
            if key is not None:
                return Parent(key, self._radix_tables.radix.salt_of(key))
        return None

    def resolve(self, hashes: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Those of the hashes that are known in any tier, with their keys."""
        for table in (*self.tiers.values(), *self._evicted):
            found, keys, hashes = table.lookup(hashes)
            if found:
                yield found, keys
            if not hashes:
                return
