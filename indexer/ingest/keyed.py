"""Rewrites events as block keys, so that they can be shared without tokens or salts."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from indexer.blocks.rank import RankIndex
from indexer.events.model import Event, Stored, Tier, tier_of
from indexer.events.slices import in_slices
from indexer.kernel.packed import hashes_in
from indexer.keys.identity import Parent, key_event


def as_keys_in_slices(events: Sequence[Event], rank: RankIndex) -> Iterator[list[Event]]:
    """Replace tokens by keys, a short step at a time. Some steps yield no events.

    Parents are looked up in the rank, and in earlier events.
    """
    slices: list[list[Event]] = []
    parents: set[int | None] = set()
    for part in in_slices(events):
        if slices:
            yield []
        slices.append(part)
        parents.update(event.parent for event in part if isinstance(event, Stored))
    # Plain tuples of numbers cost the garbage collector nothing.
    earlier: dict[tuple[int, int | None], tuple[int, int]] = {}

    def keyed(event: Stored) -> Stored:
        size = event.block_size
        keys, salt_hash = None, 0
        known = earlier.get((size, event.parent))
        parent = Parent(*known) if known else rank.main_group.parent(event.parent)
        if event.dense and parent:
            keys, salt_hash = key_event(event, parent)
            # Offload events leave out salts, so they only name what nothing else has.
            on_gpu = tier_of(event.medium) is Tier.GPU
            for name, key in zip(hashes_in(event.hashes), hashes_in(keys), strict=True):
                if name in parents and (on_gpu or not rank.main_group.parent(name)):
                    earlier.setdefault((size, name), (key, salt_hash))
        return replace(
            event, tokens=b"", extra_keys=None, cache_salt=None, keys=keys, salt_hash=salt_hash
        )

    for part in slices:
        yield [keyed(event) if isinstance(event, Stored) else event for event in part]


def lacks_known_keys(events: Sequence[Event], rank: RankIndex) -> bool:
    """Whether blocks were left without keys, for want of a parent that this rank has."""
    return any(
        isinstance(event, Stored)
        and event.keys is None
        and event.dense
        and tier_of(event.medium) is Tier.GPU
        and rank.main_group.parent(event.parent) is not None
        for event in events
    )
