import json
import time

import pytest

from indexer.blocks.index import Index
from indexer.blocks.rank import STORE_ONLY_SECONDS
from indexer.ingest import snapshot
from indexer.ingest.snapshot import BadSnapshot
from indexer.kernel.packed import pack_tokens
from tests.fuzz.inputs import framed_snapshot, snapshot_payloads
from tests.indexer.rig import Rig, read_snapshot, text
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
SALT = "a secret salt"
MAMBA = {"group_idx": 1, "kv_cache_spec_kind": "mamba"}
WINDOW = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 17}
HALF = stored_prompt(A[:32])
RANKS = {
    "empty": [],
    "plain": [HALF],
    "copies": [HALF, HALF],
    "salted": [stored_prompt(A[:32], extra_keys=[[SALT], None])],
    "tiers": [HALF, offloaded(NAMES[:1]), offloaded(NAMES[1:2], "STORAGE"), removed(NAMES[1:2])],
    "sglang host": [HALF, offloaded(NAMES[:2], "CPU_PINNED")],
    "hybrid": [HALF, stored(NAMES[:1], A[:32], block_size=16, **MAMBA), offloaded(NAMES[:2])],
    "windows only": [stored_prompt(A[:32], **WINDOW), removed(NAMES[:1])],
    "eagle": [stored([1], [A[at : at + 2] for at in range(16)])],
    "page size 1": [stored_prompt(A, 1)],
}


def answers(rig):
    return rig.tiers(A), rig.tiers(A, cache_salt=SALT), rig.index.blocks, rig.stream.last_seq


def large_rig():
    rig = Rig()
    rig.send(stored(text(1, 50_000), text(1, 50_000)))
    return rig


@pytest.mark.parametrize("events", RANKS.values(), ids=RANKS)
def test_a_restored_rank_answers_and_goes_on_as_the_original(events):
    original = Rig()
    original.send(*events, seq=2**63)
    restored = Rig().load(original.saved())
    assert answers(restored) == answers(original)
    assert any(answers(restored)[0] + answers(restored)[1]) == bool(events)
    for later in ([stored_prompt(A, start=2)], removed_prompt(A), [cleared()]):
        for rig in (original, restored):
            rig.send(*later)
        assert answers(restored) == answers(original)


def test_the_place_in_the_stream_is_kept():
    rig = Rig()
    stream = rig.stream
    stream.last_seq, stream.fingerprint, stream.epoch = 9, 2**64 - 1, "e"
    data = b"".join(snapshot.capture(stream, 12.5, 4))
    new = Rig().load(data).stream
    assert (new.last_seq, new.fingerprint, new.epoch) == (9, 2**64 - 1, "e")
    assert (b'"position":[4,0]' in data, read_snapshot(data).bookmark) == (True, 4)
    assert read_snapshot(data, piece=1).header.engine_started_at == 12.5


def test_a_tier_that_announces_no_removals_still_expires_after_a_restore():
    rig, now = Rig(), time.monotonic()
    rig.send(HALF, offloaded(NAMES[:2], "cpu"), removed(NAMES), now=now - STORE_ONLY_SECONDS / 2)
    restored = Rig().load(rig.saved())
    restored.index.expire(now)
    assert restored.cached(A) == 32
    restored.index.expire(now + STORE_ONLY_SECONDS * 0.75)
    assert restored.cached(A) == 0


def test_a_snapshot_shows_the_moment_it_was_asked_for():
    rig = large_rig()
    chunks = snapshot.capture(rig.stream, None)
    rig.send(cleared())
    assert Rig().load(b"".join(chunks)).cached(text(1, 50_000)) == 50_000


def test_an_abandoned_load_leaves_nothing():
    rig = Rig()
    steps = read_snapshot(large_rig().saved()).load_into(rig.stream)
    next(steps)
    steps.close()
    assert (rig.rank.entries, rig.stream.last_seq) == (0, None)


def test_a_load_ends_quietly_when_its_rank_is_dropped():
    rig = Rig()
    steps = read_snapshot(large_rig().saved()).load_into(rig.stream)
    next(steps)
    rig.index.remove_rank(rig.rank)
    assert list(steps) == []


def test_a_snapshot_past_the_block_limit_is_shed():
    rig = Rig(Index(max_blocks=100)).load(large_rig().saved())
    assert (rig.index.blocks, rig.index.shed_blocks) == (0, 50_000)


@pytest.fixture(scope="module")
def data():
    rig = Rig()
    rig.send(*RANKS["hybrid"], stored_prompt(B, cache_salt=SALT), stored_prompt(A, start=3))
    return rig.saved()


def test_it_holds_no_tokens_or_salts(data):
    assert SALT.encode() not in data
    assert not any(pack_tokens(x[at : at + 2]) in data for x in (A, B) for at in range(63))


def test_one_torn_at_any_point_or_run_on_is_refused(data):
    for torn in [*(data[:end] for end in range(len(data))), data + b"\0", data + data]:
        with pytest.raises(BadSnapshot):
            read_snapshot(torn)


def test_any_flipped_bit_is_refused(data):
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(BadSnapshot):
            read_snapshot(bytes(flipped))


def test_an_unknown_version_is_named(data):
    with pytest.raises(BadSnapshot, match="version 2; this release reads 1"):
        read_snapshot(data[:8] + b"\2" + data[9:])


@pytest.mark.parametrize(
    "change",
    [
        {"last_seq": -1},
        {"last_seq": 2**64},
        {"block_size": 0},
        {"tables": []},
        {"side_groups": []},
        {"tables": [{"side_group": None, "tier": 0, "records": 2**32 - 1}]},
    ],
)
def test_a_header_that_makes_no_sense_is_refused_whatever_its_checksum(data, change):
    header, *frames = snapshot_payloads(data)
    assert framed_snapshot([header, *frames]) == data
    with pytest.raises(BadSnapshot):
        read_snapshot(framed_snapshot([json.dumps(json.loads(header) | change).encode(), *frames]))
