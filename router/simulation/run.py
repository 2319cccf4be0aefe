"""Replays a trace through the real index, policy and queue, against modelled engines."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from indexer.blocks.index import Index
from indexer.events.model import Batch, Shape
from indexer.kernel.packed import hashes_in
from indexer.keys.prompt import Prompt
from router.config.options import RouterOptions
from router.core.errors import RouterError
from router.fleet.fleet import Fleet
from router.fleet.spec import WorkerSpec
from router.fleet.worker import Target
from router.policy.decision import Decision, Question
from router.scheduling.chooser import POLICIES, Chooser
from router.scheduling.ledger import Ledger, Reservation
from router.scheduling.queue import HoldingQueue
from router.simulation.baselines import RULES, Standing, as_policy
from router.simulation.engine import Hardware, Job, SimulatedEngine
from router.simulation.workload import Arrival
from router.telemetry.trace import TRACE_BLOCK

POLICY_NAMES = (*POLICIES, *RULES)
EVENT_DELAY_SECONDS = 0.05
_RECONSIDER_SECONDS = 0.05
_TURN_SECONDS = 0.001
_MODEL = "simulated"


@dataclass(slots=True)
class Result:
    hit_rate: float
    tpot_mean_s: float
    rejected: int
    sorted_ttfts: list[float]
    served: list[int]
    """Requests, by worker."""

    def ttft_at(self, quantile: float) -> float:
        return self.sorted_ttfts[math.ceil(quantile * len(self.sorted_ttfts)) - 1]

    @property
    def ttft_mean_s(self) -> float:
        return statistics.fmean(self.sorted_ttfts)

    @property
    def ttft_p50_s(self) -> float:
        return self.ttft_at(0.5)

    @property
    def ttft_p99_s(self) -> float:
        return self.ttft_at(0.99)


class Simulation:
    """The policy learns only what a router could: events, first tokens and finished replies."""

    def __init__(self, policy: str, hardware: Sequence[Hardware], *, hold: bool = True) -> None:
        options = RouterOptions(hold=hold and policy == "balanced", max_requests=2**31)
        self._index = Index()
        fleet = Fleet(self._index, max_ranks=len(hardware))
        self._standings: dict[Target, Standing] = {}
        for number, machine in enumerate(hardware):
            spec = WorkerSpec(
                id=str(number),
                model=_MODEL,
                block_size=TRACE_BLOCK,
                capacity_tokens=machine.cache_tokens,
            )
            self._standings[fleet.add(spec).target(0)] = Standing(SimulatedEngine(machine), machine)
        chosen = as_policy(RULES[policy], self._standings) if policy in RULES else POLICIES[policy]
        self._chooser = Chooser(fleet, policy, {policy: chosen})
        self._ledger = Ledger(fleet, options)
        self._ledger.on_freed = self._reconsider_soon
        self._queue = HoldingQueue(self._chooser, options)
        self._in_flight: dict[Job, Reservation] = {}
        self._undelivered: deque[tuple[float, Target, Batch]] = deque()
        self._now = self._reconsider_at = self._housekeeping_at = 0.0
        self.finished_jobs: list[Job] = []
        self._served = dict.fromkeys(self._standings, 0)
        self._rejected = 0

    def run(
        self, arrivals: Sequence[Arrival], on_progress: Callable[[], None] = lambda: None
    ) -> Result:
        upcoming, workers = deque(arrivals), list(self._standings.items())
        while upcoming or self._in_flight or self._queue.size:
            target, standing = min(workers, key=lambda worker: worker[1].engine.busy_until)
            step_at = standing.engine.busy_until
            arrival_at = upcoming[0].at if upcoming else math.inf
            self._advance(
                min(step_at, arrival_at, self._reconsider_at if self._queue.size else math.inf)
            )
            if self._now == step_at:
                standing.engine.complete_plan(self)
                self._publish(target)
            elif self._now == arrival_at:
                self._arrive(upcoming.popleft())
                on_progress()
            if self._queue.size and self._reconsider_at <= self._now:
                self._queue.reconsider(self._now)
                self._reconsider_at = self._now + _RECONSIDER_SECONDS
        return self._result()

    def first_token(self, job: Job, now: float) -> None:
        reservation = self._in_flight[job]
        assert reservation.decision is not None
        self._standings[reservation.target].pending_tokens -= (
            job.length - reservation.decision.overlap_tokens
        )
        self._ledger.first_token(reservation, now)

    def finished(self, job: Job, now: float) -> None:
        reservation = self._in_flight.pop(job)
        standing = self._standings[reservation.target]
        standing.requests -= 1
        for block in job.blocks:
            standing.active_blocks[block] -= 1
            if not standing.active_blocks[block]:
                del standing.active_blocks[block]
        self._ledger.close(reservation, now, output_tokens=job.output)
        self.finished_jobs.append(job)

    def _reconsider_soon(self) -> None:
        # Like the event loop, it takes what happens at one moment together.
        self._reconsider_at = (
            min(self._reconsider_at, self._now + _TURN_SECONDS)
            if self._queue.size
            else self._now + _TURN_SECONDS
        )

    def _advance(self, now: float) -> None:
        self._now = now
        while self._undelivered and self._undelivered[0][0] <= now:
            due_at, target, batch = self._undelivered.popleft()
            target.stream.apply(batch, target.stream.next_seq, due_at)
        if now - self._housekeeping_at >= 1.0:
            self._index.expire(now)
            self._queue.expire(now)
            self._chooser.refresh(now, now - self._housekeeping_at)
            self._housekeeping_at = now

    def _publish(self, target: Target) -> None:
        engine = self._standings[target].engine
        if engine.events:
            self._undelivered.append(
                (self._now + EVENT_DELAY_SECONDS, target, Batch(engine.events))
            )
            engine.events = []

    def _arrive(self, arrival: Arrival) -> None:
        job = Job(arrival.at, arrival.length, arrival.output, list(hashes_in(arrival.keys)))
        question = Question(
            _MODEL, Prompt.from_keys(arrival.keys, Shape(TRACE_BLOCK), arrival.length)
        )
        decision = self._chooser.decide(question, self._now)
        if self._queue.lets_through(decision, self._now):
            self._dispatch(job, decision)
            return
        self._reconsider_soon()
        try:
            self._queue.hold(question, decision, self._now, partial(self._dispatch, job))
        except RouterError:
            self._rejected += 1

    def _dispatch(self, job: Job, decision: Decision | RouterError) -> None:
        if isinstance(decision, RouterError):
            self._rejected += 1
            return
        self._in_flight[job] = self._ledger.reserve(
            decision, self._now, watched=True, expires=False
        )
        standing = self._standings[decision.target]
        standing.requests += 1
        standing.pending_tokens += job.length - decision.overlap_tokens
        standing.active_blocks.update(job.blocks)
        standing.engine.submit(job, self._now)
        self._served[decision.target] += 1
        self._publish(decision.target)

    def _result(self) -> Result:
        jobs = self.finished_jobs
        ttfts = sorted(job.first_token_at - job.arrived_at for job in jobs)
        tpots = [(j.finished_at - j.first_token_at) / (j.output - 1) for j in jobs if j.output > 1]
        return Result(
            sum(job.cached for job in jobs) / sum(job.length for job in jobs),
            statistics.fmean(tpots) if tpots else 0.0,
            self._rejected,
            ttfts,
            list(self._served.values()),
        )
