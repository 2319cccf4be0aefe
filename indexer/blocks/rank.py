"""What one data-parallel rank of one worker holds."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from indexer.blocks.eviction_age import EvictionAge
from indexer.blocks.groups import MAX_GROUPS, CacheGroups, is_full_attention
from indexer.blocks.healing import Healer
from indexer.blocks.main_group import MainGroup
from indexer.blocks.orphans import keys_of_survivors
from indexer.blocks.predictions import Predictions
from indexer.blocks.tables import Match, RadixTables
from indexer.events.model import GPU, Cleared, Event, Outcome, Removed, Shape, Stored, Tier, tier_of
from indexer.kernel.packed import HASH_BYTES, hashes_between
from indexer.keys.identity import key_event
from indexer.keys.prompt import Prompt

DEFAULT_SHAPE = Shape(16)
STORE_ONLY_SECONDS = 3600.0
_STORE_ONLY_MEDIUM = "cpu"  # in this spelling it comes from connectors that announce no removals
_RECENT_STORES = 128


class SharedPool(Protocol):
    """A store of blocks that several workers load from, and that must be asked what it holds."""

    error: str | None
    saw_short_hashes: bool

    def learn(self, event: Stored, keys: bytes) -> None: ...
    async def confirm(self, prompt: Prompt) -> None: ...
    def tokens(self, prompt: Prompt, now: float) -> int: ...


@dataclass(slots=True)
class EngineTraits:
    """What is known of an engine beyond its events. A worker's ranks share one."""

    block_size: int | None = None
    counts_copies: bool = True
    clear_drops_every_tier: bool = False
    recomputes_last_block: bool = False
    """Whether a hit loses its last block, whose state a speculating engine cannot reuse."""
    is_paused: bool = False
    """A paused engine may have cleared its cache without a word, so nothing matches on it."""
    pool: SharedPool | None = None
    """It speaks for the engine's store-only events."""
    has_private_salts: Callable[[], bool] = lambda: False
    """Whether a salted block must never be taken for a plain one, which anyone may ask about."""


