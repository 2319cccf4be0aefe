"""Snapshots that releases have written. They are never regenerated: a new format adds a file."""

from tests.indexer.rig import Rig
from tests.support.events import removed, stored
from tests.support.tools import ROOT

PLAIN, SALTED, ADAPTED = (list(range(first, first + 16)) for first in (100, 200, 300))


def test_the_sample_of_version_1_opens():
    rig = Rig().load((ROOT / "tests" / "samples" / "snapshot-v1.bin").read_bytes())
    assert (rig.stream.last_seq, rig.stream.epoch, rig.rank.shape.block_size) == (41, "sample", 4)
    assert rig.tiers(PLAIN) == (8, 12, 16)
    assert (rig.cached(SALTED, cache_salt="tenant-a"), rig.cached(SALTED)) == (8, 0)
    # Its mamba group has a state only after the third block.
    assert [rig.cached(ADAPTED[:n], lora_name="sql") for n in (8, 12, 16)] == [0, 12, 12]

    state = stored([14], SALTED[8:], 12, 4, group_idx=1, kv_cache_spec_kind="mamba")
    rig.send(stored([13, 14], SALTED[8:], parent=12), state)
    assert rig.cached(SALTED, cache_salt="tenant-a") == 16
    for left in (12, 0):  # the adapter's first block has two copies
        rig.send(removed([2**64 - 1]))
        assert rig.cached(ADAPTED, lora_name="sql") == left
