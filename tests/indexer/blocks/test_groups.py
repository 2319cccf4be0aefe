"""Hybrid models."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.indexer.rig import Rig, text
from tests.support.events import chain_hashes, offloaded, removed, stored, stored_prompt

A = text(1, 128)
NAMES = chain_hashes(A)
MAMBA = {"group_idx": 1, "kv_cache_spec_kind": "mamba"}


def window(tokens, group=2):
    return {
        "group_idx": group,
        "kv_cache_spec_kind": "sliding_window",
        "kv_cache_spec_sliding_window": tokens,
    }


def sparse(blocks, group):
    """All the tokens, and the hashes of only some blocks."""
    return stored([NAMES[block] for block in blocks], A, block_size=16, **group)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.integers(2, 80),
    *[st.sets(st.integers(0, 7), max_size=4)] * 2,
    st.integers(0, 8),
    st.permutations(range(3)),
)
def test_a_hit_is_the_longest_that_every_group_allows(span, no_state, no_window, full, order):
    events = [
        stored_prompt(A, group_idx=0),
        sparse([block for block in range(8) if block not in no_state], MAMBA),
        sparse([block for block in range(8) if block not in no_window], window(span)),
    ]
    rig = Rig()
    rig.send(*(events[at] for at in order), removed(NAMES[full : full + 1], group_idx=0))
    needed = -(-(span - 1) // 16)
    allowed = [
        n
        for n in range(1, full + 1)
        if n - 1 not in no_state and no_window.isdisjoint(range(n - needed, n))
    ]
    assert rig.cached(A) == 16 * max(allowed, default=0)


def test_one_hash_with_three_blocks_of_tokens_takes_its_place_from_full_attention():
    rig = Rig()
    rig.send(stored([NAMES[2]], A[:48], block_size=16, **MAMBA), stored_prompt(A))
    assert [rig.cached(A[:length]) for length in (16, 32, 48, 128)] == [0, 0, 48, 48]


def test_groups_with_smaller_blocks_are_kept_apart():
    tokens, rig = text(1, 512), Rig()
    names = chain_hashes(tokens, 4)
    rig.send(stored(names[63::64], tokens))
    for group, size, span in [(1, 64, 128), (2, 4, 8), (3, 8, 16)]:
        own = names[size // 4 - 1 :: size // 4]
        ends = [own[len(own) // 2 - 2 : len(own) // 2], own[-2:]]
        rig.send(stored([*ends[0], *ends[1]], tokens, block_size=size, **window(span, group)))
    assert rig.cached(tokens) == 512
    rig.send(removed([names[111]], group_idx=1))
    assert rig.cached(tokens) == 256
    rig.send(stored([names[111]], tokens[384:448], names[95], **window(128, 1)))
    assert rig.cached(tokens) == 512


def test_a_model_with_only_windows_hits_after_its_early_blocks_have_gone():
    rig = Rig()
    rig.send(stored_prompt(A, **window(33, 0)), removed(NAMES[:6]))
    assert (rig.cached(A), rig.cached(A[:112]), rig.cached(text(2, 128))) == (128, 0, 0)


@pytest.mark.parametrize("kind", ["cross_attention", "encoder_only_attention"])
def test_a_group_without_a_prefix_cache_neither_gives_nor_blocks_hits(kind):
    rig = Rig()
    rig.send(stored_prompt(text(3, 16), group_idx=1, kv_cache_spec_kind=kind))
    assert rig.cached(A) == 0
    rig.send(stored_prompt(A))
    assert rig.cached(A) == 128


def test_an_unknown_kind_needs_every_block():
    rig = Rig()
    rig.send(stored_prompt(A), sparse([0, 1, 3], {"group_idx": 1, "kv_cache_spec_kind": "new"}))
    assert rig.cached(A) == 32


def test_a_state_on_the_host_serves_only_the_host_tier():
    rig = Rig()
    rig.send(stored_prompt(A), sparse([1, 5], MAMBA), offloaded([NAMES[5]], group_idx=1))
    rig.send(removed([NAMES[5]], group_idx=1))
    assert rig.tiers(A) == (32, 96, 96)


def test_groups_are_bounded():
    rig = Rig()
    rig.send(stored_prompt(A), *(sparse([7], MAMBA | {"group_idx": n}) for n in range(1, 301)))
    assert rig.rank.skipped == {"too_many_groups": 44}
