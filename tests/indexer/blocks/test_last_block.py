"""The set-ups in which a hit ends a block earlier or later than usual."""

import pytest

from tests.indexer.rig import Rig, match, prompt_of, text
from tests.support.events import chain_hashes, offloaded, removed, stored_prompt

A = text(1, 70)


def hit(rig, tokens, **identity):
    return match(rig.index, rig.stream, prompt_of(tokens, **identity))


def looking_ahead(tokens, ahead, start=0, **fields):
    ends = range(16 * (start + 1), len(tokens) - ahead + 1, 16)
    event = stored_prompt(tokens[: ends[-1]], start=start, **fields)
    return event | {"lookahead_token_ids": [tokens[end : end + ahead] for end in ends]}


def test_a_speculating_engine_computes_the_last_block_of_a_hit_again():
    rig = Rig(recomputes_last_block=True)
    rig.send(stored_prompt(A))
    assert [hit(rig, A[:length])[0] for length in (70, 64, 33, 17)] == [48, 32, 16, 0]
    assert rig.rank.longest_hit(prompt_of(A)) == 48


@pytest.mark.parametrize("ahead", [1, 3])
def test_unless_its_hashes_cover_the_tokens_after_each_block(ahead):
    rig = Rig(recomputes_last_block=True)
    rig.send(looking_ahead(A[:40], ahead), looking_ahead(A, ahead, start=2))
    for each in (rig, Rig().load(rig.saved())):
        assert hit(each, A)[0] == each.rank.longest_hit(prompt_of(A)) == 64
        assert hit(each, [*A[: 48 + ahead], 0, 0])[0] == 48
        assert hit(each, [*A[: 47 + ahead], 0, 0])[0] == 32


def test_those_hashes_cover_an_image_that_starts_just_after_the_block():
    rig, image = Rig(), "ab" * 32
    rig.send(looking_ahead(A, 1, extra_keys=[None, [[image, 16]], [[image, 0]], None]))
    assert hit(rig, A, media=[(image, 32, 10)])[0] == 64


def test_vllms_cpu_tier_serves_the_block_that_ends_a_prompt():
    rig, hashes = Rig(), chain_hashes(A)
    rig.send(stored_prompt(A), offloaded(hashes[:3]))
    assert hit(rig, A[:64]) == (48, 48, 48, 48)
    rig.send(offloaded(hashes[3:]))
    assert hit(rig, A[:64]) == (48, 64, 64, 48)
    assert hit(rig, A[:16]) == (0, 16, 16, 0)
    rig.send(removed(hashes))
    assert hit(rig, A[:64]) == (0, 64, 64, 0)
    rig.send(removed(hashes[1:2], "CPU"))
    assert hit(rig, A[:64]) == (0, 16, 16, 0)


@pytest.mark.parametrize("medium", ["CPU_PINNED", "cpu"])
def test_sglangs_host_tier_and_lmcache_do_not(medium):
    rig = Rig()
    rig.send(stored_prompt(A), offloaded(chain_hashes(A), medium))
    assert hit(rig, A[:64]) == (48, 48, 48, 48)
