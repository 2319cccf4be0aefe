"""The rules by which events become hits."""

import random

import pytest

from indexer.blocks.index import Index
from indexer.blocks.rank import STORE_ONLY_SECONDS
from tests.indexer.rig import Rig, match, prompt_of, text
from tests.support.events import (
    chain_hashes,
    cleared,
    offloaded,
    removed,
    removed_prompt,
    stored,
    stored_prompt,
)

A, B = text(1, 64), text(2, 64)
NAMES = chain_hashes(A)
IMAGE, OTHER_IMAGE = "a1" * 32, "b2" * 32


@pytest.fixture
def rig():
    return Rig()


def test_workers_with_different_hashes_for_the_same_tokens_both_match(rig):
    other = Rig(rig.index)
    rig.send(stored_prompt(A, seed=1))
    other.send(stored_prompt(A, seed=2))
    assert (rig.cached(A), other.cached(A), len(rig.index.radix_tables.radix)) == (64, 64, 4)


def test_ranks_that_share_a_hash_lose_it_separately(rig):
    other = Rig(rig.index)
    rig.send(stored_prompt(A))
    other.send(stored_prompt(A), *removed_prompt(A))
    assert (rig.cached(A), other.cached(A)) == (64, 0)


def test_block_sizes_are_learnt_per_worker_whatever_was_expected():
    index, tokens = Index(), text(1, 800)
    large, small = Rig(index, block_size=16), Rig(index)
    large.send(stored_prompt(tokens, 768))
    small.send(stored_prompt(tokens, 64))
    assert (large.cached(tokens[:240]), small.cached(tokens[:240])) == (0, 192)
    assert (large.cached(tokens), small.cached(tokens)) == (768, 768)


def test_a_prediction_at_a_guessed_block_size_hides_no_real_hit(rig):
    Rig(rig.index).send(stored_prompt(B))
    guess = prompt_of(A).keys(rig.rank.shape)
    rig.send(stored_prompt(A, 32))
    rig.rank.predictions.add(guess, 9.0, lasting=False, most_blocks=100)
    assert rig.cached(A) == 64


def test_the_last_token_is_never_a_hit(rig):
    rig.send(stored_prompt(A))
    hits = [match(rig.index, rig.stream, prompt_of(A[:n]))[0] for n in (0, 1, 16, 17, 64)]
    assert hits == [0, 0, 0, 16, 48]


def test_a_match_ends_at_a_hole_and_resumes_when_it_is_filled(rig):
    rig.send(stored_prompt(A), removed([NAMES[1]]))
    assert rig.cached(A) == 16
    rig.send(stored_prompt(A[:32], start=1))
    assert rig.cached(A) == 64


def test_a_block_with_an_unknown_parent_is_never_attached_at_the_root(rig):
    assert rig.send(stored_prompt(A, start=2)) == (0, 1)
    assert rig.views(A[32:]) == rig.views(A) == (0, 0, 0, 0)


@pytest.mark.parametrize(("counts_copies", "left"), [(True, 64), (False, 0)])
def test_a_block_lasts_until_its_last_copy_unless_hits_are_announced_too(counts_copies, left):
    rig = Rig(counts_copies=counts_copies)
    rig.send(stored_prompt(A), stored_prompt(A), *removed_prompt(A))
    assert rig.cached(A) == left
    rig.send(*removed_prompt(A))
    assert rig.cached(A) == 0


def test_a_hash_reused_for_other_tokens_forgets_the_old_ones(rig):
    rig.send(stored([1], A[:16]), stored([1], B[:16]))
    assert (rig.cached(A), rig.cached(B), len(rig.index.radix_tables.radix)) == (0, 16, 1)


def test_tiers_are_cumulative_and_removed_apart(rig):
    rig.send(stored_prompt(A), offloaded(NAMES[:3]), offloaded(NAMES[3:], "STORAGE"))
    rig.send(*removed_prompt(A, start=1))
    assert rig.tiers(A) == (16, 48, 64)
    rig.send(removed(NAMES[:2], "CPU"))
    assert (rig.tiers(A), rig.rank.shape.block_size) == ((16, 16, 16), 16)


