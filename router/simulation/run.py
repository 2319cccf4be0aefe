"""Replays a trace through the real index, scheduler and requests, against modelled engines."""

import heapq
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from indexer import Batch, Index, Prompt, Shape
from indexer.kernel import hashes_in
from router.engines.apis import COMPLETIONS
from router.engines.usage import Usage
from router.errors import RouterError
from router.fleet.fleet import Fleet
from router.fleet.readings import note_reading
from router.fleet.spec import PeerSpec, WorkerSpec
from router.fleet.worker import Target
from router.options import RouterOptions
from router.requests.parsed import ParsedRequest
from router.requests.request import Request, RequestDependencies
from router.requests.responses.homes import ResponseHomes
from router.requests.states import State
from router.scheduling.chooser import POLICIES, Chooser
from router.scheduling.decision import Decision, Question
from router.scheduling.history import DecisionHistory
from router.scheduling.scheduler import Scheduler
from router.simulation.baselines import READ_ACTIVE_BLOCKS, RULES, WorkerState, as_policy
from router.simulation.clients import Client
from router.simulation.engine import Hardware, Job, SimulatedEngine
from router.simulation.network import Network
from router.simulation.results import Result
from router.simulation.workload import Arrival, OpenLoop, Workload
from router.telemetry.trace import TRACE_BLOCK

POLICY_NAMES = (*POLICIES, *RULES)
EVENT_DELAY_SECONDS = 0.05
_MODEL = "simulated"


class NothingCounted(ValueError):
    pass


@dataclass(slots=True, eq=False)
class _Call:
    """One try by one client."""

    arrival: Arrival
    client: Client
    request: Request | None = None
    """None where the client has only asked where to go."""
    decision: Decision | None = None
    job: Job | None = None
    is_answered: bool = False


