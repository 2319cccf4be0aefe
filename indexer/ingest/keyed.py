"""Rewrites events as block keys, so that they can be shared without tokens or salts."""

from collections.abc import Sequence

from msgspec.structs import replace

from indexer.blocks.rank import RankIndex
from indexer.events.model import Event, Stored, Tier, tier_of
from indexer.kernel.packed import hashes_in
from indexer.keys.identity import Parent, key_event


def as_keys(events: Sequence[Event], rank: RankIndex) -> list[Event]:
    """Replace tokens by keys. Parents are looked up in the rank, and in earlier events."""
    parents = {event.parent for event in events if isinstance(event, Stored)}
    earlier: dict[tuple[int, int | None], Parent] = {}
    rewritten: list[Event] = []
    for event in events:
        if isinstance(event, Stored):
            size = event.block_size
            keys, salt_hash = None, 0
            parent = earlier.get((size, event.parent)) or rank.main_group.parent(event.parent)
            if event.dense and parent:
                keys, salt_hash = key_event(event, parent)
                # Offload events leave out salts, so they only name what nothing else has.
                on_gpu = tier_of(event.medium) is Tier.GPU
                for name, key in zip(hashes_in(event.hashes), hashes_in(keys), strict=True):
                    if name in parents and (on_gpu or not rank.main_group.parent(name)):
                        earlier.setdefault((size, name), Parent(key, salt_hash))
            event = replace(
                event, tokens=b"", extra_keys=None, cache_salt=None, keys=keys, salt_hash=salt_hash
            )
        rewritten.append(event)
    return rewritten


def lacks_known_keys(events: Sequence[Event], rank: RankIndex) -> bool:
    """Whether `as_keys` left blocks without keys, for want of a parent that this rank has."""
    return any(
        isinstance(event, Stored)
        and event.keys is None
        and event.dense
        and tier_of(event.medium) is Tier.GPU
        and rank.main_group.parent(event.parent) is not None
        for event in events
    )