def test_an_unknown_medium_never_scores(rig):
    rig.send(stored_prompt(A, medium="TAPE"))
    assert rig.views(A) == (0, 0, 0, 0)


def test_an_offload_of_an_unknown_hash_teaches_no_block_size(rig):
    assert rig.send(offloaded([5])) == (0, 1)
    assert rig.rank.learnt_shape is None


@pytest.mark.parametrize(("medium", "left"), [("CPU", 64), ("CPU_PINNED", 0)])
def test_vllms_offload_tier_outlives_a_clear_and_sglangs_does_not(rig, medium, left):
    rig.send(stored_prompt(A), offloaded(NAMES, medium), cleared())
    assert rig.tiers(A) == (0, left, left)


def test_an_offload_announced_after_the_eviction_keeps_its_salt(rig):
    rig.send(stored_prompt(B), offloaded(chain_hashes(B)))
    rig.send(stored_prompt(A[:32], extra_keys=[["s"], None]), *removed_prompt(A[:32]))
    rig.send(offloaded(NAMES[:2]), stored_prompt(A, start=2))
    assert rig.tiers(A, cache_salt="s") == (0, 64, 64)


def test_an_offload_that_leaves_out_the_salt_is_not_credited_to_plain_requests(rig):
    rig.send(stored_prompt(A[:32], extra_keys=[["s"], None]), stored_prompt(A, medium="CPU"))
    rig.send(*removed_prompt(A[:32]))
    assert (rig.cached(A), rig.cached(A, cache_salt="s")) == (0, 32)


def test_with_private_salts_an_offload_of_unseen_blocks_is_never_taken_for_plain():
    rig = Rig(has_private_salts=lambda: True)
    rig.send(stored_prompt(B[:32]), stored_prompt(B, medium="CPU", start=2))
    assert rig.send(stored_prompt(A, medium="CPU")) == (0, 1)
    assert (rig.cached(A), rig.cached(B)) == (0, 64)
    rig.send(stored_prompt(A, medium="CPU", cache_salt="s"))
    assert (rig.cached(A), rig.cached(A, cache_salt="s")) == (0, 64)


def test_a_tier_that_announces_no_removals_expires(rig):
    rig.send(stored_prompt(A), offloaded(NAMES, "cpu"), *removed_prompt(A))
    rig.index.expire(STORE_ONLY_SECONDS - 1)
    assert rig.cached(A) == 64
    rig.index.expire(STORE_ONLY_SECONDS + 1)
    assert (rig.cached(A), rig.index.blocks) == (0, 0)


IDENTITIES = [
    ({}, {}),
    ({"lora_name": "a", "extra_keys": [["a"]]}, {"lora_name": "a"}),
    ({"lora_name": "a", "extra_keys": [["a", "s"]]}, {"lora_name": "a", "cache_salt": "s"}),
    ({"lora_name": "a", "extra_keys": [["a", "a"]]}, {"lora_name": "a", "cache_salt": "a"}),
    ({"extra_keys": [["a"]]}, {"cache_salt": "a"}),
    ({"extra_keys": [["dynamo-cache-salt:b"]]}, {"cache_salt": "b"}),
    ({"extra_keys": [["c"]]}, {"cache_salt": "dynamo-cache-salt:c"}),
    ({"cache_salt": "d", "extra_keys": [["dynamo-cache-salt:b"]]}, {"cache_salt": "d"}),
    ({"extra_keys": [["a", "dynamo-cache-salt:e"]]}, {"cache_salt": "e"}),
    ({"extra_keys": [[OTHER_IMAGE]]}, {"cache_salt": OTHER_IMAGE}),
    ({"cache_salt": "c3" * 32}, {"cache_salt": "c3" * 32}),
    ({"extra_keys": [[[IMAGE, 3]]]}, {"media": [(IMAGE, 3, 5)]}),
    ({"extra_keys": [[["uuid", 3]]]}, {"media": [("uuid", 3, 5)]}),
]


