"""How the index's time and memory grow, measured in-process: python benchmarks/scale.py

Synthetic engines store chains of 16-token blocks and evict the oldest, a removal event a block.
Each case runs in a new process, so that memory freed by one cannot hide the growth of the next.
Times are CPU times of decoding and applying; building the batches is left out.
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import sys
import time
from array import array
from collections import deque
from pathlib import Path

import msgspec
from msgspec import Raw

from indexer.blocks.index import Index, Matcher
from indexer.blocks.rank import EngineTraits
from indexer.events.decode import decode_batch
from indexer.ingest import snapshot
from indexer.ingest.stream import Stream
from indexer.kernel.packed import pack_tokens
from indexer.keys.prompt import Prompt

BLOCK, CHAIN, SHARED = 16, 500, 64  # tokens a block; blocks a chain; blocks that all workers hold
encode = msgspec.msgpack.encode
_rng = random.Random(0)
SYSTEM = [_rng.randrange(150_000) for _ in range(BLOCK * SHARED)]
TAIL = [_rng.randrange(150_000) for _ in range(BLOCK * CHAIN - 1)]
PACKED_TAIL = encode(TAIL)[3:]
REMOVAL = encode({"type": "BlockRemoved", "medium": "GPU", "block_hashes": [2**63]})[:-8]


def array_of(count, items):
    return Raw(b"\xdc" + count.to_bytes(2, "big") + items)


def stored(hashes, parent, tokens):
    fields = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
    return encode({"type": "BlockStored", **fields, "block_size": BLOCK, "medium": "GPU"})


def rss_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


class Fleet:
    """Workers take chains in turn. A chain's number is its first token and seeds its hashes."""

    def __init__(self, workers, blocks):
        self.index, self.capacity = Index(), blocks // CHAIN // workers * workers
        self.streams = [Stream(self.index, EngineTraits()) for _ in range(workers)]
        self.held, self.chains = deque(), 0
        self.cpu_ns = self.longest_step_ns = self.block_events = 0
        for stream in self.streams:
            self.apply(stream, 1, stored(list(range(SHARED)), None, SYSTEM))

    def apply(self, stream, count, events):
        payload = encode([0.0, array_of(count, events), 0])
        started = time.thread_time_ns()
        outcome = stream.apply(decode_batch(payload), stream.next_seq, 0.0)
        step = time.thread_time_ns() - started
        assert outcome == (count, {})
        self.cpu_ns, self.longest_step_ns = self.cpu_ns + step, max(self.longest_step_ns, step)

    def serve(self, chains):
        for number in range(self.chains, self.chains + chains):
            removals = []
            if len(self.held) == self.capacity:
                names = array("Q", random.Random(self.held.popleft()).randbytes(8 * CHAIN))
                removals = [REMOVAL + name.to_bytes(8, "big") for name in reversed(names)]
            names = array("Q", random.Random(number).randbytes(8 * CHAIN)).tolist()
            store = stored(names, SHARED - 1, array_of(BLOCK * CHAIN, encode(number) + PACKED_TAIL))
            self.apply(self.stream_of(number), len(removals) + 1, b"".join(removals) + store)
            self.held.append(number)
            self.block_events += CHAIN + len(removals)
        self.chains += chains

    def stream_of(self, chain):
        return self.streams[chain % len(self.streams)]

    def query_us(self):
        """Keying and walking a held prompt of about 9,000 tokens. Each answer is checked."""
        matcher, times = Matcher(self.index, self.index.ranks.values()), []
        for number in random.Random(0).choices(self.held, k=200):
            prompt = Prompt(pack_tokens([*SYSTEM, number, *TAIL, 0]))
            started = time.thread_time_ns()
            found = matcher.match(prompt)
            times.append(time.thread_time_ns() - started)
            assert found.pop(self.stream_of(number).rank.id)[0] == BLOCK * (SHARED + CHAIN)
            assert [hit[0] for hit in found.values()] == [BLOCK * SHARED] * (len(self.streams) - 1)
        return statistics.median(times) / 1e3


