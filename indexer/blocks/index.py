"""Every rank's blocks, within one limit, and the walk that scores them all at once."""

import sys
from collections.abc import Collection, Iterable, Sequence

from indexer.blocks.rank import EngineTraits, RankIndex
from indexer.blocks.tables import ANY_TIER, NO_MATCH, Match, RadixTables
from indexer.events.model import Event, Outcome, Tier
from indexer.kernel.packed import pack_hashes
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
        self.layout = 0  # rises when any rank comes, goes, or changes its blocks, groups or tiers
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

    def holders_of(self, key: int) -> Collection[int]:
        """The ids of the ranks whose events show this one block, in any tier."""
        found = self.radix_tables.radix.walk(pack_hashes([key]), 1, 1)
        return [id for id, match in found.items() if match[ANY_TIER]]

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
        self._paused = [rank.id for rank in ranks if rank.traits.is_paused]
        self._speculators = [(rank.id, rank.lost_tokens) for rank in ranks if rank.lost_tokens]
        self._offloaders = [
            (rank, rank.shape.block_size)
            for rank in ranks
            if len(rank.main_group.tiers) > 1
            and not (rank.groups.side or rank.lost_tokens or rank.shape.lookahead)
        ]
        self.shapes = sorted({rank.shape for rank in ranks})
        self._ids = {shape: {r.id for r in ranks if r.shape == shape} for shape in self.shapes}
        self._pool_of = {rank.id: rank.traits.pool for rank in ranks if rank.traits.pool}
        self._pools = set(self._pool_of.values())
        self.must_ask = bool(self._pools)
        """Whether a prompt needs `ask` before it is scored."""

    async def ask(self, prompt: Prompt) -> None:
        """Ask the ranks' shared pools about the prompt, and wait briefly for their answers."""
        for pool in self._pools:
            await pool.confirm(prompt)

    def pooled(self, prompt: Prompt, now: float) -> dict[int, int]:
        """By rank id, the tokens that it could load from its pool. Ranks without one are absent."""
        if not self._pools:
            return {}
        tokens = {pool: pool.tokens(prompt, now) for pool in self._pools}
        return {id: tokens[pool] for id, pool in self._pool_of.items()}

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
        if 0 < prompt.reusable < prompt.length:  # Other questions ask what is held, not what hits.
            for id, lost in self._speculators:
                if id in matches:
                    gpu, cpu, disk, expected = (max(0, tokens - lost) for tokens in matches[id])
                    matches[id] = gpu, cpu, disk, expected
            for rank, size in self._offloaders:
                if not prompt.length % size and prompt.keys(rank.shape):
                    held = matches.get(rank.id, NO_MATCH)
                    matches[rank.id] = rank.with_offloaded_end(prompt, held)
        for rank in self._hybrids:
            if rank.id in matches or rank.groups.main_is_stand_in:
                held = matches.get(rank.id, NO_MATCH)
                matches[rank.id] = rank.groups.refine(prompt, rank.shape, held)
        for id in self._paused:
            matches.pop(id, None)
        return matches