@pytest.mark.parametrize("own", range(len(IDENTITIES)))
def test_adapters_salts_and_media_match_only_themselves_all_down_the_chain(rig, own):
    fields = IDENTITIES[own][0]
    rig.send(stored_prompt(A[:16], **fields))
    rig.send(stored_prompt(A, start=1, lora_name=fields.get("lora_name")))
    hits = [rig.cached(A, **identity) for _, identity in IDENTITIES]
    assert hits == [64 * (at == own) for at in range(len(IDENTITIES))]


def test_another_image_matches_only_the_text_before_it(rig):
    rig.send(stored_prompt(A, extra_keys=[None, [[IMAGE, 4]], [[IMAGE, -12]], None]))
    assert rig.cached(A, media=[(IMAGE, 20, 28)]) == 64
    assert rig.cached(A, media=[(OTHER_IMAGE, 20, 28)]) == rig.cached(A) == 16


def test_an_adapter_known_only_by_number_is_not_the_base_model(rig):
    rig.send(stored_prompt(A, lora_id=3))
    assert (rig.cached(A), rig.index.blocks) == (0, 4)


def test_pairs_make_a_block_span_one_more_token(rig):
    rig.send(stored([1], [[1, 2], [2, 3], [3, 4], [4, 5]]))
    assert (rig.cached([1, 2, 3, 4, 5]), rig.cached([1, 2, 3, 4, 6])) == (4, 0)


def test_a_false_claim_is_dropped(rig):
    rig.send(stored_prompt(A), stored_prompt(A))
    rig.rank.disbelieve(prompt_of(A), 16, 64, rig.rank.revision)
    assert rig.cached(A) == 16


def test_a_false_claim_that_the_request_has_made_true_keeps_one_copy(rig):
    rig.send(stored_prompt(A))
    routed_at = rig.rank.revision
    rig.send(stored_prompt(A[:32], start=1), stored_prompt(A, start=2))
    rig.rank.disbelieve(prompt_of(A), 16, 64, routed_at)
    assert rig.cached(A) == 64
    rig.send(*removed_prompt(A, start=1))
    assert rig.cached(A) == 16


def test_predictions_count_in_routing_only_and_end_by_event_or_by_time(rig):
    for tokens in (A, B):
        keys = prompt_of(tokens).keys(rig.rank.shape)
        rig.rank.predictions.add(keys, 5.0, lasting=False, most_blocks=100)
    assert rig.views(A) == rig.views(B) == (0, 0, 0, 64)
    rig.send(stored_prompt(A), *removed_prompt(A))
    assert (rig.expected(A), rig.expected(B)) == (0, 64)
    rig.index.expire(5.0)
    assert rig.expected(B) == 0


def test_the_oldest_predictions_go_when_there_are_too_many(rig):
    for tokens in (A, B):
        keys = prompt_of(tokens).keys(rig.rank.shape)
        rig.rank.predictions.add(keys, 5.0, lasting=True, most_blocks=6)
    assert (rig.expected(A), rig.expected(B)) == (0, 64)


def test_turns_that_extend_each_other_are_expected_for_as_long_as_any_claims_them(rig):
    rng, predictions = random.Random(3), rig.rank.predictions
    story = text(1, 4000)
    prompts = [story[:end] for end in range(1200, 4001, 400)] + [story[:2000] + text(2, 500)]
    claims = {}
    for _ in range(300):
        number = rng.randrange(len(prompts))
        if claim := claims.pop(number, None):
            predictions.release(claim)
        else:
            keys = prompt_of(prompts[number]).keys(rig.rank.shape)
            claims[number] = predictions.add(keys, 5.0, lasting=number % 2, most_blocks=1000)
        shared = [2000 if n == len(prompts) - 1 else len(prompts[n]) for n in claims]
        assert rig.expected([*story, 0]) == max(shared, default=0)
    rig.index.expire(5.0)
    assert len(rig.index.radix_tables.radix) == 0
