"""One engine with chunked prefill and continuous batching, as a discrete-event model."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from indexer import Event, Removed, Stored
from indexer.kernel import pack_hashes
from router.engines.gauges import Gauges
from router.simulation.cache import PrefixCache
from router.simulation.offload import CpuTier
from router.telemetry.trace import TRACE_BLOCK

CHUNK_TOKENS = 8192
MAX_RUNNING = 256


class Hardware(NamedTuple):
    """A step takes `step` + `token` a token + `pair` an attention pair + `read` a KV token read."""

    step: float
    token: float
    pair: float
    read: float
    cache_tokens: int
    load: float = 0.0
    """The seconds to copy a token's KV from the CPU tier to the GPU."""
    cpu_tokens: int = 0
    token_bytes: int = 0
    """The size of a token's KV."""

    def at_speed(self, speed: float) -> "Hardware":
        step, token, pair, read = (seconds / speed for seconds in self[:4])
        return self._replace(step=step, token=token, pair=pair, read=read, load=self.load / speed)

    def seconds_alone(self, cached: int, length: int, output: int) -> float:
        """What a request takes on an idle worker."""
        tokens = length - min(cached, (length - 1) // TRACE_BLOCK * TRACE_BLOCK)
        prefill = tokens * (self.token + self.pair * (length - tokens / 2))
        decode_step = self.step + self.token + self.read * (length + output / 2)
        return math.ceil(tokens / CHUNK_TOKENS) * self.step + prefill + (output - 1) * decode_step


# Estimates from the hardware's specifications, not measurements.
HARDWARE = {
    "8b": Hardware(6e-3, 27e-6, 1.2e-9, 47e-9, 430_000, 5e-6, token_bytes=128 << 10),
    "70b": Hardware(10e-3, 42e-6, 0.75e-9, 15e-9, 1_300_000, 2e-6, token_bytes=320 << 10),
}


@dataclass(slots=True, eq=False)
class Job:
    arrived_at: float
    length: int
    output: int
    blocks: Sequence[int]
    """The keys of its full blocks, which also serve as the engine's hashes."""
    pause: float = 0.0
    ideal_seconds: float = 0.0
    """What it would take alone, with a perfect cache."""
    cached: int = 0
    computed: int = 0
    private_blocks: int = 0
    began_at: float = math.nan
    first_token_at: float = math.nan
    finished_at: float = math.nan


class Observer(Protocol):
    def first_token(self, job: Job, now: float) -> None: ...
    def finished(self, job: Job, now: float) -> None: ...


@dataclass(slots=True)
class _Plan:
    """One step with prefill in it, or a run of steps that only decode."""

    started_at: float
    step_seconds: float
    steps: int
    chunks: list[tuple[Job, int]] = field(default_factory=list)


class SimulatedEngine:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self.cache = PrefixCache(hardware.cache_tokens // TRACE_BLOCK)
        self._cpu = CpuTier(hardware.cpu_tokens // TRACE_BLOCK) if hardware.cpu_tokens else None
        self._loading_seconds = 0.0
        self.waiting: deque[Job] = deque()
        self.pulling: set[Job] = set()
        """Those whose prefix is on its way from a peer. vLLM counts them as waiting."""
        self.events: list[Event] = []
        self.busy_until = math.inf
        self._prefilling: list[Job] = []
        self._decoding: list[tuple[int, int, Job]] = []  # by the step at which each ends
        self._steps = self._kv_tokens = 0
        self._plan: _Plan | None = None
        self._order = itertools.count()
        self._aborted: list[Job] = []
        self._timings: defaultdict[str, float] = defaultdict(float)

    @property
    def running(self) -> int:
        return len(self._prefilling) + len(self._decoding)

    def gauges(self) -> Gauges:
        waiting = len(self.waiting) + len(self.pulling)
        return Gauges({0: self.running}, {0: waiting}, timings=dict(self._timings))

    def submit(self, job: Job, now: float) -> None:
        self.waiting.append(job)
        self._replan(now)

    def offer_to(self, puller: "SimulatedEngine", job: Job) -> tuple[int, int]:
        """The range of the job's blocks that the puller lacks, and that this CPU tier has."""
        assert self._cpu and puller._cpu
        reusable = job.blocks[: (job.length - 1) // TRACE_BLOCK]
        start = puller._cpu.reach(reusable, puller.cache.hit_blocks(reusable))
        return start, self._cpu.reach(reusable, start)

    def end_pull(self, job: Job, blocks: int, now: float) -> None:
        """The job's first blocks have arrived in the CPU tier, so it joins the queue."""
        if self._cpu and job in self.pulling:
            self.pulling.remove(job)
            self.events += self._cpu.store(job.blocks[:blocks])
            self.submit(job, now)

    def abort(self, job: Job, now: float) -> None:
        """Its client has left. A running job is dropped when the step under way has ended."""
        if job in self.pulling:
            self.pulling.remove(job)
        elif job in self.waiting:
            self.waiting.remove(job)
        else:
            self._aborted.append(job)
            self._replan(now)

    def _replan(self, now: float) -> None:
        plan = self._plan
        if plan is None:
            self._start_plan(now)
        elif not plan.chunks:  # the run of decode steps ends with the one under way
            plan.steps = min(plan.steps, int((now - plan.started_at) / plan.step_seconds) + 1)
            self.busy_until = plan.started_at + plan.steps * plan.step_seconds

    def complete_plan(self, observer: Observer) -> None:
        """Call at `busy_until`."""
        plan, now = self._plan, self.busy_until
        assert plan is not None
        self._steps += plan.steps
        self._kv_tokens += plan.steps * len(self._decoding)
        self._drop_aborted(plan)
        for job, tokens in plan.chunks:
            self._cache_chunk(job, tokens)
            if job.computed == job.length:
                self._prefilling.remove(job)
                job.first_token_at = now
                if self._cpu:
                    self.events += self._cpu.store(job.blocks)
                self._kv_tokens += job.length + 1
                last_step = self._steps + job.output - 1
                heapq.heappush(self._decoding, (last_step, next(self._order), job))
                observer.first_token(job, now)
        while self._decoding and self._decoding[0][0] <= self._steps:
            job = heapq.heappop(self._decoding)[2]
            job.finished_at = now
            self._kv_tokens -= job.length + job.output
            self.cache.release(job.blocks, job.private_blocks)
            self._note_timings(job)
            observer.finished(job, now)
        self._start_plan(now)

    def _drop_aborted(self, plan: _Plan) -> None:
        for job in self._aborted:
            if job in self._prefilling:
                self._prefilling.remove(job)
                plan.chunks = [chunk for chunk in plan.chunks if chunk[0] is not job]
            else:
                entry = next(entry for entry in self._decoding if entry[2] is job)
                self._decoding.remove(entry)
                heapq.heapify(self._decoding)
                self._kv_tokens -= job.length + job.output - (entry[0] - self._steps)
            self.cache.release(job.blocks[: job.computed // TRACE_BLOCK], job.private_blocks)
        self._aborted.clear()

    def _note_timings(self, job: Job) -> None:
        timings = self._timings
        timings["requests"] += 1
        timings["prefill_seconds"] += job.first_token_at - job.began_at
        timings["prefill_tokens"] += job.length - job.cached
        timings["decode_seconds"] += job.finished_at - job.first_token_at
        timings["output_tokens"] += job.output

    def _start_plan(self, now: float) -> None:
        hardware, decoding = self._hardware, len(self._decoding)
        seconds = hardware.step + hardware.token * decoding + hardware.read * self._kv_tokens
        chunks: list[tuple[Job, int]] = []
        budget = CHUNK_TOKENS - decoding
        while budget > 0 and (len(chunks) < len(self._prefilling) or self._admit_next(now)):
            job = self._prefilling[len(chunks)]
            tokens = min(budget, job.length - job.computed)
            seconds += tokens * (hardware.token + hardware.pair * (job.computed + tokens / 2))
            chunks.append((job, tokens))
            budget -= tokens
        if chunks:
            self._plan = _Plan(now, seconds + self._loading_seconds, 1, chunks)
            self._loading_seconds = 0.0
        elif decoding:
            steps = self._decoding[0][0] - self._steps
            self._plan = _Plan(now, seconds + hardware.read * decoding * (steps - 1) / 2, steps)
        else:
            self._plan = None
        self.busy_until = (
            now + self._plan.steps * self._plan.step_seconds if self._plan else math.inf
        )

    def _admit_next(self, now: float) -> bool:
        if not self.waiting or self.running >= MAX_RUNNING:
            return False
        job = self.waiting[0]
        hits = job.blocks[: min(self.cache.hit_blocks(job.blocks), (job.length - 1) // TRACE_BLOCK)]
        fresh = -(-(job.length + job.output) // TRACE_BLOCK) - len(hits)
        # A request larger than the whole cache runs alone, rather than never.
        if self.running and not self.cache.fits(hits, fresh):
            return False
        if evicted := self.cache.admit(hits, fresh):
            self.events.append(Removed(pack_hashes(evicted)))
        job.cached = job.computed = len(hits) * TRACE_BLOCK
        job.private_blocks = fresh
        job.began_at = now
        if self._cpu:
            reusable = job.blocks[: (job.length - 1) // TRACE_BLOCK]
            loaded = self._cpu.reach(reusable, len(hits)) * TRACE_BLOCK - job.cached
            self._cache_chunk(job, loaded)
            self._loading_seconds += loaded * self._hardware.load
            job.cached += loaded
        self._prefilling.append(self.waiting.popleft())
        return True

    def _cache_chunk(self, job: Job, tokens: int) -> None:
        start = job.computed // TRACE_BLOCK
        job.computed += tokens
        blocks = job.blocks[start : job.computed // TRACE_BLOCK]
        job.private_blocks -= len(blocks)
        if new := pack_hashes(blocks[self.cache.name(blocks) :]):
            self.events.append(Stored(new, block_size=TRACE_BLOCK, dense=True, keys=new))
