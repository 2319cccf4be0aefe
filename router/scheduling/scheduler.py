"""Decides when and where each request runs. The service and the simulator both drive this."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from router.config.options import RouterOptions
from router.core.errors import NotFound, Overloaded, RouterError
from router.core.memory import MemoryBudget
from router.fleet.worker import Target
from router.load.traffic import Traffic
from router.policy.decision import Decision, Question
from router.policy.prediction import Prediction, offer_to_healer, prediction_for
from router.scheduling.admission import AdmissionPass, Gate, is_crowded, passes
from router.scheduling.chooser import Chooser
from router.scheduling.held import HeldRequest
from router.scheduling.holding import HoldingPass, is_backed_up
from router.scheduling.learning import learn_from_first_token, learn_from_reply
from router.scheduling.ledger import Ledger, was_handed_to
from router.scheduling.queue import HoldingQueue
from router.scheduling.reservation import Reservation
from router.scheduling.submission import Assignment, Submission
from router.scheduling.warmth import is_warm
from router.telemetry.history import DecisionHistory
from router.tenants.accounts import Accounts
from router.tenants.tenant import DEFAULT_TENANT, Tenant

_PASS_SECONDS = 0.02  # Backlogs also drain by the clock, which no event announces.
_COLD_PASS_SECONDS = 0.1  # Half of the backlog that a free worker may still have.
_CROWDED_SECONDS = 60.0  # The admission rule stays on this long after the last crowding.
_REFRESH_SECONDS = 0.5


class Peers(Protocol):
    """The other replicas, which mirror this one's load."""

    @property
    def count(self) -> int: ...
    def charged(self, target: Target, seconds: float, prediction: Prediction | None) -> None: ...
    def opened(self, reservation: Reservation) -> None: ...
    def started(self, id: str) -> None: ...
    def closed(self, id: str, failed: bool) -> None: ...
    def may_hold(self, id: str) -> bool: ...


