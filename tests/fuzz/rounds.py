"""The fuzzer's rounds. `python -m tests.fuzz` runs them beside the instrumented kernel."""

import ctypes
import random
import sys
from collections import Counter
from pathlib import Path

from indexer.events.decode import BadBatch
from indexer.ingest.snapshot import BadSnapshot
from indexer.kernel import BlockTable, Radix, _kernel, block_keys, xxh3
from tests.fuzz import inputs
from tests.fuzz.oracles import (
    check_count_values,
    check_cut_tokens,
    check_segments,
    check_split_batch,
)
from tests.indexer.rig import Rig, sweep
from tests.support.events import stored_prompt

KNOWN = list(range(64))
_sanitizer = ctypes.CDLL(None)
_BYTES_HEADER = bytes.__basicsize__ - 1


class Fenced:
    """Python ends bytes with a NUL, which would hide a read of one byte too many."""

    def __init__(self, data):
        self.data = data
        self.nul = ctypes.c_void_p(id(data) + _BYTES_HEADER + len(data)), ctypes.c_size_t(1)

    def __enter__(self):
        if len(self.data) > 1:  # shorter ones are shared by the whole interpreter
            _sanitizer["__asan_poison_memory_region"](*self.nul)
        return self.data

    def __exit__(self, *_):
        _sanitizer["__asan_unpoison_memory_region"](*self.nul)


def fuzz_json(rng, tally):
    for _ in range(4):
        with Fenced(inputs.mutate(rng, inputs.random_body(rng))) as body:
            tally["bodies cut" if check_cut_tokens(body) else "bodies left"] += 1


def fuzz_hashing(rng):
    with Fenced(rng.randbytes(rng.choice([rng.randrange(300), rng.randrange(3000)]))) as data:
        xxh3(data, rng.getrandbits(64))
        check_count_values(data)
    check_segments(rng)
    with Fenced(rng.randbytes(4 * rng.randrange(200))) as tokens:
        media = {rng.randint(-1, 5): rng.randbytes(8 * rng.randrange(4))}
        block_keys(tokens, rng.choice([1, 3, 64, 2**31 - 1]), rng.randrange(2), 0, None, media)


def fuzz_events(rng, rig, tally):
    rig.send(stored_prompt(KNOWN))
    for _ in range(3):
        with Fenced(inputs.mutate(rng, inputs.random_batch(rng))) as payload:
            tally["batches split" if check_split_batch(payload) else "batches refused"] += 1
            try:
                applied, _ = rig.send_payload(payload)
            except BadBatch:
                continue
        tally["events applied"] += applied
        rig.views(KNOWN)


def fuzz_snapshot(rng, saved, rig, tally):
    payloads = inputs.snapshot_payloads(saved)
    at = rng.choice([0, rng.randrange(len(payloads))])
    payloads[at] = inputs.mutate(rng, payloads[at])
    for data in (inputs.mutate(rng, saved), inputs.framed_snapshot(payloads)):
        try:
            rig.load(data)
        except BadSnapshot:
            tally["snapshots refused"] += 1
        else:
            tally["snapshots loaded"] += 1
            rig.views(KNOWN)
            rig.saved()


def fuzz_tables(rng):
    """Enough entries for shards to grow, move entries between groups, and shrink."""
    radix, names = Radix(), BlockTable()
    tables = [BlockTable(radix, owner, 1) for owner in range(3)]
    tables[0].report_names_to(names)
    pool = rng.randbytes(8 * 20_000)

    def some(count):
        start = 8 * rng.randrange(20_000 - count)
        return pool[start : start + 8 * count]

    for step in range(40):
        table, count = rng.choice(tables), rng.randrange(5_000)
        if rng.random() > step / 40:
            table.add(some(count), some(count), rng.randrange(2))
        else:
            table.remove(some(count))
        table.cap_copies(some(100), rng.randrange(2))
        radix.walk(some(100), 100, 1)
        assert radix.entries == sum(map(len, tables))
    for table in tables:
        while not table.sweep(rng.randint(1, 2_000)):
            pass
    assert (len(radix), radix.entries) == (0, 0)


def play(seed, tally):
    rng, first = random.Random(seed), Rig()
    second = Rig(first.index)
    fuzz_json(rng, tally)
    fuzz_hashing(rng)
    fuzz_events(rng, first, tally)
    fuzz_snapshot(rng, first.saved(), second, tally)
    if seed % 200 == 0:
        fuzz_tables(rng)
    for rig in (first, second):
        rig.index.remove_rank(rig.rank)
    sweep(first.index)
    assert len(first.index.radix_tables.radix) == 0


def main(first_seed, rounds):
    assert Path(_kernel.__file__).is_relative_to(Path.cwd()), "this is the normal kernel"
    tally = Counter()
    with open("round", "wb", buffering=0) as progress:
        for seed in range(first_seed, first_seed + rounds):
            progress.seek(0)
            progress.write(b"%-24d" % seed)
            play(seed, tally)
    print(f"{rounds} rounds passed:", ", ".join(f"{n} {x}" for x, n in sorted(tally.items())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
