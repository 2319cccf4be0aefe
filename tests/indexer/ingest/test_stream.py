"""Sequence numbers, the block limit, memory, and events rewritten as keys."""

import asyncio

import msgspec
import pytest

from indexer.blocks.index import Index
from indexer.blocks.rank import EngineTraits
from indexer.events.decode import decode_batch
from indexer.ingest.stream import REPEAT, TooManyRanks, WorkerStreams
from indexer.kernel.packed import pack_tokens
from tests.indexer.rig import Rig, as_keys, sweep, text
from tests.support.events import (
    batch,
    chain_hashes,
    cleared,
    offloaded,
    removed,
    removed_prompt,
    stored,
    stored_prompt,
)

A, B = text(1, 64), text(2, 64)


def push(rig, *events, seq=None, epoch=None):
    return asyncio.run(rig.stream.push_in_slices(decode_batch(batch(*events)), seq, epoch))


def chain(number, blocks, **fields):
    """Blocks of one token, with hashes equal to their tokens."""
    return stored(text(number, blocks), text(number, blocks), **fields)


def test_the_first_number_may_be_anything():
    rig = Rig()
    push(rig, stored_prompt(A), seq=41)
    assert (rig.cached(A), rig.stream.last_seq, rig.stream.lost) == (64, 41, None)


def test_a_repeated_push_is_ignored():
    rig = Rig()
    push(rig, stored_prompt(A), seq=0)
    assert push(rig, stored_prompt(A), seq=0) == REPEAT
    push(rig, *removed_prompt(A), seq=1)
    assert rig.cached(A) == 0


def test_a_gap_drops_every_claim_and_later_chains_are_exact():
    rig = Rig()
    push(rig, stored_prompt(A), offloaded(chain_hashes(A)), seq=0)
    push(rig, stored_prompt(B), seq=3)
    assert (rig.cached(A), rig.cached(B), rig.index.blocks) == (0, 64, 4)
    assert rig.stream.lost[1] == "batches 1 to 2 never arrived"


def test_a_new_epoch_is_a_restart():
    rig = Rig()
    push(rig, stored_prompt(A), seq=5, epoch="one")
    push(rig, stored_prompt(B, 32), seq=0, epoch="two")
    assert (rig.cached(A), rig.cached(B), rig.stream.faults) == (0, 64, {"restart": 1})


def test_ranks_are_bounded_over_the_whole_index():
    index = Index()
    first, second = (WorkerStreams(index, EngineTraits(), 3) for _ in range(2))
    first.get(2)
    with pytest.raises(TooManyRanks):
        second.get(1)
    first.close()
    assert second.get(1) is second.by_rank[1]


def test_a_new_rank_inherits_nothing_from_one_not_yet_freed():
    old = Rig()
    old.send(chain(1, 50_000))
    old.index.remove_rank(old.rank)
    new = Rig(old.index)
    new.send(chain(2, 1))
    assert new.rank.id == old.rank.id
    assert new.cached(text(1, 10)) == 0


def test_at_the_limit_the_largest_rank_pays_slowest_tier_first():
    index = Index(max_blocks=100)
    small, large = Rig(index), Rig(index)
    small.send(chain(1, 20))
    large.send(chain(2, 50), offloaded(text(2, 50)), now=7.0)
    assert (large.tiers(text(2, 50)), index.shed_blocks) == ((50, 50, 50), 50)
    assert index.shed_at == {large.rank.id: 7.0}
    large.send(chain(3, 50))
    assert (small.cached(text(1, 20)), large.cached(text(2, 50)), index.blocks) == (20, 0, 20)
    large.send(chain(4, 10))
    assert large.cached(text(4, 10)) == 10


def test_a_flood_cannot_pile_up_what_was_shed():
    rig = Rig(Index(max_blocks=50_000))
    for number in range(20):
        rig.send(chain(number, 30_000))
        assert rig.index.blocks <= 50_000
        assert len(rig.index.radix_tables.radix) <= 100_000


def test_memory_levels_off_while_suffixes_come_and_go():
    rig = Rig()
    rig.send(stored([2**60], [7], extra_keys=[["salt"]]))
    radix, sizes = rig.index.radix_tables.radix, []
    for first in range(0, 100_000, 1_000):
        names = range(first, first + 1_000)
        rig.send(*(stored(names[at::200], names[at::200], 2**60) for at in range(200)))
        sizes.append(radix.allocated_bytes)
        rig.send(removed(names))
    assert (len(radix), rig.index.blocks) == (1, 1)
    assert max(sizes) < 400_000


@pytest.mark.parametrize("ending", ["removals", "clear", "restart", "departure"])
def test_memory_comes_back(ending):
    rig = Rig()
    rig.send(chain(1, 99_000, cache_salt="s"))
    radix = rig.index.radix_tables.radix
    full = radix.allocated_bytes
    {
        "removals": lambda: rig.send(removed(text(1, 99_000))),
        "clear": lambda: rig.send(cleared()),
        "restart": lambda: rig.stream.restart(0.0),
        "departure": lambda: rig.index.remove_rank(rig.rank),
    }[ending]()
    assert rig.cached(text(1, 10), cache_salt="s") == rig.index.blocks == 0
    sweep(rig.index)
    assert (len(radix), radix.entries) == (0, 0)
    assert radix.allocated_bytes < full / 10


def test_events_as_keys_hold_no_tokens_or_salts_and_mean_the_same():
    salt, rig = "a secret salt", Rig()
    events = [
        stored_prompt(A[:32], extra_keys=[[salt], None]),
        stored_prompt(A, start=2),
        stored_prompt(B, cache_salt=salt),
        stored_prompt(text(3, 64), start=2),
        stored([1], A, block_size=16, group_idx=1, kv_cache_spec_kind="cross_attention"),
    ]
    keyed = as_keys(decode_batch(batch(*events)).events, rig.rank)
    shared = msgspec.msgpack.encode(keyed)
    assert salt.encode() not in shared
    assert not any(pack_tokens([token]) in shared for token in [*A, *B, *text(3, 64)])
    assert rig.index.blocks == 0
    rig.index.apply(rig.rank, keyed, 0.0)
    assert [rig.cached(x, cache_salt=salt) for x in (A, B)] == [64, 64]
    assert rig.cached(A) == rig.cached(text(3, 64)[32:]) == 0


def test_keys_are_not_taken_from_an_offload_that_left_out_the_salt():
    rig = Rig()
    rig.send(stored_prompt(A[:32], extra_keys=[["s"], None]))
    events = decode_batch(batch(stored_prompt(A[:32], medium="CPU"), stored_prompt(A, start=2)))
    rig.index.apply(rig.rank, as_keys(events.events, rig.rank), 0.0)
    assert (rig.cached(A, cache_salt="s"), rig.cached(A)) == (64, 0)
