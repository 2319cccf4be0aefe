"""Follows one request through its attempts, whatever transport carries it."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial

from router.core.errors import RouterError, WorkerFailed
from router.core.limits import OwnLimits
from router.fleet.fleet import Fleet
from router.fleet.progress import Progress, RequestKind
from router.fleet.worker import Target, Worker
from router.policy.decision import Decision
from router.prompts.body import ParsedRequest
from router.responses.homes import ResponseHomes
from router.scheduling import misrouting
from router.scheduling.faults import Attempts, Failure, Fault, RetryBudget
from router.scheduling.feedback import check_reply
from router.scheduling.first_token import FirstTokenReader
from router.scheduling.scheduler import Scheduler
from router.scheduling.submission import Assignment, Deliver, Submission
from router.scheduling.unscheduled import home_unavailable
from router.scheduling.usage import NO_USAGE, IdReader, Usage, UsageReader
from router.telemetry.history import DecisionHistory
from router.telemetry.recorder import Recorder
from router.telemetry.requests.record import RequestRecord
from router.tenants.tenant import Tenant

log = logging.getLogger(__name__)
_STREAM_FRAMING_EVENTS = 2  # A stream opens with the role and closes with [DONE].
_NO_PROGRESS = Progress()
_request_kind = cache(RequestKind)
_COMMENT = b":"  # An engine's web server sends these even while the engine is stuck.


@dataclass(slots=True)
class TrackerDependencies:
    """The parts that learn from a reply."""

    scheduler: Scheduler
    fleet: Fleet
    history: DecisionHistory
    homes: ResponseHomes
    recorder: Recorder | None = None
    limits: OwnLimits = field(default_factory=OwnLimits)
    retries: RetryBudget = field(default_factory=RetryBudget)


class RequestTracker:
    """Owns what a reply teaches, whose fault a failure is, and whether to try again.

    A front end calls `submit`, then `on_status`, `on_chunk` and `on_end` as the reply comes, or
    `on_failure`. However the request ends it calls `finish`, which releases all that is left.
    """

    def __init__(
        self,
        parts: TrackerDependencies,
        request: ParsedRequest,
        arrived_at: float,
        log_fields: Callable[[], Mapping[str, str | None]] = dict,
        record: RequestRecord | None = None,
    ) -> None:
        self._parts = parts
        self._scheduler = parts.scheduler
        self.request = request
        self.arrived_at = arrived_at
        self._log_fields = log_fields
        self.record = record or RequestRecord()
        self._attempts = Attempts(
            parts.fleet, parts.retries, parts.history.fallbacks, request.question
        )
        self.retry_at = 0.0
        """The next attempt must not be submitted before this time."""
        self.on_worker_lost: Callable[[Worker, str], None] | None = None
        """Set by the front end, which must then end the attempt: its worker never will."""
        self.has_reply_begun = False
        # A batch's first token ends only one of its prefills.
        self._is_watched = request.streams and not request.question.batch.prompts
        self._progress = _NO_PROGRESS
        self._held: Submission | None = None
        self._assignment: Assignment | None = None
        self._open_legs: tuple[Decision, ...] = ()
        self._batches_before: dict[Target, int] = {}
        self._is_served = False
        self._first_token: FirstTokenReader | None = None
        self._reader = UsageReader()
        self._ids: IdReader | None = None

    @property
    def tenant(self) -> Tenant:
        return self.request.tenant

    @property
    def failures(self) -> list[Failure]:
        return self._attempts.failures

    @property
    def assignment(self) -> Assignment:
        assert self._assignment is not None
        return self._assignment

    def submit(self, deliver: Deliver, now: float) -> Assignment | None:
        """Begin an attempt. None if it is held, and `deliver` then gets the outcome."""

        def on_outcome(outcome: Assignment | RouterError) -> None:
            self._held = None
            if isinstance(outcome, Assignment):
                self._begin(outcome, now + outcome.held_seconds)
            deliver(outcome)

        self._parts.limits.check_room(len(self._scheduler.ledger.open), now)
        is_retry = self._assignment is not None
        submission = Submission(
            self.request.question, self._is_watched, on_outcome, is_retry=is_retry
        )
        if assignment := self._scheduler.submit(submission, now):
            self._begin(assignment, now)
        else:
            self._held = submission
            self.record.held_since = now
        return assignment

    def on_prefill_reply(self, body: bytes, now: float) -> None:
        """The prefill worker of a split request has answered with success."""
        decision, reservation, _ = self.assignment
        assert decision.prefill is not None and reservation.lease is not None
        self._scheduler.first_token(reservation.lease, now)
        reader = UsageReader()
        reader.feed(body)
        self._learn(decision.prefill, reader.usage, now)
        decision.prefill.target.worker.health.progress.open.pop(self, None)
        if decision.target.worker.needs_prefiller:  # SGLang answers only after its hand-over.
            self._scheduler.release(reservation.lease, now)

    def on_no_handover(self, now: float) -> None:
        """The prefill worker offered no blocks, so the decoder computes the prompt itself."""
        self._parts.history.fallbacks["no_handover"] += 1
        if lease := self.assignment.reservation.lease:
            self._scheduler.release(lease, now)

    def fault_of_refusal(self, leg: Decision, status: int, body: bytes) -> Fault | None:
        """For a status in `REFUSALS`: None if it is the client's to read."""
        fleet = self._parts.fleet
        misrouting.note_refusal(fleet, leg)
        if cause := misrouting.correct(fleet, self.request.question, leg, status, body):
            self._parts.history.fallbacks[cause] += 1
            return Fault.MISROUTED
        return None

    def on_status(self, status: int) -> None:
        """The reply that the client will get has begun."""
        worker = self.assignment.decision.target.worker
        self._is_served = status < 300
        self.has_reply_begun = True
        if self._is_served:
            self._progress = worker.health.progress
            if self.request.streams:
                self._first_token = FirstTokenReader(self.request.api.name)
            if self.request.is_stored:
                self._ids = IdReader()
            return
        if status in misrouting.REFUSALS:
            misrouting.note_refusal(self._parts.fleet, self.assignment.decision)
        if status == 401 and worker.client and worker.client.key:
            worker.health.request_refused = True

    def on_chunk(self, chunk: bytes) -> None:
        """This runs for every streamed token, so it reads the clock itself, and only once."""
        if self._first_token is None:
            if chunk[:1] != _COMMENT:
                self._progress.outputs += 1
        elif self._first_token.feed(chunk):
            self.on_first_token(time.monotonic())
        if self._ids and (id := self._ids.feed(chunk)):
            self._parts.homes.note(id, self.assignment.decision.target.worker.id, self.tenant.name)
        self._reader.feed(chunk)

    def on_first_token(self, now: float) -> None:
        self._first_token = None
        self._progress.outputs += 1
        self._attempts.on_served(self.assignment.decision.target.worker, now)
        if self._is_watched:
            self._scheduler.first_token(self.assignment.reservation, now)
        self.record.first_token_at = now
        self._parts.history.first_token_seconds.observe(now - self.arrived_at)

    def on_end(self, now: float, usage: Usage | None = None) -> None:
        """The reply is whole. `usage` is for a front end that passes no chunks."""
        if not self._is_served:
            return
        decision = self.assignment.decision
        self._first_token = None
        self._attempts.on_served(decision.target.worker, now)
        usage = usage or self._reader.usage
        output_tokens = usage.output_tokens or max(0, self._reader.events - _STREAM_FRAMING_EVENTS)
        if self.request.streams and not output_tokens:  # vLLM refuses inside a stream's 200.
            misrouting.note_refusal(self._parts.fleet, decision)
        # A decoder counts the blocks that it pulled as cached, and those are not its own hits.
        self._learn(decision, None if decision.prefill else usage, now)
        if (prefill := decision.prefill) and self in prefill.target.worker.health.progress.open:
            self._learn(prefill, usage, now)  # SGLang's decoder repeats the prefill worker's hit.
        if recorder := self._parts.recorder:
            arrived_at = time.time() - (now - self.arrived_at)
            recorder.note(decision.context.prompt, arrived_at, output_tokens)
        self.record.output_tokens = output_tokens or usage.output_tokens
        self._release(now, output_tokens)

    def on_failure(self, worker: Worker, why: str, now: float, fault: Fault) -> bool:
        """An attempt failed before the client got anything. Return whether to submit again."""
        self.on_last_failure(worker, why, now, fault)
        retry_at = self._attempts.next_at(now)
        self.retry_at = retry_at or 0.0
        return retry_at is not None

    def on_last_failure(self, worker: Worker, why: str, now: float, fault: Fault) -> None:
        """An attempt failed, and the front end cannot make another."""
        if fault is Fault.OWN_LIMIT:
            self._parts.limits.reached(why, now)
        elif fault is not Fault.BUSY:
            log.warning("Worker %s failed a request: %s", worker.id, why, extra=self._log_fields())
        self.record.on_attempt_failed(why, now)
        self._attempts.note(worker, why, fault, now)
        self._release(now)

    def on_cut(
        self, why: str, now: float, fault: Fault = Fault.FAILED, by: Worker | None = None
    ) -> None:
        """The worker broke off a reply that the client has begun to get."""
        self._parts.history.fallbacks["stream_cut"] += 1
        worker = by or self.assignment.decision.target.worker
        self.on_last_failure(worker, f"its reply was cut: {why}", now, fault)

    def on_rerouted(self, why_unfit: Callable[[Worker], str | None], now: float) -> bool:
        """A gateway used another worker, the only one that is fit. Return whether it is ours."""
        self.on_unattributed("gateway_rerouted", now)
        self.request.question.why_unfit = why_unfit
        self.request.is_comparable = False  # Its own blocks may be in the index by now.
        try:
            assignment = self._scheduler.submit(
                Submission(self.request.question, self._is_watched), now
            )
        except RouterError:
            return False
        assert assignment is not None
        self._begin(assignment, now)
        return True

    def on_unattributed(self, fallback: str, now: float) -> None:
        """The reply is not the assigned worker's, so it teaches nothing and blames nobody."""
        self._parts.history.fallbacks[fallback] += 1
        self._release(now)

    def may_reconnect(self, worker: Worker) -> bool:
        """A burst can overflow the accept queue of a healthy worker, before anything is sent."""
        self._parts.history.fallbacks["reconnected"] += worker.health.passed_last_check
        return worker.health.passed_last_check

    def error(self) -> RouterError:
        """What to tell a client whose every attempt failed without a reply."""
        if self.failures[-1].fault is Fault.OWN_LIMIT:
            return self._parts.limits.refusal()
        if home := self.request.question.bound_to:
            return home_unavailable(home, f"failing ({self.failures[-1].why})")
        causes = "; ".join(f"{failure.worker.id}: {failure.why}" for failure in self.failures)
        return WorkerFailed("worker_failed", f"No worker answered ({causes}). Check their logs.")

    def finish(self, now: float) -> None:
        if self._held:
            self._scheduler.cancel(self._held, now)
            self._held = None
        # OpenAI's clients leave as soon as they have read the last event, before the reply ends.
        if self in self._progress.open and self._reader.has_read_last_event(self.request.api.name):
            self.record.is_answered = True
            self.on_end(now)
        if self._assignment and (self._first_token or not self.has_reply_begun):
            # Clients that give up early must not hide a worker that has stopped.
            progress = self._assignment.decision.target.worker.health.progress
            progress.is_owed |= self in progress.open
        self._release(now)

    def _begin(self, assignment: Assignment, now: float) -> None:
        self._assignment = assignment
        self.record.on_assigned(assignment.decision, assignment.held_seconds, now)
        if self._attempts.failures:
            self._parts.history.fallbacks["retried"] += 1
        else:
            self._parts.retries.note_request()
        request = self.request
        decision = assignment.decision
        self._open_legs = (decision, decision.prefill) if decision.prefill else (decision,)
        for leg in self._open_legs:
            worker = leg.target.worker
            leg.omits_rank = worker.numbering.is_refused or request.question.omits_rank
            self._batches_before[leg.target] = leg.target.stream.batches
            progress = worker.health.progress
            progress.open[self] = partial(self._abandon, worker)
            progress.kind = _request_kind(request.api.name, request.streams)

    def _abandon(self, worker: Worker, why: str) -> None:
        if self.on_worker_lost:
            self.on_worker_lost(worker, why)
        else:  # The front end has yet to take up its assignment, so the next check tries again.
            worker.health.progress.open[self] = partial(self._abandon, worker)

    def _release(self, now: float, output_tokens: int | None = None) -> None:
        if self._open_legs and self._assignment:
            for leg in self._open_legs:
                leg.target.worker.health.progress.open.pop(self, None)
            self._open_legs = ()
            self._scheduler.release(
                self._assignment.reservation,
                now,
                output_tokens=output_tokens,
                failed=not self._is_served,
            )

    def _learn(self, leg: Decision, usage: Usage | None, now: float) -> None:
        request = self.request
        worker = leg.target.worker
        worker.health.request_succeeded()
        if usage is None:
            return
        usage = usage if request.is_comparable else NO_USAGE
        if worker.facts and not worker.facts.reports_cached_tokens:
            usage = usage._replace(cached_tokens=None)
        self.record.on_usage(usage.prompt_tokens, usage.cached_tokens)
        # Where the engine picked the rank itself, its hits say nothing of the one that we chose.
        if not (
            leg.pins_rank and (leg.omits_rank or request.api.name in worker.engine.ignores_rank_on)
        ):
            check_reply(leg, usage, self._batches_before[leg.target], now)
        if request.on_count and usage.prompt_tokens:
            request.on_count(worker, usage.prompt_tokens)
