"""Replays a trace through the real index, scheduler and tracker, against modelled engines."""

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
from router.policy.decision import Question
from router.prompts.body import COMPLETIONS, ParsedRequest
from router.responses.homes import ResponseHomes
from router.scheduling.chooser import POLICIES, Chooser
from router.scheduling.scheduler import Scheduler
from router.scheduling.submission import Assignment
from router.scheduling.tracker import RequestTracker, TrackerDependencies
from router.scheduling.usage import Usage
from router.simulation.baselines import RULES, WorkerState, as_policy
from router.simulation.engine import Hardware, Job, SimulatedEngine
from router.simulation.workload import Arrival
from router.telemetry.history import DecisionHistory
from router.telemetry.trace import TRACE_BLOCK

POLICY_NAMES = (*POLICIES, *RULES)
EVENT_DELAY_SECONDS = 0.05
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
    """Owns the clock and the modelled engines, and is the scheduler's front end.

    The router learns only what it could in service: events, first tokens and finished replies.
    """

    def __init__(self, policy: str, hardware: Sequence[Hardware], *, hold: bool = True) -> None:
        fleet = Fleet(Index(), max_ranks=len(hardware))
        self._workers: dict[Target, WorkerState] = {}
        for number, machine in enumerate(hardware):
            spec = WorkerSpec(
                id=str(number),
                model=_MODEL,
                block_size=TRACE_BLOCK,
                capacity_tokens=machine.cache_tokens,
            )
            target = fleet.add(spec).target(0)
            self._workers[target] = WorkerState(SimulatedEngine(machine), machine)
        rule = as_policy(RULES[policy], self._workers) if policy in RULES else POLICIES[policy]
        history = DecisionHistory(fleet)
        history.next_sample_at = math.inf  # There is no dashboard to take samples for.
        # The other policies are baselines, and stand for routers that hold nothing.
        options = RouterOptions(hold=hold and policy == "balanced", max_requests=2**31)
        self._scheduler = Scheduler(Chooser(fleet, policy, {policy: rule}), history, options)
        self._tracking = TrackerDependencies(self._scheduler, fleet, history, ResponseHomes())
        self._in_flight: dict[Job, RequestTracker] = {}
        self._undelivered: deque[tuple[float, Target, Batch]] = deque()
        self._now = 0.0
        self.finished_jobs: list[Job] = []
        self._served = dict.fromkeys(self._workers, 0)
        self._rejected = 0

    def run(
        self, arrivals: Sequence[Arrival], on_progress: Callable[[], None] = lambda: None
    ) -> Result:
        upcoming = deque(arrivals)
        workers = list(self._workers.items())
        while upcoming or self._in_flight or self._scheduler.queue.size:
            target, state = min(workers, key=lambda worker: worker[1].engine.busy_until)
            step_at = state.engine.busy_until
            arrival_at = upcoming[0].at if upcoming else math.inf
            self._advance(min(step_at, arrival_at, self._scheduler.next_wake))
            if self._now == step_at:
                state.engine.complete_plan(self)
                self._publish(target)
            elif self._now == arrival_at:
                self._arrive(upcoming.popleft())
                on_progress()
            else:
                self._scheduler.tick(self._now)
        return self._result()

    def first_token(self, job: Job, now: float) -> None:
        tracker = self._in_flight[job]
        decision = tracker.assignment.decision
        self._workers[decision.target].pending_tokens -= job.length - decision.overlap_tokens
        tracker.on_first_token(now)

    def finished(self, job: Job, now: float) -> None:
        tracker = self._in_flight.pop(job)
        state = self._workers[tracker.assignment.decision.target]
        state.requests -= 1
        for block in job.blocks:
            state.active_blocks[block] -= 1
            if not state.active_blocks[block]:
                del state.active_blocks[block]
        tracker.on_end(now, Usage(job.length, job.cached, job.output))
        tracker.finish(now)
        self.finished_jobs.append(job)

    def _advance(self, now: float) -> None:
        self._now = now
        while self._undelivered and self._undelivered[0][0] <= now:
            due_at, target, batch = self._undelivered.popleft()
            target.stream.apply(batch, target.stream.next_seq, due_at)
        if now < self._scheduler.next_wake:  # The service also ticks between wakes.
            self._scheduler.tick(now)

    def _publish(self, target: Target) -> None:
        engine = self._workers[target].engine
        if engine.events:
            self._undelivered.append(
                (self._now + EVENT_DELAY_SECONDS, target, Batch(engine.events))
            )
            engine.events = []

    def _arrive(self, arrival: Arrival) -> None:
        job = Job(arrival.at, arrival.length, arrival.output, list(hashes_in(arrival.keys)))
        prompt = Prompt.from_keys(arrival.keys, Shape(TRACE_BLOCK), arrival.length)
        request = ParsedRequest(COMPLETIONS, Question(_MODEL, prompt), streams=True)
        tracker = RequestTracker(self._tracking, request, self._now)
        send = partial(self._send, job, tracker)
        try:
            if assignment := tracker.submit(send, self._now):
                send(assignment)
        except RouterError as error:
            send(error)

    def _send(self, job: Job, tracker: RequestTracker, outcome: Assignment | RouterError) -> None:
        if isinstance(outcome, RouterError):
            self._rejected += 1
            return
        decision = outcome.decision
        self._in_flight[job] = tracker
        tracker.on_status(200)
        state = self._workers[decision.target]
        state.requests += 1
        state.pending_tokens += job.length - decision.overlap_tokens
        state.active_blocks.update(job.blocks)
        state.engine.submit(job, self._now)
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
