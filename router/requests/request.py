"""One request, from its parsed body to its release. Every front end drives this same object."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial

from msgspec.structs import replace

from indexer import Prompt
from router.engines.streams import EventReader
from router.engines.usage import Usage
from router.errors import RouterError
from router.fleet.fleet import Fleet
from router.fleet.progress import RequestKind
from router.fleet.worker import Worker
from router.limits import OwnLimits
from router.requests.error_kinds import describe_answer
from router.requests.faults import Attempts, Fault, RetryBudget
from router.requests.feedback import count_unfinished, learn_from_decode, learn_from_usage
from router.requests.parsed import ParsedRequest
from router.requests.reply import ReplyReader
from router.requests.responses.homes import ResponseHomes
from router.requests.states import NEXT_STATES, State
from router.scheduling.decision import Decision, Question
from router.scheduling.history import DecisionHistory
from router.scheduling.memory import RequestMemory
from router.scheduling.reservation import Reservation
from router.scheduling.scheduler import Scheduler
from router.telemetry.recorder import Recorder
from router.telemetry.requests.record import RequestRecord

log = logging.getLogger(__name__)
_request_kind = cache(RequestKind)
_NO_PROMPT = Prompt(b"")


@dataclass(slots=True)
class RequestDependencies:
    """The parts that every request uses."""

    scheduler: Scheduler
    fleet: Fleet
    history: DecisionHistory
    homes: ResponseHomes
    recorder: Recorder | None = None
    limits: OwnLimits = field(default_factory=OwnLimits)
    retries: RetryBudget = field(default_factory=RetryBudget)


class Request:
    """Owns one request's state, its attempts, its tenant's slot, its memory and its only release.

    A front end calls `submit`, then `on_reply` and `on_end`, or `on_failure` and `submit` again.
    However the request ends it calls `finish`.
    """

    decision: Decision
    """Of the latest attempt, as is `reservation`."""
    reservation: Reservation

    def __init__(
        self,
        parts: RequestDependencies,
        parsed: ParsedRequest,
        arrived_at: float,
        *,
        max_wait_seconds: float | None,
        is_reserved: bool = False,
        record: RequestRecord | None = None,
        memory: RequestMemory | None = None,
        log_fields: Callable[[], Mapping[str, str | None]] = dict,
    ) -> None:
        """With no `max_wait_seconds` it is never held. If `is_reserved`, its caller sends it."""
        self._parts = parts
        self._scheduler = parts.scheduler
        self._max_wait_seconds = max_wait_seconds
        self._is_reserved = is_reserved
        self._memory = memory
        self._log_fields = log_fields
        self.parsed = parsed
        self.arrived_at = arrived_at
        self.record = record or RequestRecord()
        self.state = State.PARSED
        self.attempts = Attempts(
            parts.fleet, parts.retries, parts.history.fallbacks, parsed.question
        )
        self.reply: ReplyReader | None = None
        self.on_released: Callable[[RouterError | None], None] | None = None
        """Set by the front end. A held request has left the queue, and is sent or refused."""
        self.on_worker_lost: Callable[[Worker, str], None] | None = None
        """Set by the front end, which must then end the attempt: its worker never will."""
        self._has_slot = False
        self._legs: tuple[Decision, ...] = ()

    @property
    def question(self) -> Question:
        return self.attempts.question

    @property
    def memory_bytes(self) -> int:
        return self._memory.size_bytes if self._memory else 0

    def submit(self, now: float) -> None:
        """Begin an attempt, which leaves it sent or held. A refusal finishes it, and raises."""
        scheduler, deadline = self._scheduler, None
        if self._max_wait_seconds is not None:
            deadline = now + self._max_wait_seconds - self.record.earlier_held_seconds
        try:
            if not self._is_reserved:
                self._parts.limits.check_room(scheduler.ledger.own_count, now)
            if not self._has_slot:
                scheduler.accounts.take_slot(self.question.tenant)
                self._has_slot = True
            is_retry = self.state is State.RETRYING
            if decision := scheduler.submit(self, deadline, now, is_retry=is_retry):
                self._send(decision, now)
                return
        except RouterError:
            self.finish(now)
            raise
        self._enter(State.HELD)
        self.record.held_since = now

    def on_turn(self, outcome: Decision | RouterError, now: float) -> None:
        """The scheduler has taken it out of the queue."""
        on_released, refusal = self.on_released, None
        try:
            if isinstance(outcome, RouterError):
                raise outcome
            self._send(outcome, now)
        except RouterError as error:
            refusal = error
            self.finish(now)
        if on_released:
            on_released(refusal)

    def hand_over(self) -> str:
        """Return its reservation's id. The caller may keep that for long, so the prompt goes."""
        self.reservation.finish = self.finish
        question = Question(self.question.model, _NO_PROMPT, tenant=self.question.tenant)
        self.attempts.question = question
        self.parsed = ParsedRequest(self.parsed.api, question)
        self._memory = self.on_released = None
        del self.decision
        return self.reservation.id

    def on_prefill_reply(self, body: bytes, now: float) -> None:
        """The prefill worker of a split request has answered with success."""
        prefill, lease = self.decision.prefill, self.reservation.lease
        assert prefill is not None and lease is not None
        self._scheduler.ledger.end_prefill(lease, now)
        reader = self.parsed.api.usage_reader()
        reader.feed(body)
        prefill.target.worker.health.request_succeeded()
        learn_from_usage(self.parsed, prefill, reader.usage, self.record, now)
        prefill.target.worker.health.progress.open.pop(self, None)
        if self.decision.target.worker.needs_prefiller:  # SGLang answers after its hand-over.
            self._scheduler.ledger.close(lease, now)

    def on_no_handover(self, now: float) -> None:
        """The prefill worker offered no blocks, so the decoder computes the prompt itself."""
        self._parts.history.fallbacks["no_handover"] += 1
        if lease := self.reservation.lease:
            self._scheduler.ledger.close(lease, now)

    def on_reply(self, *, is_buffered_stream: bool = False) -> ReplyReader:
        """The worker has answered with success. Feed every chunk to what this returns."""
        self._enter(State.STREAMING)
        parsed, worker = self.parsed, self.decision.target.worker
        on_id = None
        if parsed.is_stored:
            on_id = partial(self._note_home, worker)
        events = EventReader(parsed.api.name) if parsed.streams or is_buffered_stream else None
        on_token = self.on_first_token if parsed.streams else None
        self.reply = ReplyReader(
            worker.health.progress, events, parsed.api.usage_reader(), on_token, on_id
        )
        return self.reply

    def on_first_token(self, now: float) -> None:
        worker = self.decision.target.worker
        worker.health.progress.outputs += 1
        self.attempts.on_served(worker, now)
        if not self.question.batch.prompts:  # A batch's first token ends only one of its prefills.
            self._scheduler.ledger.end_prefill(self.reservation, now)
        self.record.first_token_at = now
        self._parts.history.first_token_seconds.observe(now - self.arrived_at)

    def on_end(self, now: float, usage: Usage | None = None) -> None:
        """The successful reply is whole. `usage` is for a front end that passes no chunks."""
        assert self.reply is not None
        decision, record = self.decision, self.record
        if error := self.reply.error:
            if self.reply.has_output:
                count_unfinished(self.parsed, decision, self.reply, record)
            why = self.on_error_read(decision.target.worker, *error, now)
            if fault := self.attempts.fault_of_reply(decision, *error):
                self.on_failure(decision.target.worker, why, fault, now)
            else:
                self.on_refusal(error.status, now)
            self.finish(now)
            return
        usage = usage or self.reply.counts.usage
        self.attempts.on_served(decision.target.worker, now)
        decision.target.worker.health.request_succeeded()
        # A decoder counts the blocks that it pulled as cached, so only a prefill is checked.
        leg = decision.first_leg
        if leg is decision or self in leg.target.worker.health.progress.open:
            learn_from_usage(self.parsed, leg, usage, record, now)
        record.has_run = True
        record.output_tokens = usage.output_tokens
        if usage.output_tokens is None:
            record.estimated_output_tokens = self.reply.estimated_output_tokens
        if usage.output_tokens == 1:  # Such a reply ends with its prefill.
            self._scheduler.ledger.end_prefill(self.reservation, now)
        if tokens := usage.output_tokens or record.estimated_output_tokens:
            learn_from_decode(self.reservation, tokens, now)
        if recorder := self._parts.recorder:
            arrived_at = time.time() - (now - self.arrived_at)
            recorder.note(decision.context.prompt, arrived_at, tokens or 0)
        self._release(now, failed=False)
        self.finish(now)

    def on_error_read(self, worker: Worker, status: int, body: bytes, now: float) -> str:
        """Note the kind of error that a worker has answered, and return it in words."""
        why = describe_answer(status, body)
        worker.health.last_error = (why, now)
        self.record.on_error_read(worker.id, why)
        return why

    def on_failure(self, worker: Worker, why: str, fault: Fault, now: float) -> None:
        """The attempt has failed. `attempts.next_at` says whether to submit again."""
        if fault is Fault.OWN_LIMIT:
            self._parts.limits.reached(why, now)
        else:
            worker.health.last_error = (why, now)
        if fault not in (Fault.OWN_LIMIT, Fault.BUSY):
            log.warning("Worker %s failed a request: %s", worker.id, why, extra=self._log_fields())
        self.record.on_attempt_failed(why, now)
        self.attempts.note(worker, why, fault, now)
        self._give_up_attempt(now)

    def on_cut(self, worker: Worker, why: str, fault: Fault, now: float) -> None:
        """A worker broke off a reply that the client has begun to get."""
        self._parts.history.fallbacks["stream_cut"] += 1
        count_unfinished(self.parsed, self.decision, self.reply, self.record)
        self.on_failure(worker, f"its reply was cut: {why}", fault, now)

    def on_refusal(self, status: int, now: float) -> None:
        """The worker has answered with an error that is the client's own to read."""
        worker = self.decision.target.worker
        worker.health.request_refused |= status == 401 and bool(worker.client and worker.client.key)
        self._give_up_attempt(now)

    def on_unattributed(self, fallback: str, now: float) -> None:
        """The reply is not the assigned worker's, so it teaches nothing and blames nobody."""
        self._parts.history.fallbacks[fallback] += 1
        self._give_up_attempt(now)

    def on_rerouted(self, why_unfit: Callable[[Worker], str | None], now: float) -> bool:
        """A gateway used another worker, the only one that is fit. Return whether it is ours."""
        self.on_unattributed("gateway_rerouted", now)
        self.attempts.question = replace(self.question, why_unfit=why_unfit, may_pull=False)
        # Its own blocks may be in the index by now.
        self.parsed = replace(self.parsed, is_comparable=False)
        self._max_wait_seconds = None
        try:
            self.submit(now)
        except RouterError:
            return False
        return True

    def may_reconnect(self, worker: Worker) -> bool:
        """A burst can overflow the accept queue of a healthy worker, before anything is sent."""
        self._parts.history.fallbacks["reconnected"] += worker.health.passed_last_check
        return worker.health.passed_last_check

    def error(self) -> RouterError:
        """What to tell a client whose every attempt failed without a reply."""
        is_own = self.attempts.failures[-1].fault is Fault.OWN_LIMIT
        return self._parts.limits.refusal() if is_own else self.attempts.error()

    def finish(self, now: float) -> None:
        """Release all that is left. A second call does nothing."""
        if self.state is State.DONE:
            return
        reply = self.reply
        if self.state is State.HELD:
            self._scheduler.withdraw(self, now)
        elif self._legs and reply and reply.counts.has_read_last_event(self.parsed.api.name):
            # OpenAI's clients leave as soon as they have read the last event.
            self.record.is_answered = True
            self.on_end(now)
            return
        elif self._legs:
            # Clients that give up early must not hide a worker that has stopped.
            progress = self.decision.target.worker.health.progress
            progress.is_owed |= self in progress.open and not (reply and not reply.is_opening)
            count_unfinished(self.parsed, self.decision, self.reply, self.record)
        if self.state in (State.SENT, State.STREAMING):
            self._release(now, failed=not (reply or self.reservation.finish))
        self._enter(State.DONE)
        self.reply = self.on_released = None
        if self._has_slot:
            self._scheduler.accounts.free_slot(self.question.tenant)
        if self._memory:
            self._memory.release()

    def _enter(self, state: State) -> None:
        assert state in NEXT_STATES[self.state], f"{self.state} cannot lead to {state}"
        if State.HELD in (state, self.state):
            usage = self._scheduler.accounts.usage(self.question.tenant)
            usage.held += 1 if state is State.HELD else -1
        self.state = state

    def _send(self, decision: Decision, now: float) -> None:
        parsed, record = self.parsed, self.record
        self.reservation = self._scheduler.reserve(
            self.question, decision, now, streams=parsed.streams, expires=self._is_reserved
        )
        self.decision = decision
        self._enter(State.SENT)
        record.on_assigned(decision, now)
        if self._is_reserved:
            return
        if self.attempts.failures:
            self._parts.history.fallbacks["retried"] += 1
        else:
            self._parts.retries.note_request()
        self._legs = (decision, decision.prefill) if decision.prefill else (decision,)
        for leg in self._legs:
            worker = leg.target.worker
            leg.omits_rank = worker.numbering.is_refused or self.question.omits_rank
            leg.batches_before = leg.target.stream.batches
            worker.health.progress.open[self] = partial(self._abandon, worker)
            worker.health.progress.kind = _request_kind(parsed.api.name, parsed.streams)

    def _note_home(self, worker: Worker, response_id: str) -> None:
        self._parts.homes.note(response_id, worker.id, self.question.tenant.name)

    def _abandon(self, worker: Worker, why: str) -> None:
        if self.on_worker_lost:
            self.on_worker_lost(worker, why)
        else:  # The front end has yet to take up its attempt, so the next check tries again.
            worker.health.progress.open[self] = partial(self._abandon, worker)

    def _give_up_attempt(self, now: float) -> None:
        self._release(now, failed=self.record.first_token_at is None)
        self.reply = None
        self._enter(State.RETRYING)

    def _release(self, now: float, *, failed: bool) -> None:
        for leg in self._legs:
            leg.target.worker.health.progress.open.pop(self, None)
        self._legs = ()
        self._scheduler.ledger.close(self.reservation, now, failed=failed)
