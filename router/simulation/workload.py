"""A trace as the simulator replays it: times in seconds, and prompts as the index's keys."""

import bisect
import functools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from indexer.kernel import chain_keys, hashes_in, pack_hashes, xxh3
from router.simulation.cache import PrefixCache
from router.telemetry.trace import TRACE_BLOCK, TraceRequest


@dataclass(frozen=True, slots=True)
class Arrival:
    at: float
    length: int
    output: int
    keys: bytes
    known_tokens: int = 0
    """A perfect cache would have these."""
    pause: float = 0.0
    """How long its user waited after the previous reply."""
    user: int = 0


class Workload(Protocol):
    """Says which request arrives next, and which of them count in the figures."""

    @property
    def next_at(self) -> float: ...
    @property
    def is_over(self) -> bool: ...
    @property
    def progress(self) -> float: ...
    @property
    def turns_a_second(self) -> float: ...
    @property
    def counted_span(self) -> tuple[float, float]: ...
    def take(self) -> Arrival: ...
    def counts(self, arrival: Arrival) -> bool: ...
    def on_refused(self, arrival: Arrival, now: float) -> None: ...
    def on_finished(self, arrival: Arrival, now: float) -> None: ...


class OpenLoop:
    """Requests arrive at the trace's times, however slow the replies. None is tried again."""

    def __init__(self, arrivals: Sequence[Arrival]) -> None:
        self.counted = arrivals
        self._taken = 0
        self._refused = 0
        self._finished = 0
        self._finished_at = 0.0

    @property
    def next_at(self) -> float:
        return self.counted[self._taken].at if self._taken < len(self.counted) else math.inf

    @property
    def is_over(self) -> bool:
        return self._finished + self._refused == len(self.counted)

    @property
    def progress(self) -> float:
        return self._taken / len(self.counted)

    @property
    def turns_a_second(self) -> float:
        return self._finished / self._finished_at

    @property
    def counted_span(self) -> tuple[float, float]:
        return 0.0, self.counted[-1].at if self.counted else 0.0

    def take(self) -> Arrival:
        self._taken += 1
        return self.counted[self._taken - 1]

    def counts(self, arrival: Arrival) -> bool:
        return True

    def on_refused(self, arrival: Arrival, now: float) -> None:
        self._refused += 1

    def on_finished(self, arrival: Arrival, now: float) -> None:
        self._finished += 1
        self._finished_at = now


def block_hashes(requests: Sequence[TraceRequest]) -> Iterator[bytes]:
    """For each request, a hash of each full block's id. A block without an id is unique."""
    hash_of = functools.cache(lambda name: xxh3(f"{name}".encode()))
    for number, request in enumerate(requests):
        full = request.input_length // TRACE_BLOCK
        unnamed = [f"unnamed {number}"] * (full - len(request.hash_ids))
        yield pack_hashes(map(hash_of, [*request.hash_ids[:full], *unnamed]))


def leading_blocks_in(known: Container[int], keys: Sequence[int]) -> int:
    """`known` must have every parent of each of its keys."""
    return bisect.bisect_left(keys, True, key=lambda key: key not in known)


def arrivals_of(requests: list[TraceRequest], rate: float | None) -> list[Arrival]:
    arrivals = []
    seen: set[int] = set()
    times = _arrival_seconds([request.timestamp or 0.0 for request in requests], rate)
    for at, request, hashes in zip(times, requests, block_hashes(requests), strict=True):
        keys = chain_keys(hashes)
        known = TRACE_BLOCK * leading_blocks_in(seen, hashes_in(keys))
        seen.update(hashes_in(keys))
        length = max(1, request.input_length)
        arrivals.append(Arrival(at, length, max(1, request.output_length), keys, known))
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


def _arrival_seconds(timestamps: list[float], rate: float | None) -> list[float]:
    """From 0, rescaled to `rate` requests a second if that is given."""
    first = timestamps[0]
    span = timestamps[-1] - first
    if rate and not span:
        return [number / rate for number in range(len(timestamps))]
    scale = len(timestamps) / rate / span if rate else 1e-3
    return [(timestamp - first) * scale for timestamp in timestamps]
