"""Blocks that a rank should hold because a request was sent there."""

from bisect import bisect_left
from collections import OrderedDict

from msgspec import Struct

from indexer.blocks.tables import RadixTables
from indexer.kernel.packed import HASH_BYTES, hashes_in

MAX_PREDICTED_BLOCKS = 500_000
_FEW_BLOCKS = 64


class _Stretch(Struct, eq=False):
    """Keys that are in the table for as long as a claim or a later stretch uses them."""

    keys: bytes
    before: "_Stretch | None"
    users: int = 1


class Claim(Struct, eq=False):
    """One prompt's predicted blocks, shared by the requests that sent that prompt."""

    keys: bytes
    expires_at: float
    requests: int = 0
    last_stretch: _Stretch | None = None


class Predictions:
    """Owns a rank's claims, each named by its last key. When there are too many, the oldest go."""

    def __init__(self, radix_tables: RadixTables, owner: int) -> None:
        self._radix_tables, self._owner = radix_tables, owner
        self._table = radix_tables.open(owner, None)
        self._brief: OrderedDict[int, Claim] = OrderedDict()
        self._lasting: OrderedDict[int, Claim] = OrderedDict()
        self._claimed_blocks = 0

    def add(
        self, keys: bytes, expires_at: float, *, lasting: bool, most_blocks: int
    ) -> Claim | None:
        """A lasting claim is one that no event will confirm."""
        if not keys:
            return None
        name = hashes_in(keys)[-1]
        claims = self._lasting if lasting else self._brief
        known = self._brief.get(name) or self._lasting.get(name)
        claim = known or Claim(keys, expires_at)
        if name in claims and claim.keys == keys:  # A retry or a sibling only renews it.
            claims.move_to_end(name)
        else:
            if known:
                self.withdraw(name)
            claim.last_stretch = self._enter(keys)
            self._claimed_blocks += len(keys) // HASH_BYTES
        claim.keys = keys
        claim.expires_at = expires_at
        claim.requests += 1
        claims[name] = claim
        while len(self._table) > most_blocks or self._claimed_blocks > MAX_PREDICTED_BLOCKS:
            self.withdraw(next(iter(self._lasting or self._brief)))
        return claim

    def release(self, claim: Claim) -> None:
        """One of the claim's requests failed. The claim goes when all of them have."""
        claim.requests -= 1
        name = hashes_in(claim.keys)[-1]
        if not claim.requests and claim in (self._brief.get(name), self._lasting.get(name)):
            self.withdraw(name)

    def withdraw(self, name: int) -> None:
        claim = self._brief.pop(name, None) or self._lasting.pop(name, None)
        if claim:
            self._leave(claim)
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

    def drop_lasting(self) -> None:
        for name in list(self._lasting):
            self.withdraw(name)

    def clear(self) -> None:
        self.close()
        self._table = self._radix_tables.open(self._owner, None)

    def close(self) -> None:
        self._radix_tables.close(self._table)
        self._brief.clear()
        self._lasting.clear()
        self._claimed_blocks = 0

    def _enter(self, keys: bytes) -> _Stretch:
        """A conversation's turn adds only the keys beyond those of the turn before."""
        before = None
        if len(keys) > _FEW_BLOCKS * HASH_BYTES:
            blocks = hashes_in(keys)
            held = bisect_left(blocks, True, key=lambda key: self._table.get(key) is None)
            name = blocks[max(0, held - 1)]
            earlier = self._lasting.get(name) or self._brief.get(name)
            if earlier and earlier.last_stretch and keys.startswith(earlier.keys):
                keys = keys[len(earlier.keys) :]
                before = earlier.last_stretch
                before.users += 1
        self._table.add(keys, keys)
        return _Stretch(keys, before)

    def _leave(self, claim: Claim) -> None:
        stretch = claim.last_stretch
        claim.last_stretch = None
        while stretch:
            stretch.users -= 1
            if stretch.users:
                break
            self._table.remove(stretch.keys)
            stretch = stretch.before