class Simulation:
    """Owns the clock and the modelled engines, and is the scheduler's front end.

    The router learns only what it could in service: events, gauges, first tokens and replies.
    """

    def __init__(
        self,
        policy: str,
        hardware: Sequence[Hardware],
        *,
        hold: bool = True,
        admission: bool = True,
        client_of: Callable[[Arrival], Client] = lambda arrival: Client(),
        network_gbits: float | None = None,
        replace_seconds: float | None = None,
    ) -> None:
        """With `network_gbits`, workers pull from each other's CPU tiers over links that fast."""
        fleet = self._fleet = Fleet(Index(), max_ranks=sys.maxsize)
        self._workers: dict[Target, WorkerState] = {}
        self._network = Network(network_gbits) if network_gbits else None
        self._replace_seconds = replace_seconds
        self._served: dict[Target, int] = {}
        for machine in hardware:
            self._add_worker(machine)
        rule = as_policy(RULES[policy], self._workers) if policy in RULES else POLICIES[policy]
        history = DecisionHistory(fleet)
        history.next_sample_at = math.inf  # There is no dashboard to take samples for.
        # The other policies are baselines, and stand for routers that hold nothing.
        options = RouterOptions(
            hold=hold and policy == "balanced", admission=admission, max_requests=2**31
        )
        self._scheduler = Scheduler(Chooser(fleet, policy, {policy: rule}), history, options)
        self._parts = RequestDependencies(self._scheduler, fleet, history, ResponseHomes())
        self._client_of = client_of
        self._may_pull = policy in POLICIES  # The baselines stand for routers that name no peer.
        self._in_flight: dict[Job, _Call] = {}
        self._counts_blocks = policy in READ_ACTIVE_BLOCKS
        self._workload: Workload = OpenLoop([])
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._now = 0.0
        self.finished_jobs: list[Job] = []
        self._rejected = self._abandoned = 0

    def play(
        self, workload: Workload, on_progress: Callable[[float], None] = lambda share: None
    ) -> Result:
        self._workload = workload
        self._read_gauges()
        if self._replace_seconds:  # A fleet that has served nothing yet is not worth replacing.
            self._after(workload.counted_span[0] or self._replace_seconds, self._replace_oldest)
        while not workload.is_over:
            ends = [state.engine.busy_until for state in self._workers.values()]
            step_at = min(ends)
            arrival_at = workload.next_at
            timer_at = self._timers[0][0]
            self._now = min(step_at, arrival_at, timer_at, self._scheduler.next_wake)
            if self._now < self._scheduler.next_wake:  # The service also ticks between wakes.
                self._scheduler.tick(self._now)
            if self._now == timer_at:
                heapq.heappop(self._timers)[2]()
            elif self._now == step_at:
                target = list(self._workers)[ends.index(step_at)]
                self._workers[target].engine.complete_plan(self)
                self._publish(target)
            elif self._now == arrival_at:
                self._arrive(workload.take())
                on_progress(workload.progress)
            else:
                self._scheduler.tick(self._now)
        if not self.finished_jobs:
            raise NothingCounted
        served, rate = list(self._served.values()), workload.turns_a_second
        return Result.of(self.finished_jobs, self._rejected, self._abandoned, served, rate)

    def first_token(self, job: Job, now: float) -> None:
        call = self._in_flight[job]
        self._end_prefill(call)
        call.is_answered = call.client.streams
        if call.request and call.client.streams:
            call.request.on_reply()
            call.request.on_first_token(now)

    def finished(self, job: Job, now: float) -> None:
        call = self._leave_worker(job)
        call.is_answered = True
        if request := call.request:
            if not call.client.streams:
                request.on_reply()
            request.on_end(now, Usage(job.length, job.cached, job.output))
        if self._workload.counts(call.arrival):
            self.finished_jobs.append(job)
        self._workload.on_finished(call.arrival, now)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self._now + seconds, next(self._numbers), action))

    def _add_worker(self, machine: Hardware) -> None:
        id = str(len(self._served))
        spec = WorkerSpec(
            id=id,
            model=_MODEL,
            block_size=TRACE_BLOCK,
            capacity_tokens=machine.cache_tokens,
            peer=PeerSpec(group=_MODEL, host=id) if self._network and machine.cpu_tokens else None,
        )
        target = self._fleet.add(spec).target(0)
        self._workers[target] = WorkerState(SimulatedEngine(machine), machine)
        self._served[target] = 0

    def _replace_oldest(self) -> None:
        assert self._replace_seconds is not None
        if self._now >= self._workload.counted_span[1]:
            return
        oldest = next(target for target in self._workers if not target.worker.spec.draining)
        oldest.worker.spec = oldest.worker.spec.model_copy(update={"draining": True})
        self._add_worker(self._workers[oldest].hardware)
        self._after(self._replace_seconds, partial(self._stop_when_idle, oldest))
        self._after(self._replace_seconds, self._replace_oldest)

    def _stop_when_idle(self, target: Target) -> None:
        if self._workers[target].requests:
            self._after(1.0, partial(self._stop_when_idle, target))
        else:
            del self._workers[target]
            self._fleet.remove(target.worker)

    def _read_gauges(self) -> None:
        for target, state in self._workers.items():
            before, target.worker.gauges = target.worker.gauges, state.engine.gauges()
            note_reading(self._fleet, target.worker, before, self._now)
        self._after(self._scheduler.options.probe_seconds, self._read_gauges)

    def _publish(self, target: Target) -> None:
        engine = self._workers[target].engine
        if engine.events:
            self._after(EVENT_DELAY_SECONDS, partial(self._apply, target, Batch(engine.events)))
            engine.events = []

    def _apply(self, target: Target, batch: Batch) -> None:
        if not target.worker.removed:
            target.stream.apply(batch, target.stream.next_seq, self._now)

    def _arrive(self, arrival: Arrival) -> None:
        call, scheduler, now = _Call(arrival, self._client_of(arrival)), self._scheduler, self._now
        prompt = Prompt.from_keys(arrival.keys, Shape(TRACE_BLOCK), arrival.length)
        question = Question(_MODEL, prompt, may_pull=self._may_pull)
        if call.client.give_up_seconds < math.inf:
            self._after(call.client.give_up_seconds, partial(self._give_up, call))
        if call.client.asks:
            decision = scheduler.decide(question, now)
            scheduler.note_question(question.tenant, decision, now)
            self._send(call, decision)
            return
        parsed = ParsedRequest(COMPLETIONS, question, call.client.streams)
        wait = scheduler.options.max_wait_seconds
        request = call.request = Request(self._parts, parsed, now, max_wait_seconds=wait)
        request.on_released = partial(self._on_released, call, request)
        try:
            request.submit(now)
        except RouterError as error:
            self._on_released(call, request, error)
            return
        if request.state is State.SENT:
            self._send(call, request.decision)

    def _on_released(self, call: _Call, request: Request, refusal: RouterError | None) -> None:
        if refusal is None:
            self._send(call, request.decision)
            return
        call.is_answered = True
        self._rejected += self._workload.counts(call.arrival)
        self._workload.on_refused(call.arrival, self._now)

    def _send(self, call: _Call, decision: Decision) -> None:
        arrival, state = call.arrival, self._workers[decision.target]
        ideal = state.hardware.seconds_alone(arrival.known_tokens, arrival.length, arrival.output)
        blocks = list(hashes_in(arrival.keys))
        job = Job(arrival.at, arrival.length, arrival.output, blocks, arrival.pause, ideal)
        call.decision, call.job = decision, job
        self._in_flight[job] = call
        state.requests += 1
        state.pending_tokens += decision.uncached_tokens
        if self._counts_blocks:
            state.active_blocks.update(job.blocks)
        self._served[decision.target] += self._workload.counts(arrival)
        if decision.pull:
            self._pull(job, decision.pull.source, decision.target)
        else:
            state.engine.submit(job, self._now)
            self._publish(decision.target)

    def _pull(self, job: Job, source: Target, target: Target) -> None:
        assert self._network is not None
        giver, state = self._workers[source].engine, self._workers[target]
        start, end = giver.offer_to(state.engine, job)
        size_bytes = (end - start) * TRACE_BLOCK * state.hardware.token_bytes
        seconds = self._network.transfer(giver, state.engine, size_bytes, self._now)
        state.engine.pulling.add(job)
        self._after(seconds, partial(self._end_pull, job, target, end))

    def _end_pull(self, job: Job, target: Target, blocks: int) -> None:
        if state := self._workers.get(target):  # Its client may have left, and the worker since.
            state.engine.end_pull(job, blocks, self._now)
            self._publish(target)

    def _give_up(self, call: _Call) -> None:
        if call.is_answered:
            return
        if call.job and call.decision:
            if math.isnan(call.job.first_token_at):
                self._end_prefill(call)
            self._leave_worker(call.job)
            self._workers[call.decision.target].engine.abort(call.job, self._now)
        if call.request:
            call.request.finish(self._now)
        self._abandoned += self._workload.counts(call.arrival)
        self._workload.on_refused(call.arrival, self._now)

    def _end_prefill(self, call: _Call) -> None:
        assert call.decision is not None
        self._workers[call.decision.target].pending_tokens -= call.decision.uncached_tokens

    def _leave_worker(self, job: Job) -> _Call:
        call = self._in_flight.pop(job)
        assert call.decision is not None
        state = self._workers[call.decision.target]
        state.requests -= 1
        for block in job.blocks if self._counts_blocks else ():
            state.active_blocks[block] -= 1
            if not state.active_blocks[block]:
                del state.active_blocks[block]
        return call