class Scheduler:
    """Owns each request from submission to release: holds it, picks its worker, counts its load.

    It does no I/O and is told the time. Call `tick` at `next_wake`, and now and then besides.
    """

    def __init__(
        self,
        chooser: Chooser,
        history: DecisionHistory,
        options: RouterOptions,
        memory: MemoryBudget | None = None,
    ) -> None:
        self._chooser = chooser
        self._history = history
        self._options = options
        self.accounts = Accounts()
        self.ledger = Ledger(options, self.accounts, memory or MemoryBudget(sys.maxsize))
        self.queue = HoldingQueue(options, self.accounts)
        self.peers: Peers | None = None
        self.next_wake = math.inf
        """When the held requests should next be offered workers."""
        self.on_earlier_wake: Callable[[], None] = lambda: None
        self._refreshed_at: float | None = None

    def decide(self, question: Question, now: float, explain: bool = False) -> Decision:
        """Where a request would go now. This changes no load."""
        history = self._history
        started = time.perf_counter()
        decision = self._chooser.decide(
            question, now, explain=explain or now >= history.next_sample_at
        )
        history.decision_seconds.observe(time.perf_counter() - started)
        return decision

    def submit(self, submission: Submission, now: float) -> Assignment | None:
        """None if the request is held. Its `deliver` is then called once, from a later call."""
        question = submission.question
        self.accounts.check_room(question.tenant)
        decision = self.decide(question, now)
        if self._options.hold and submission.deliver is not None:
            if not submission.is_retry:
                self._note_return(decision)
            traffic, is_ruled = decision.context.traffic, False
            if traffic.returns.are_common:
                self._note_crowding(decision, now)
                is_ruled = self.is_ruled(traffic, now)
            if self._must_wait(decision, is_ruled, now):
                if displaced := self.queue.displaced_by(submission, decision):
                    message = "The queue is full, and this request had to give way. Retry later."
                    self._refuse(displaced, Overloaded("queue_full", message), now)
                self.queue.add(submission, decision, now, is_cold=is_ruled)
                self._wake(now)
                return None
        assignment = self._assign(submission, decision, now, 0.0)
        self._charge_share(question.tenant, decision, took_turn=False)
        return assignment

    def mirror(self, reservation: Reservation, now: float) -> None:
        """Count a request that another replica has sent."""
        self.ledger.enter(reservation, now)
        self.queue.note_sent(reservation.sampled_keys)

    def cancel(self, submission: Submission, now: float) -> None:
        """Forget a request if it is still held."""
        self.queue.remove(submission)
        self._wake(now)

    def charge(self, decision: Decision, now: float) -> None:
        """Count a request whose caller will not report back: only its prefill, which drains."""
        leg = decision.prefill or decision
        target = leg.target
        prompt = leg.context.prompt
        block_size = target.index.shape.block_size
        leg.context.traffic.turn += 1
        self._history.note(decision, now)
        if target.index.healer:
            offer_to_healer(target, prompt, now)
        is_cached = leg.overlap_tokens and prompt.reusable - leg.overlap_tokens < block_size
        if is_cached and not leg.context.batch.prompts:
            return
        seconds = leg.seconds
        prompt_id = hash(prompt.tokens[-256:] or prompt.keys(target.index.shape))
        self._chooser.note_sent(decision, seconds, prompt_id, now)
        target.load.add_unwatched(seconds, now)
        prediction = None
        if not target.stream.batches:
            if prompt.length > block_size:
                target.silence.note_request(0, now)
            if not target.worker.hears_events(target, now):
                prediction = prediction_for(leg, self._options, now)
        if prediction:
            prediction.enter(target, now)
        if self.peers:
            self.peers.charged(target, seconds, prediction)

    def first_token(self, reservation: Reservation, now: float, *, tell: bool = True) -> None:
        """The prefill has ended. `tell` is False where the news came from another replica."""
        if reservation.first_token_at is not None or reservation.id not in self.ledger.open:
            return
        learn_from_first_token(reservation, now)
        self.ledger.end_prefill(reservation, now)
        if self.peers and tell:
            self.peers.started(reservation.id)
        if lease := reservation.lease:
            self.first_token(lease, now)
            self.release(lease, now)
        self._wake(now)

    def release(
        self,
        reservation: Reservation,
        now: float,
        *,
        output_tokens: int | None = None,
        failed: bool = False,
        tell: bool = True,
    ) -> None:
        """Take a request's load off its worker. A second call does nothing."""
        if reservation.id not in self.ledger.open:
            return
        if output_tokens:
            learn_from_reply(reservation, output_tokens, now)
        self.ledger.close(reservation, now)
        if failed:
            reservation.retract_prediction()
        if self.peers and tell:
            self.peers.closed(reservation.id, failed)
        if lease := reservation.lease:
            self.release(lease, now, failed=failed and lease.first_token_at is None)
        self._wake(now)

    def report(
        self, id: str, now: float, *, finished: bool, tenant: Tenant = DEFAULT_TENANT
    ) -> None:
        """Take a caller's word on its reservation, which another replica may have made."""
        reservation = self.ledger.open.get(id)
        is_known = reservation or (self.peers and self.peers.may_hold(id))
        if not (is_known and was_handed_to(tenant, id)):
            raise NotFound(
                "reservation_not_found", "That reservation is unknown, released or expired."
            )
        if reservation:
            self.release(reservation, now) if finished else self.first_token(reservation, now)
        elif self.peers:  # The message that opens it is still on its way here.
            self.peers.closed(id, False) if finished else self.peers.started(id)

    def tick(self, now: float) -> None:
        """Do whatever has fallen due: expiries, slow estimates, and a pass over held requests."""
        last = self._refreshed_at
        if last is None or now - last >= _REFRESH_SECONDS:
            self._chooser.refresh(now, 0.0 if last is None else now - last)
            self.queue.expire_places(now)
            self._refreshed_at = now
        for reservation in self.ledger.overdue(now):
            self._history.fallbacks["reservation_expired"] += reservation.id in self.ledger.open
            self.release(reservation, now)
        if now >= self.next_wake:
            self.next_wake = now + _COLD_PASS_SECONDS
            self._refuse_overdue(now)
            self._offer_workers(now)
            if not self.queue.size:
                self.next_wake = math.inf

    @property
    def replicas(self) -> int:
        return 1 + self.peers.count if self.peers else 1

    def is_ruled(self, traffic: Traffic, now: float) -> bool:
        """Whether the admission rule is on. It would only slow traffic that does not return."""
        return traffic.returns.are_common and now - traffic.crowded_at < _CROWDED_SECONDS

    def _note_crowding(self, decision: Decision, now: float) -> None:
        context = decision.context
        traffic = context.traffic
        if now - traffic.crowded_at < _REFRESH_SECONDS:
            return
        waiting = self.queue.by_model.get(decision.base_model, ())
        # The check visits every worker, so a warm request that would go at once skips it.
        if waiting or not is_warm(context) or is_backed_up(decision, now):
            model = self._chooser.fleet.model(decision.base_model)
            if is_crowded(model, waiting, context.prompt.length):
                traffic.crowded_at = now

    def _note_return(self, decision: Decision) -> None:
        # The retry of a refused request is no returning session.
        if self._options.admission and not self.queue.has_place_for(decision):
            context = decision.context
            shape = self._chooser.fleet.model(decision.base_model).shape
            prompt = context.prompt
            context.traffic.returns.note(prompt.keys(shape), shape.block_size, prompt.length)

    def _must_wait(self, decision: Decision, is_ruled: bool, now: float) -> bool:
        has_queue = decision.base_model in self.queue.by_model
        if not is_ruled:
            return has_queue or is_backed_up(decision, now)
        if passes(decision):
            return False
        model = self._chooser.fleet.model(decision.base_model)
        return has_queue or not Gate(model, self.replicas, now).admits(decision, waited=0.0)

    def _wake(self, now: float) -> None:
        if self.queue.by_model and now < self.next_wake:
            self.next_wake = now
            self.on_earlier_wake()

    def _refuse_overdue(self, now: float) -> None:
        for held in self.queue.overdue(now):
            waited = f"{self._options.max_wait_seconds:g} s"
            message = f"No worker had room within {waited}. Retry later, or add workers."
            self._refuse(held, Overloaded("queue_timeout", message), now)

    def _refuse(self, held: HeldRequest, error: Overloaded, now: float) -> None:
        self.queue.refused_total += 1
        self.queue.keep_place(held, now)
        self._deliver(held, error, now)

    def _charge_share(self, tenant: Tenant, decision: Decision, *, took_turn: bool) -> None:
        if order := self.queue.by_model.get(decision.base_model):
            order.charge(tenant, (decision.prefill or decision).seconds, took_turn=took_turn)

    def _offer_workers(self, now: float) -> None:
        for base_model in list(self.queue.by_model):
            walk = self._pass_for(base_model, now)
            if isinstance(walk, HoldingPass):
                self.next_wake = min(self.next_wake, now + _PASS_SECONDS)
            for held, outcome in walk.outcomes(self.queue):
                if isinstance(outcome, Decision):
                    is_passing = isinstance(walk, AdmissionPass) and is_warm(outcome.context)
                    self._charge_share(held.submission.tenant, outcome, took_turn=not is_passing)
                self._deliver(held, outcome, now)
            if walk.is_cut_short:
                self._wake(now)

    def _pass_for(self, base_model: str, now: float) -> HoldingPass | AdmissionPass:
        with suppress(RouterError):  # The plain pass refuses the requests of a model that is gone.
            model = self._chooser.fleet.model(base_model)
            if model.servers and self.is_ruled(model.traffic, now):
                return AdmissionPass(self._chooser, model, self.replicas, now)
        return HoldingPass(self._chooser, base_model, now)

    def _deliver(self, held: HeldRequest, outcome: Decision | RouterError, now: float) -> None:
        submission = held.submission
        if submission not in self.queue:  # An earlier delivery has cancelled it.
            return
        self.queue.remove(submission)
        result: Assignment | RouterError
        try:
            if isinstance(outcome, RouterError):
                raise outcome
            result = self._assign(submission, outcome, now, now - held.held_at)
        except RouterError as error:
            result = error
        assert submission.deliver is not None
        submission.deliver(result)

    def _assign(
        self, submission: Submission, decision: Decision, now: float, held_seconds: float
    ) -> Assignment:
        self.ledger.check_room(expires=submission.expires)
        first_leg = decision.prefill or decision
        first_leg.context.traffic.turn += 1
        self._chooser.note_sent(decision, first_leg.seconds, None, now)
        self._history.note(decision, now)
        if not is_warm(first_leg.context):
            first_leg.target.load.cold_sent_at = now
        reservation = self.ledger.reserve(
            decision,
            submission.question.tenant,
            now,
            watched=submission.watched,
            expires=submission.expires,
        )
        self._announce(decision, reservation, now)
        if decision.prefill and reservation.lease:
            self._announce(decision.prefill, reservation.lease, now)
        self.queue.note_sent(reservation.sampled_keys)
        return Assignment(decision, reservation, held_seconds)

    def _announce(self, leg: Decision, reservation: Reservation, now: float) -> None:
        """Tell the index and the other replicas what is about to reach one worker."""
        offer_to_healer(leg.target, leg.context.prompt, now)
        reservation.predict(prediction_for(leg, self._options, now), now)
        if self.peers:
            self.peers.opened(reservation)