def churn(resident, total):
    """Memory after each tenth of the blocks has been stored, and as many evicted."""
    before, fleet, megabytes = rss_bytes(), Fleet(8, resident), []
    fleet.serve(fleet.capacity)
    for _ in range(10):
        fleet.serve(total // CHAIN // 10)
        megabytes.append(round((rss_bytes() - before) / 1e6, 1))
    fleet.query_us()
    return {
        "resident_blocks": fleet.index.blocks,
        "evicted_blocks": (fleet.chains - fleet.capacity) * CHAIN,
        "ingest_ns_a_block": fleet.cpu_ns / fleet.block_events,
        "last_over_first": megabytes[-1] / megabytes[0],
        "megabytes": megabytes,
    }


def growth(workers, blocks):
    before, fleet = rss_bytes(), Fleet(workers, blocks)
    fleet.serve(fleet.capacity)
    return {
        "workers": workers,
        "blocks": fleet.index.blocks,
        "bytes_a_block": (rss_bytes() - before) / fleet.index.blocks,
        "store_ns_a_block": fleet.cpu_ns / fleet.block_events,
        "longest_step_ms": fleet.longest_step_ns / 1e6,
        "query_us": fleet.query_us(),
    }


def restore(workers, blocks):
    """From snapshots in memory into an empty index, by the wall clock."""
    fleet, saved, pauses, steps = Fleet(workers, blocks), [], [], []
    fleet.serve(fleet.capacity)
    for stream in fleet.streams:
        started = time.thread_time()
        chunks = snapshot.capture(stream, None)
        pauses.append(time.thread_time() - started)
        saved.append(list(chunks))
    expected, fleet.index = fleet.index.blocks, Index()
    fleet.streams = [Stream(fleet.index, EngineTraits()) for _ in saved]
    started, cpu_started = time.perf_counter(), time.thread_time()
    for stream, chunks in zip(fleet.streams, saved, strict=True):
        reader = snapshot.SnapshotReader()
        for chunk in chunks:
            reader.feed(chunk)
        stepped = time.thread_time()
        for _ in reader.finish().load_into(stream):
            steps.append(time.thread_time() - stepped)
            stepped = time.thread_time()
    seconds, cpu_seconds = time.perf_counter() - started, time.thread_time() - cpu_started
    assert fleet.index.blocks == expected
    fleet.query_us()
    return {
        "workers": workers,
        "blocks": expected,
        "snapshot_megabytes": sum(len(chunk) for chunks in saved for chunk in chunks) / 1e6,
        "restore_seconds": seconds,
        "restore_cpu_seconds": cpu_seconds,
        "longest_load_step_ms": 1e3 * max(steps),
        "longest_save_step_ms": 1e3 * max(pauses),
    }


def measure(unit):
    """The cases' sizes are in `unit` blocks."""
    cases = {
        "churn": [(churn, unit, 50 * unit)],
        "blocks": [(growth, 8, size * unit) for size in (1, 2, 5, 10)],
        "workers": [(growth, workers, workers * unit // 50) for workers in (8, 32, 128, 512)],
        "restore": [(restore, workers, 10 * unit) for workers in (8, 64)],
    }
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return {
            name: [pool.apply(function, sizes) for function, *sizes in rows]
            for name, rows in cases.items()
        }


def missed_goals(results):
    if results["churn"][0]["last_over_first"] > 1.1:
        yield "memory grew by more than a tenth under churn"
    if max(row["restore_seconds"] for row in results["restore"]) > 5:
        yield "a restore took more than 5 s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a twentieth of every size")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args()
    results = measure(50_000 if args.quick else 1_000_000)
    if args.json:
        print(json.dumps(results))
    for name, rows in {} if args.json else results.items():
        print(f"\n{name}")
        for key in rows[0]:
            cells = (f"{r[key]:,.2f}" if type(r[key]) is float else str(r[key]) for r in rows)
            print(f"  {key:22}" + "".join(f"{cell:>12}" for cell in cells))
    # At the quick size the allocator's noise is as large as the index.
    if not args.quick and (missed := list(missed_goals(results))):
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
