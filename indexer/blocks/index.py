"""Every rank's blocks, within one limit, and the walk that scores them all at once."""

import sys
from collections.abc import Iterable, Sequence

from indexer.blocks.rank import EngineTraits, RankIndex
from indexer.blocks.tables import NO_MATCH, Match, RadixTables
from indexer.events.model import Event, Outcome, Tier
from indexer.keys.prompt import Prompt

BYTES_PER_BLOCK = 100
"""What to budget for a block, with room for the extra table of salted and of hybrid ones."""


class Index:
    """Owns every rank's index, and keeps their blocks within one limit."""

    def __init__(self, max_blocks: int = sys.maxsize) -> None:
        self.max_blocks = max_blocks
        self.radix_tables = RadixTables()
        self.ranks: dict[int, RankIndex] = {}
        self.blocks = 0
        self.shed_blocks = 0
        self.shed_at: dict[int, float] = {}
        self.layout = 0  # rises when any rank comes, goes, or changes its block size or groups
        self._counted: dict[int, int] = {}
        self._unused_ids: list[int] = []

    def add_rank(self, traits: EngineTraits | None = None) -> RankIndex:
        id = self._unused_ids.pop() if self._unused_ids else len(self.ranks)
        rank = RankIndex(self.radix_tables, id, traits or EngineTraits(), self.note_relayout)
        self.ranks[id] = rank
        self._counted[id] = 0
        self.note_relayout()
        return rank

    def remove_rank(self, rank: RankIndex) -> None:
        rank.close()
        del self.ranks[rank.id]
        self.blocks -= self._counted.pop(rank.id)
        self.shed_at.pop(rank.id, None)
        self._unused_ids.append(rank.id)
        self.note_relayout()

    def note_relayout(self) -> None:
        self.layout += 1

    def apply(self, rank: RankIndex, events: Sequence[Event], now: float) -> Outcome:
        entries = self.radix_tables.radix.entries
        outcome = rank.apply(events, now)
        # Freeing keeps ahead of storing, so that a flood cannot pile up dropped tables.
        self.radix_tables.sweep(2 * (self.radix_tables.radix.entries - entries))
        self.recount(rank, now)
        return outcome

    def recount(self, rank: RankIndex, now: float) -> None:
        """Call after a rank has changed."""
        self._count(rank)
        self._keep_within_limit(now)

    def expire(self, now: float) -> None:
        for rank in self.ranks.values():
            rank.expire(now)
            self._count(rank)
        self._keep_within_limit(now)

    def _keep_within_limit(self, now: float) -> None:
        while self.blocks > self.max_blocks:
            self._shed(now)

    def _count(self, rank: RankIndex) -> None:
        entries = rank.entries
        self.blocks += entries - self._counted[rank.id]
        self._counted[rank.id] = entries

    def _shed(self, now: float) -> None:
        """Drop the largest rank's slowest tier, so that one flood cannot push others out.

        A whole tier goes: blocks picked at random would break every chain in it anyway.
        """
        rank = self.ranks[max(self._counted, key=self._counted.__getitem__)]
        before = self.blocks
        slowest = max(
            (tier for tier, held in rank.main_group.tiers.items() if held), default=Tier.GPU
        )
        if slowest is Tier.GPU:
            rank.reset()
            rank.start_healing()
        else:
            rank.clear_tier(slowest)
        self._count(rank)
        self.shed_blocks += before - self.blocks
        self.shed_at[rank.id] = now


class Matcher:
    """Scores prompts against some ranks. Make a new one when `Index.layout` has changed."""

    def __init__(self, index: Index, ranks: Iterable[RankIndex]) -> None:
        ranks = list(ranks)
        self._walk = index.radix_tables.radix.walk
        self._hybrids = [rank for rank in ranks if rank.groups.side]
        self.shapes = sorted({rank.shape for rank in ranks})
        self._ids = {shape: {r.id for r in ranks if r.shape == shape} for shape in self.shapes}

    def match(self, prompt: Prompt) -> dict[int, Match]:
        """By rank id. Ranks that hold nothing may be absent, and other ranks present."""
        matches: dict[int, Match] = {}
        for shape in self.shapes:
            size = shape.block_size
            found = self._walk(prompt.keys(shape), prompt.reusable // size, size)
            if len(self.shapes) == 1:
                matches = found
            else:  # a rank may have predictions from before its block size was learnt
                matches.update({id: found[id] for id in self._ids[shape].intersection(found)})
        for rank in self._hybrids:
            if rank.id in matches or rank.groups.main_is_stand_in:
                matches[rank.id] = rank.refine(prompt, matches.get(rank.id, NO_MATCH))
        return matches
