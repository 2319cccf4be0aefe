"""A trace as the simulator replays it: times in seconds, and prompts as the index's keys."""

from collections.abc import Sequence
from dataclasses import dataclass

from indexer.kernel import chain_keys, xxh3
from indexer.kernel.packed import hashes_in, pack_hashes
from router.simulation.cache import PrefixCache
from router.telemetry.trace import TRACE_BLOCK, TraceRequest


@dataclass(frozen=True, slots=True)
class Arrival:
    at: float
    length: int
    output: int
    keys: bytes


def arrivals_of(requests: list[TraceRequest], rate: float | None) -> list[Arrival]:
    arrivals = []
    for number, (at, request) in enumerate(
        zip(_arrival_seconds(requests, rate), requests, strict=True)
    ):
        full = request.input_length // TRACE_BLOCK
        names = [f"{id}" for id in request.hash_ids[:full]]
        names += [f"unnamed {number}"] * (full - len(names))
        keys = chain_keys(pack_hashes(xxh3(name.encode()) for name in names))
        arrivals.append(
            Arrival(at, max(1, request.input_length), max(1, request.output_length), keys)
        )
    return arrivals


def pooled_hit_rate(arrivals: Sequence[Arrival], cache_tokens: int) -> float:
    """What one cache as large as the whole fleet's would hit: about the most a router can reach."""
    cache, hit_tokens = PrefixCache(cache_tokens // TRACE_BLOCK), 0
    for arrival in arrivals:
        blocks = hashes_in(arrival.keys)
        hits = min(cache.hit_blocks(blocks), (arrival.length - 1) // TRACE_BLOCK)
        cache.admit(blocks[:hits], len(blocks) - hits)
        cache.name(blocks[hits:])
        cache.release(blocks, 0)
        hit_tokens += hits * TRACE_BLOCK
    return hit_tokens / sum(arrival.length for arrival in arrivals)


def _arrival_seconds(requests: list[TraceRequest], rate: float | None) -> list[float]:
    """From 0, rescaled to `rate` requests a second if that is given."""
    first, span = requests[0].timestamp, requests[-1].timestamp - requests[0].timestamp
    if rate and not span:
        return [number / rate for number in range(len(requests))]
    scale = len(requests) / rate / span if rate else 1e-3
    return [(request.timestamp - first) * scale for request in requests]
