"""A rank joined late: its system prompt was stored before we listened."""

import pytest

from indexer.blocks.orphans import MAX_ORPHAN_BYTES
from tests.indexer.rig import Rig, prompt_of, sweep, text
from tests.support.events import chain_hashes, cleared, removed, removed_prompt, stored_prompt

SYSTEM = text(1, 64)
TURN = SYSTEM + text(2, 32)
NEXT_TURN = TURN + text(3, 32)


@pytest.fixture
def rig():
    rig = Rig()
    rig.send(seq=500)
    return rig


def route(rig, tokens, **identity):
    rig.rank.healer.note_routed(prompt_of([*tokens, 0], **identity), 0.0)


@pytest.mark.parametrize("events_come_first", [False, True])
def test_orphans_found_in_a_routed_prompt_count_in_routing_only(rig, events_come_first):
    steps = [lambda: route(rig, TURN), lambda: rig.send(stored_prompt(TURN, start=4))]
    for step in reversed(steps) if events_come_first else steps:
        step()
    assert rig.views(TURN) == (0, 0, 0, 96)
    assert rig.expected(SYSTEM + text(9, 32)) == 64


def test_what_was_inferred_outlives_the_prompt_and_grows(rig):
    route(rig, TURN)
    rig.send(stored_prompt(TURN, start=4))
    rig.index.expire(10_000.0)
    rig.send(stored_prompt(NEXT_TURN, start=6))
    assert rig.expected(NEXT_TURN) == 128


def test_orphans_may_run_on_into_generated_tokens(rig):
    rig.rank.healer.note_routed(prompt_of(TURN), 0.0)
    rig.send(stored_prompt(NEXT_TURN, start=4))
    assert rig.expected(NEXT_TURN) == 128


def test_the_salt_comes_from_the_prompt(rig):
    route(rig, TURN, cache_salt="s")
    rig.send(stored_prompt(TURN, start=4), stored_prompt(NEXT_TURN, start=6))
    assert (rig.expected(NEXT_TURN, cache_salt="s"), rig.expected(NEXT_TURN)) == (128, 0)


def test_another_adapters_prompt_is_no_evidence(rig):
    route(rig, TURN, lora_name="a")
    rig.send(stored_prompt(TURN, start=4))
    assert rig.expected(TURN) == rig.expected(TURN, lora_name="a") == 0


def test_the_same_words_after_two_prefixes_prove_neither(rig):
    other = text(7, 64) + TURN[64:]
    route(rig, TURN)
    route(rig, other)
    rig.send(stored_prompt(TURN, start=4))
    assert rig.expected(TURN) == rig.expected(other) == 0


def test_ancestors_last_as_long_as_a_block_below_them(rig):
    sibling = SYSTEM + text(4, 16)
    route(rig, TURN)
    rig.send(stored_prompt(TURN, start=4), stored_prompt(sibling, start=4))
    rig.send(*removed_prompt(TURN, start=4))
    assert (rig.expected(TURN), rig.expected(sibling)) == (64, 80)
    rig.send(*removed_prompt(sibling, start=4))
    assert (rig.expected(TURN), len(rig.index.radix_tables.radix)) == (0, 0)


def test_an_offloaded_orphan_does_not_anchor_its_parent_twice(rig):
    route(rig, TURN)
    rig.send(stored_prompt(TURN, start=4), stored_prompt(TURN, start=4, medium="CPU"))
    route(rig, TURN)
    assert rig.expected(TURN) == 96
    rig.send(*removed_prompt(TURN, start=4))
    assert len(rig.index.radix_tables.radix) == 0


@pytest.mark.parametrize("ending", [cleared(), removed(chain_hashes(SYSTEM)[-1:])])
def test_a_clear_or_the_parents_removal_ends_the_inference(rig, ending):
    route(rig, TURN)
    rig.send(stored_prompt(TURN, start=4), ending)
    assert rig.expected(TURN) == 0


def test_a_reply_that_disproves_an_inference_ends_it(rig):
    route(rig, TURN)
    rig.send(stored_prompt(TURN, start=4))
    rig.rank.disbelieve(prompt_of(TURN), 0, 96, rig.rank.revision)
    assert rig.expected(TURN) == 0


def test_orphans_are_adopted_when_their_parent_is_reported_unless_removed_meanwhile(rig):
    rig.send(stored_prompt(NEXT_TURN, start=6), stored_prompt(TURN, start=4))
    rig.send(*removed_prompt(NEXT_TURN, start=7), stored_prompt(SYSTEM))
    assert rig.cached(NEXT_TURN) == 112


@pytest.mark.parametrize("heavy", [{"blocks": 2_000}, {"blocks": 1, "name": "x" * 128_000}])
def test_the_oldest_orphans_go_when_there_are_too_many(rig, heavy):
    rig.send(stored_prompt(TURN, start=4))
    tokens = text(5, 16 + 16 * heavy["blocks"])
    filler = stored_prompt(tokens, start=1, extra_keys=[[[heavy.get("name", ""), 0]]])
    for parent in range(MAX_ORPHAN_BYTES // 128_000 + 1):
        rig.send(filler | {"parent_block_hash": parent})
    rig.send(stored_prompt(SYSTEM))
    assert rig.cached(TURN) == 64


def test_a_departed_rank_leaves_no_inference_behind(rig):
    route(rig, TURN)
    rig.send(stored_prompt(TURN, start=4))
    rig.index.remove_rank(rig.rank)
    sweep(rig.index)
    assert len(rig.index.radix_tables.radix) == 0
