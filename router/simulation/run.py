"""Replays a trace through the real index, scheduler and tracker, against modelled engines."""

import math
from collections import deque
from collections.abc import Callable, Sequence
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
from router.prompts.apis import COMPLETIONS
from router.prompts.body import ParsedRequest
from router.responses.homes import ResponseHomes
from router.scheduling.chooser import POLICIES, Chooser
from router.scheduling.scheduler import Scheduler
from router.scheduling.submission import Assignment
from router.scheduling.tracker import RequestTracker, TrackerDependencies
from router.scheduling.usage import Usage
from router.simulation.baselines import READ_ACTIVE_BLOCKS, RULES, WorkerState, as_policy
from router.simulation.engine import Hardware, Job, SimulatedEngine
from router.simulation.results import Result
from router.simulation.workload import Arrival, OpenLoop, Workload
from router.telemetry.history import DecisionHistory
from router.telemetry.trace import TRACE_BLOCK

POLICY_NAMES = (*POLICIES, *RULES)
EVENT_DELAY_SECONDS = 0.05
_MODEL = "simulated"


class NothingCounted(ValueError):
    pass


class Simulation:
    """Owns the clock and the modelled engines, and is the scheduler's front end.

    The router learns only what it could in service: events, first tokens and finished replies.
    """

    def __init__(
        self,
        policy: str,
        hardware: Sequence[Hardware],
        *,
        hold: bool = True,
        admission: bool = True,
    ) -> None:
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
        options = RouterOptions(
            hold=hold and policy == "balanced", admission=admission, max_requests=2**31
        )
        self._scheduler = Scheduler(Chooser(fleet, policy, {policy: rule}), history, options)
        self._tracking = TrackerDependencies(self._scheduler, fleet, history, ResponseHomes())
        self._in_flight: dict[Job, tuple[Arrival, RequestTracker]] = {}
        self._counts_blocks = policy in READ_ACTIVE_BLOCKS
        self._workload: Workload = OpenLoop([])
        self._undelivered: deque[tuple[float, Target, Batch]] = deque()
        self._now = 0.0
        self.finished_jobs: list[Job] = []
        self._served = dict.fromkeys(self._workers, 0)
        self._rejected = 0

    def run(self, arrivals: Sequence[Arrival]) -> Result:
        return self.play(OpenLoop(arrivals))

    def play(
        self, workload: Workload, on_progress: Callable[[float], None] = lambda share: None
    ) -> Result:
        self._workload = workload
        targets = list(self._workers)
        engines = [state.engine for state in self._workers.values()]
        while not workload.is_over:
            ends = [engine.busy_until for engine in engines]
            step_at = min(ends)
            arrival_at = workload.next_at
            self._advance(min(step_at, arrival_at, self._scheduler.next_wake))
            if self._now == step_at:
                number = ends.index(step_at)
                engines[number].complete_plan(self)
                self._publish(targets[number])
            elif self._now == arrival_at:
                self._arrive(workload.take())
                on_progress(workload.progress)
            else:
                self._scheduler.tick(self._now)
        if not self.finished_jobs:
            raise NothingCounted
        served = list(self._served.values())
        return Result.of(self.finished_jobs, self._rejected, served, workload.turns_a_second)

    def first_token(self, job: Job, now: float) -> None:
        _, tracker = self._in_flight[job]
        decision = tracker.assignment.decision
        self._workers[decision.target].pending_tokens -= job.length - decision.overlap_tokens
        tracker.on_first_token(now)

    def finished(self, job: Job, now: float) -> None:
        arrival, tracker = self._in_flight.pop(job)
        state = self._workers[tracker.assignment.decision.target]
        state.requests -= 1
        for block in job.blocks if self._counts_blocks else ():
            state.active_blocks[block] -= 1
            if not state.active_blocks[block]:
                del state.active_blocks[block]
        tracker.on_end(now, Usage(job.length, job.cached, job.output))
        tracker.finish(now)
        if self._workload.counts(arrival):
            self.finished_jobs.append(job)
        self._workload.on_finished(arrival, now)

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
        prompt = Prompt.from_keys(arrival.keys, Shape(TRACE_BLOCK), arrival.length)
        request = ParsedRequest(COMPLETIONS, Question(_MODEL, prompt), streams=True)
        tracker = RequestTracker(self._tracking, request, self._now)
        send = partial(self._send, arrival, tracker)
        try:
            if assignment := tracker.submit(send, self._now):
                send(assignment)
        except RouterError as error:
            send(error)

    def _send(
        self, arrival: Arrival, tracker: RequestTracker, outcome: Assignment | RouterError
    ) -> None:
        counts = self._workload.counts(arrival)
        if isinstance(outcome, RouterError):
            self._rejected += counts
            self._workload.on_refused(arrival, self._now)
            return
        decision = outcome.decision
        state = self._workers[decision.target]
        ideal = state.hardware.seconds_alone(arrival.known_tokens, arrival.length, arrival.output)
        blocks = list(hashes_in(arrival.keys))
        job = Job(arrival.at, arrival.length, arrival.output, blocks, arrival.pause, ideal)
        self._in_flight[job] = (arrival, tracker)
        tracker.on_status(200)
        state.requests += 1
        state.pending_tokens += job.length - decision.overlap_tokens
        if self._counts_blocks:
            state.active_blocks.update(job.blocks)
        state.engine.submit(job, self._now)
        self._served[decision.target] += counts
        self._publish(decision.target)