class RankIndex:
    """Owns one rank's blocks in every tier and cache group, and applies its events to them."""

    def __init__(
        self,
        radix_tables: RadixTables,
        id: int,
        traits: EngineTraits,
        on_relayout: Callable[[], None],
    ) -> None:
        self.id = id
        self.traits = traits
        self._radix_tables = radix_tables
        self._on_relayout = on_relayout
        self.learnt_shape: Shape | None = None
        self.main_group = MainGroup(radix_tables, id)
        self.groups = CacheGroups()
        self.predictions = Predictions(radix_tables, id)
        self.eviction_age = EvictionAge()
        self.healer: Healer | None = None
        self.on_computed: Callable[[bytes, float], None] | None = None
        """Is told the keys of the blocks that the GPU has just stored, and the time."""
        self.applied = 0
        self.skipped: Counter[str] = Counter()
        self.revision = 0  # rises with every change
        self.store_only_since: float | None = None
        self.clears = 0  # rises whenever the GPU's cache is emptied
        self.expects_full_clear = False
        """Whether a clear that comes before the next store has emptied the offload tiers too."""
        # Each recent store is kept as its revision and its first key.
        self._recent_stores: deque[tuple[int, bytes]] = deque(maxlen=_RECENT_STORES)

    @property
    def shape(self) -> Shape:
        hinted = self.traits.block_size
        return self.learnt_shape or (Shape(hinted) if hinted else DEFAULT_SHAPE)

    @property
    def lost_tokens(self) -> int:
        """What a hit loses. An engine whose hashes look ahead has no need to drop a block."""
        shape = self.shape
        return shape.block_size if self.traits.recomputes_last_block and not shape.lookahead else 0

    @property
    def entries(self) -> int:
        """Everything that counts against the block limit."""
        side = self.groups.blocks if self.groups.side else 0
        return self.main_group.blocks + side + (self.healer.inferred_blocks if self.healer else 0)

    def apply(self, events: Sequence[Event], now: float) -> Outcome:
        self.revision += 1
        applied = 0
        skipped: dict[str, int] = {}
        for event in events:
            if isinstance(event, Stored):
                reason = self._store(event, now)
            elif isinstance(event, Removed):
                reason = self._remove(event, now)
            elif isinstance(event, Cleared):
                reason = None
                self._apply_clear()
            else:
                reason = event.reason
            if reason is None:
                applied += event.count
            else:
                skipped[reason] = skipped.get(reason, 0) + event.count
                self.skipped[reason] += event.count
        self.applied += applied
        return Outcome(applied, skipped)

    def longest_hit(self, prompt: Prompt) -> int:
        """The prompt's hit on the GPU if all of it is cached there."""
        size, lookahead = self.shape
        usable = min(prompt.reusable, prompt.length - lookahead)
        return max(0, usable // size * size - self.lost_tokens)

    def with_offloaded_end(self, prompt: Prompt, found: Match) -> Match:
        """vLLM's offload tiers, unlike its GPU cache, also serve the block that ends a prompt."""
        if self.traits.clear_drops_every_tier or self.store_only_since is not None:
            return found  # SGLang's host tier and LMCache keep to the GPU's rule.
        last_key = prompt.keys(self.shape)[-HASH_BYTES:]
        reach, before = list(found), prompt.length - self.shape.block_size
        for tier, table in self.main_group.tiers.items():
            if tier is not GPU and table.leading(last_key):
                for view in range(tier, len(Tier)):
                    reach[view] = prompt.length if found[view] == before else found[view]
        return reach[0], reach[1], reach[2], reach[3]

    def start_healing(self) -> Healer:
        """Start keeping routed prompts, because from now on events may have unknown parents."""
        self.healer = self.healer or Healer(self._radix_tables, self.id)
        return self.healer

    def stop_healing(self) -> None:
        if self.healer:
            self.healer.close()
            self.healer = None

    def disbelieve(self, prompt: Prompt, cached: int, claimed: int, revision: int) -> bool:
        """Drop the blocks claimed at `revision` past `cached`, which a reply shows to be gone.

        Return whether the index still had any, so that no event had told of their removal.
        """
        size = self.shape.block_size
        keys = hashes_between(prompt.keys(self.shape), cached // size, claimed // size)
        if not keys:
            return False
        # The request has recomputed these blocks. If their event is in, one copy is real.
        stores = self._recent_stores
        restored = any(at > revision and keys.startswith(first) for at, first in stores)
        history_too_short = len(stores) == _RECENT_STORES and stores[0][0] > revision
        was_wrong = False
        for tier, table in self.main_group.tiers.items():
            real_copies = 1 if restored or (history_too_short and tier is GPU) else 0
            was_wrong |= bool(table.cap_copies(keys, real_copies))
        if self.healer:
            self.healer.drop_inferred(keys)
        self.revision += 1
        return was_wrong

    def expire(self, now: float) -> None:
        self.predictions.expire(now)
        if self.healer:
            self.healer.expire(now)
        since = self.store_only_since
        if since is not None and now - since > STORE_ONLY_SECONDS:
            self.clear_tier(Tier.CPU)

    def open_tier(self, tier: Tier) -> None:
        if tier not in self.main_group.tiers:
            self._on_relayout()
        self.main_group.open(tier)
        self.groups.rebuild_names(self.main_group.tiers.values())

    def clear_tier(self, tier: Tier) -> None:
        self.revision += 1
        self.groups.clear(tier)
        self.open_tier(tier)
        if tier is GPU:
            self.clears += 1
            self.eviction_age = EvictionAge()
            self.stop_healing()
        elif tier is Tier.CPU:
            self.store_only_since = None

    def clear(self) -> None:
        """Empty every tier, and drop the predictions."""
        for tier in list(self.main_group.tiers):
            self.clear_tier(tier)
        self.predictions.clear()

    def reset(self) -> None:
        """Forget every block, and the layout too: a new engine process may have another."""
        self.revision += 1
        self.clears += 1
        self.main_group.close()
        self.main_group = MainGroup(self._radix_tables, self.id)
        self.groups = CacheGroups()
        self.eviction_age = EvictionAge()
        self.store_only_since = None
        self.stop_healing()
        self._on_relayout()

    def relayout(self, shape: Shape | None) -> None:
        self.learnt_shape = shape
        self.groups.rebuild_names(self.main_group.tiers.values())
        self._on_relayout()

    def close(self) -> None:
        self.main_group.close()
        self.predictions.close()
        self.stop_healing()

    def _apply_clear(self) -> None:
        # vLLM's offload tiers outlive a plain reset, but not a pause's. SGLang's outlive none.
        is_full = self.traits.clear_drops_every_tier or self.expects_full_clear
        for tier in list(self.main_group.tiers) if is_full else [GPU]:
            self.clear_tier(tier)
        # The brief predictions are of requests that the engine may have yet to run.
        self.predictions.drop_lasting()

    def _remove(self, event: Removed, now: float) -> str | None:
        tier = tier_of(event.medium)
        groups = self.groups
        if tier is None:
            return "unknown_medium"
        if event.group in groups.side:
            groups.side[event.group].table(tier).remove(event.hashes)
        if event.group != groups.main or tier not in self.main_group.tiers:
            return None
        table = self.main_group.tiers[tier]
        if tier is GPU:
            self.eviction_age.note_evicted(len(table), now)
            if len(self.main_group.tiers) > 1 or groups.main_is_stand_in:
                self.main_group.remember_evicted(event.hashes)
        elif tier is Tier.CPU:
            self.store_only_since = None
            self.main_group.forget_early(event.hashes)
        table.remove(event.hashes)
        if self.healer:
            self.healer.remove(event.hashes, tier)
        return None

    def _store(self, event: Stored, now: float) -> str | None:
        """Return why the event was skipped, if it was."""
        tier = tier_of(event.medium)
        groups = self.groups
        if tier is None:
            return "unknown_medium"
        if event.medium == _STORE_ONLY_MEDIUM and self.traits.pool:
            return None
        is_new_group = event.group != groups.main and event.group not in groups.side
        if is_new_group and (reason := self._add_group(event)):
            return reason
        if event.group in groups.side:
            groups.side[event.group].store(event, tier, self.traits.counts_copies)
            groups.offer_stand_in(event)
            if event.group != groups.main or not (event.dense or tier is not GPU):
                return None
        if tier is not GPU:
            self._note_offload_tier(event, tier, now)
            # Offload events lack tokens or salts, so what the GPU's events said comes first.
            if self._store_known(event, tier):
                return None
            lacks_salt = self.traits.has_private_salts() and not self._is_salt_known(event)
            if lacks_salt or not event.dense:
                if tier is Tier.CPU:
                    self.main_group.remember_early(event.hashes)
                return "unknown_block"
        return self._store_by_tokens(event, tier, now)

    def _add_group(self, event: Stored) -> str | None:
        groups = self.groups
        if not event.block_size:
            return "unknown_block"
        if is_full_attention(event) and (groups.main is None or groups.main_is_stand_in):
            if not event.dense:
                return "malformed" if event.tokens else "unknown_block"
            groups.main = event.group
            self._restart_main_group(Shape(event.block_size, event.lookahead))
        elif len(groups.side) < MAX_GROUPS:
            groups.add_side(event)
            self.relayout(self.learnt_shape)
        else:
            return "too_many_groups"
        return None

    def _restart_main_group(self, shape: Shape) -> None:
        if shape != self.shape:
            self.predictions.clear()
        self.main_group.close()
        self.main_group = MainGroup(self._radix_tables, self.id)
        self.relayout(shape)

    def _note_offload_tier(self, event: Stored, tier: Tier, now: float) -> None:
        if tier not in self.main_group.tiers:
            self.open_tier(tier)
        if event.medium == "CPU_PINNED":  # only SGLang spells it so
            self.traits.clear_drops_every_tier = True
        elif event.medium == _STORE_ONLY_MEDIUM and self.store_only_since is None:
            self.store_only_since = now

    def _store_known(self, event: Stored, tier: Tier) -> bool:
        known = list(self.main_group.resolve(event.hashes))
        is_partial = sum(len(hashes) for hashes, _ in known) < len(event.hashes)
        if event.dense and is_partial and (not known or self._tokens_match(event, known[0][1])):
            return False
        for hashes, keys in known:
            self.main_group.tiers[tier].add(hashes, keys, 0, self.traits.counts_copies)
        return bool(known)

    def _is_salt_known(self, event: Stored) -> bool:
        """Whether an offload event names its salt, or will inherit it from its parent."""
        inherits = event.parent is not None and event.keys is None
        return bool(inherits or event.cache_salt or event.salt_hash)

    def _tokens_match(self, event: Stored, known_keys: bytes) -> bool:
        """Whether the event's tokens give the known keys. A left-out salt or image prevents it."""
        parent = self.main_group.parent(event.parent)
        keys = event.keys or (key_event(event, parent)[0] if parent else b"")
        return known_keys[:HASH_BYTES] in keys

    def _store_by_tokens(self, event: Stored, tier: Tier, now: float) -> str | None:
        if not event.dense:
            return "malformed" if event.tokens and tier is GPU else "unknown_block"
        if (event.block_size, event.lookahead) != self.learnt_shape:
            if not self._changes_shape(event, tier):
                return "other_block_size"
            self._restart_main_group(Shape(event.block_size, event.lookahead))
        if event.keys is not None:
            self._add(event, tier, event.hashes, event.keys, event.salt_hash, now)
            return None
        parent = self.main_group.parent(event.parent)
        if parent is None or not event.tokens:
            if event.parent is not None and event.tokens:
                self.start_healing().add_orphan(event, event.parent, tier)
            return "unknown_parent"
        self._add(event, tier, event.hashes, *key_event(event, parent), now)
        if self.healer and self.healer.orphans.by_parent:
            self._adopt_orphans(self.healer, event.hashes, now)
        return None

    def _changes_shape(self, event: Stored, tier: Tier) -> bool:
        """One smaller block is a partial entry. Anything else means that the size has changed."""
        is_partial = len(event.hashes) == HASH_BYTES and event.block_size < self.shape.block_size
        return tier is GPU and (not self.main_group.blocks or not is_partial)

    def _add(
        self, event: Stored, tier: Tier, hashes: bytes, keys: bytes, salt_hash: int, now: float
    ) -> None:
        self.main_group.tiers[tier].add(hashes, keys, salt_hash, self.traits.counts_copies)
        if tier is GPU:
            self.expects_full_clear = False
            self.eviction_age.note_stored(len(keys) // HASH_BYTES, now)
            if keys:
                self._recent_stores.append((self.revision, keys[:HASH_BYTES]))
            self.predictions.confirm(keys)
            self.main_group.place_early(hashes)
            if self.on_computed:
                self.on_computed(keys, now)
            if self.traits.pool and hashes is event.hashes:
                self.traits.pool.learn(event, keys)

    def _adopt_orphans(self, healer: Healer, hashes: bytes, now: float) -> None:
        pending = healer.orphans.parents_among(hashes)
        while pending:
            name = pending.pop()
            parent = self.main_group.parent(name)
            for event, tier, alive in healer.orphans.take(name):
                if parent and self.learnt_shape == (event.block_size, event.lookahead):
                    keys, salt_hash = key_event(event, parent)
                    keys = keys_of_survivors(event, keys, alive)
                    if tier in self.main_group.tiers:
                        self._add(event, tier, alive, keys, salt_hash, now)
                        pending += healer.orphans.parents_among(alive)
