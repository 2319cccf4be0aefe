"""Finds where orphans belong, by looking for their tokens in prompts routed to the same rank.

What is found this way is inferred, not reported, so it counts in routing only.
"""

from collections import deque
from dataclasses import dataclass, field

from indexer.blocks.orphans import Orphans, keys_of_survivors
from indexer.blocks.tables import RadixTables
from indexer.events.model import Shape, Stored, Tier
from indexer.kernel.packed import HASH_BYTES, TOKEN_BYTES, hashes_between, hashes_in
from indexer.keys.identity import Parent, key_event
from indexer.keys.prompt import Prompt

_MAX_RECENT_PROMPTS = 256
_MAX_RECENT_TOKENS = 500_000
_RECENT_SECONDS = 120.0
_HEADS_PER_PROMPT = 32
_MAX_ANCESTOR_BLOCKS = 1_000_000
_MAX_REPEATS = 64


@dataclass(slots=True)
class _Ancestry:
    """The keys from the root to an unseen parent. They last while a block below them does."""

    keys: bytes
    salt_hash: int
    children: set[int] = field(default_factory=set)


class Healer:
    """Owns a rank's orphans, the prompts lately routed to it, and the blocks inferred from both."""

    def __init__(self, radix_tables: RadixTables, owner: int) -> None:
        self.orphans = Orphans()
        self._radix_tables = radix_tables
        self._inferred = radix_tables.open(owner, None)
        self._ancestors = radix_tables.open(owner, None)
        self._ancestries: dict[int, _Ancestry] = {}
        self._parent_of_child: dict[int, int] = {}
        self._ancestor_blocks = 0
        self._recent: deque[tuple[float, Prompt]] = deque()
        self._recent_tokens = 0

    @property
    def inferred_blocks(self) -> int:
        return len(self._inferred)

    def close(self) -> None:
        self._radix_tables.close(self._inferred)
        self._radix_tables.close(self._ancestors)

    def note_routed(self, prompt: Prompt, now: float) -> None:
        if not prompt.may_heal:
            return
        self._recent.append((now, prompt))
        self._recent_tokens += prompt.length
        while len(self._recent) > 1 and (
            len(self._recent) > _MAX_RECENT_PROMPTS or self._recent_tokens > _MAX_RECENT_TOKENS
        ):
            self._recent_tokens -= self._recent.popleft()[1].length
        if self.orphans.by_parent:
            for parent, event in self.orphans.newest_heads(_HEADS_PER_PROMPT):
                self._anchor(parent, event, [prompt])

    def expire(self, now: float) -> None:
        while self._recent and now - self._recent[0][0] > _RECENT_SECONDS:
            self._recent_tokens -= self._recent.popleft()[1].length

    def add_orphan(self, event: Stored, parent: int, tier: Tier) -> None:
        self.orphans.keep(event, parent, tier)
        if tier is not Tier.GPU:
            return
        if parent in self._ancestries or self._inferred.get(parent) is not None:
            self._infer_below(parent)
        elif self.orphans.is_head(parent):
            self._anchor(parent, event, [prompt for _, prompt in self._recent])

    def remove(self, hashes: bytes, tier: Tier) -> None:
        self.orphans.remove(hashes, tier)
        if tier is not Tier.GPU:
            return
        self._inferred.remove(hashes)
        for name in hashes_in(hashes) if self._ancestries else ():
            if name in self._ancestries:
                self._forget(name)
            if name in self._parent_of_child and self._inferred.get(name) is None:
                parent = self._parent_of_child.pop(name)
                self._ancestries[parent].children.discard(name)
                if not self._ancestries[parent].children:
                    self._forget(parent)

    def drop_inferred(self, keys: bytes) -> None:
        self._inferred.cap_copies(keys, 0)
        first = keys[:HASH_BYTES]
        for parent in [name for name, path in self._ancestries.items() if first in path.keys]:
            self._forget(parent)

    def _anchor(self, parent: int, event: Stored, prompts: list[Prompt]) -> None:
        if parent in self._ancestries:  # its path is known, so only other tiers' events wait
            self._infer_below(parent)
            return
        shape = Shape(event.block_size, event.lookahead)
        found = {
            hashes_between(prompt.keys(shape), 0, depth): prompt.salt.hash
            for prompt in prompts
            for depth in _depths_of(event, prompt)
        }
        if len(found) != 1:  # the same words after two different prefixes prove neither
            return
        ((keys, salt_hash),) = found.items()
        self._ancestries[parent] = _Ancestry(keys, salt_hash)
        self._ancestors.add(keys, keys)
        self._ancestor_blocks += len(keys) // HASH_BYTES
        self._infer_below(parent)
        if not self._ancestries[parent].children:
            self._forget(parent)
        while self._ancestor_blocks > _MAX_ANCESTOR_BLOCKS:
            self._forget(next(iter(self._ancestries)))

    def _infer_below(self, top: int) -> None:
        pending = [top]
        while pending:
            name = pending.pop()
            ancestry = self._ancestries.get(name)
            key = self._inferred.get(name)
            if ancestry is not None:
                parent = Parent(hashes_in(ancestry.keys)[-1], ancestry.salt_hash)
            elif key is not None:
                parent = Parent(key, self._radix_tables.radix.salt_of(key))
            else:
                continue
            for event, tier, alive in self.orphans.take(name):
                if tier is not Tier.GPU or not alive:
                    continue
                keys, salt_hash = key_event(event, parent)
                self._inferred.add(alive, keys_of_survivors(event, keys, alive), salt_hash)
                child = hashes_in(alive)[0]
                if ancestry and self._parent_of_child.setdefault(child, name) == name:
                    ancestry.children.add(child)
                pending += self.orphans.parents_among(alive)

    def _forget(self, parent: int) -> None:
        ancestry = self._ancestries.pop(parent)
        self._ancestors.remove(ancestry.keys)
        self._ancestor_blocks -= len(ancestry.keys) // HASH_BYTES
        for child in ancestry.children:
            del self._parent_of_child[child]


def _depths_of(event: Stored, prompt: Prompt) -> list[int]:
    """After how many of the prompt's blocks the event's tokens can stand.

    They may run past the prompt's end, into what the engine generated.
    """
    if prompt.lora_name != event.lora_name:
        return []
    step = event.block_size * TOKEN_BYTES
    first_block = event.tokens[:step]
    at = step
    depths: list[int] = []
    for _ in range(_MAX_REPEATS):
        at = prompt.tokens.find(first_block, at)
        if at < 0:
            return depths
        if at % step == 0 and event.tokens.startswith(prompt.tokens[at : at + len(event.tokens)]):
            depths.append(at // step)
        at += step - at % step
    return []
