"""Blocks that a rank should hold because a request was sent there."""

from collections import OrderedDict
from typing import NamedTuple

from indexer.blocks.tables import RadixTables
from indexer.kernel.packed import HASH_BYTES, hashes_in

MAX_PREDICTED_BLOCKS = 500_000


class _Claim(NamedTuple):
    keys: bytes
    expires_at: float


class Predictions:
    """A claim goes by its last key. The oldest go first when there are too many."""

    def __init__(self, radix_tables: RadixTables, owner: int) -> None:
        self._radix_tables, self._owner = radix_tables, owner
        self._table = radix_tables.open(owner, None)
        self._brief: OrderedDict[int, _Claim] = OrderedDict()
        self._lasting: OrderedDict[int, _Claim] = OrderedDict()
        self._claimed_blocks = 0

    def add(self, keys: bytes, expires_at: float, *, lasting: bool, most_blocks: int) -> None:
        """A lasting claim is one that no event will confirm."""
        if not keys:
            return
        name, claims = hashes_in(keys)[-1], self._lasting if lasting else self._brief
        if name in claims and claims[name].keys == keys:  # a retry or a sibling only renews it
            claims.move_to_end(name)
        else:
            self.withdraw(name)
            self._table.add(keys, keys)
            self._claimed_blocks += len(keys) // HASH_BYTES
        claims[name] = _Claim(keys, expires_at)
        while len(self._table) > most_blocks or self._claimed_blocks > MAX_PREDICTED_BLOCKS:
            self.withdraw(next(iter(self._lasting or self._brief)))

    def withdraw(self, name: int) -> None:
        claim = self._brief.pop(name, None) or self._lasting.pop(name, None)
        if claim:
            self._table.remove(claim.keys)
            self._claimed_blocks -= len(claim.keys) // HASH_BYTES

    def confirm(self, stored_keys: bytes) -> None:
        """From here on events speak for these blocks, evictions included."""
        for claims in (self._brief, self._lasting):
            for name in claims.keys() & hashes_in(stored_keys) if claims else ():
                self.withdraw(name)

    def expire(self, now: float) -> None:
        for claims in (self._brief, self._lasting):
            while claims and claims[name := next(iter(claims))].expires_at <= now:
                self.withdraw(name)

    def clear(self) -> None:
        self.close()
        self._table = self._radix_tables.open(self._owner, None)

    def close(self) -> None:
        self._radix_tables.close(self._table)
        self._brief.clear()
        self._lasting.clear()
        self._claimed_blocks = 0
