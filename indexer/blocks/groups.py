"""Cache groups of hybrid models, and the rule by which each allows a hit.

One full-attention group, the main group, gives blocks their positions and keys. Side groups list
only some blocks, so they are kept by engine hash and reached through the main group's hashes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from indexer.blocks.tables import EXPECTED, Match
from indexer.events.model import Shape, Stored, Tier
from indexer.kernel import BlockTable, last_covered
from indexer.kernel.packed import HASH_BYTES, pack_hashes
from indexer.keys.prompt import Prompt

MAX_GROUPS = 256
_FULL_ATTENTION = frozenset([None, "full_attention", "mla_attention", "sink_full_attention"])
_NO_PREFIX_CACHE = frozenset(["cross_attention", "encoder_only_attention"])
_EVERY_BLOCK = 2**40


@dataclass(slots=True)
class SideGroup:
    block_size: int
    needed: int
    """How many of a prefix's last blocks the group must hold for a hit."""
    tiers: dict[Tier, BlockTable] = field(default_factory=dict)

    def table(self, tier: Tier) -> BlockTable:
        if tier not in self.tiers:
            self.tiers[tier] = BlockTable()
        return self.tiers[tier]

    def store(self, event: Stored, tier: Tier, counted: bool) -> None:
        previous = (pack_hashes([event.parent or 0]) + event.hashes)[:-HASH_BYTES]
        self.table(tier).add(event.hashes, previous, 0, counted)


def is_full_attention(event: Stored) -> bool:
    return event.kind in _FULL_ATTENTION and not event.window_tokens


def _blocks_needed(event: Stored) -> int:
    if event.kind in _NO_PREFIX_CACHE:
        return 0
    if event.kind == "mamba":
        return 1
    if event.window_tokens:
        return max(1, -(-(event.window_tokens - 1) // event.block_size))
    return _EVERY_BLOCK  # an unknown kind gets the rule that cannot claim too much


class CacheGroups:
    """Owns a rank's side groups, and cuts a hit down to what they all allow."""

    def __init__(self) -> None:
        self.main: int | None = None
        self.side: dict[int, SideGroup] = {}
        self.names = BlockTable()

    @property
    def blocks(self) -> int:
        return sum(len(table) for group in self.side.values() for table in group.tiers.values())

    @property
    def main_is_stand_in(self) -> bool:
        """Whether the keys come from a windowed group, as in a model with no full attention."""
        return self.main in self.side

    def offer_stand_in(self, event: Stored) -> None:
        """Take keys from this side group if no group gives them, unless it would allow any hit."""
        if self.main is None and event.dense and self.side[event.group].needed:
            self.main = event.group

    def add_side(self, event: Stored) -> None:
        self.side[event.group] = SideGroup(event.block_size, _blocks_needed(event))

    def rebuild_names(self, main_tables: Iterable[BlockTable]) -> None:
        """Map keys back to engine hashes, by which the side groups are consulted."""
        self.names = BlockTable()
        if self.side:
            for table in main_tables:
                table.report_names_to(self.names)

    def clear(self, tier: Tier) -> None:
        for group in self.side.values():
            group.tiers.pop(tier, None)

    def refine(self, prompt: Prompt, shape: Shape, found: Match) -> Match:
        """Cut a walk's answer down to what every cache group allows."""
        size = shape.block_size
        keys = prompt.keys(shape)
        limits = [prompt.reusable] * len(Tier) if self.main_is_stand_in else found
        gpu, cpu, disk = (size * self.hit_blocks(keys, limits[t] // size, size, t) for t in Tier)
        return gpu, cpu, disk, max(gpu, found[EXPECTED] if found[EXPECTED] > found[0] else 0)

    def hit_blocks(self, keys: bytes, blocks: int, block_size: int, slowest: Tier) -> int:
        """The longest prefix of at most `blocks` that satisfies every side group."""
        settled = -1
        while blocks and blocks != settled:
            settled = blocks
            for group in self.side.values():
                tables = [table for tier, table in group.tiers.items() if tier <= slowest]
                blocks = last_covered(
                    keys, blocks, block_size, self.names, tables, group.block_size, group.needed
                )
        return blocks
