"""Decides when and where each request runs. The service and the simulator both drive this."""

import math
import sys
import time
from collections.abc import Callable
from functools import partial

from router.errors import Overloaded, RouterError
from router.fleet.load.sessions import marks_of
from router.fleet.model import Model
from router.options import RouterOptions
from router.scheduling.accounts import Accounts
from router.scheduling.chooser import Chooser
from router.scheduling.decision import Decision, Question
from router.scheduling.gate import WorkerGate, is_crowded
from router.scheduling.held import Waiter
from router.scheduling.history import DecisionHistory
from router.scheduling.ledger import Ledger
from router.scheduling.memory import MemoryBudget, Victim
from router.scheduling.policy.prediction import offer_to_healer, prediction_for
from router.scheduling.policy.shortlist import LARGE_FLEET
from router.scheduling.queue import HoldingQueue, urgency_of
from router.scheduling.reservation import Reservation
from router.scheduling.shares import displaced_by, last_of
from router.scheduling.tenant import Tenant
from router.scheduling.walk import REFRESH_SECONDS, Walk
from router.scheduling.warmth import is_warm

_WALK_SECONDS = 0.04  # Backlogs also drain by the clock, which no event announces.


class Scheduler:
    """Owns the held requests and the ledger: it holds a request, or names its worker.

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
        self.options = options
        memory = memory or MemoryBudget(sys.maxsize)
        memory.find_victim = self._memory_victim
        self.accounts = Accounts()
        self.queue = HoldingQueue()
        self.ledger = Ledger(options, memory, self.queue.note_sent, self._wake)
        self.next_wake = math.inf
        """When the held requests should next be offered workers."""
        self.on_earlier_wake: Callable[[], None] = lambda: None
        self._refreshed_at: float | None = None

    @property
    def replicas(self) -> int:
        return 1 + self.ledger.peers.count if self.ledger.peers else 1

    def decide(
        self, question: Question, now: float, explain: bool = False, may_wait: bool = False
    ) -> Decision:
        """Where a request would go now. This changes no load."""
        history = self._history
        started = time.perf_counter()
        explain = explain or now >= history.next_sample_at
        decision = self._chooser.decide(question, now, explain=explain, may_wait=may_wait)
        history.decision_seconds.observe(time.perf_counter() - started)
        return decision

    def submit(
        self, waiter: Waiter, deadline: float | None, now: float, *, is_retry: bool
    ) -> Decision | None:
        """None if the request is held, until its `on_turn`. With no deadline it is never held."""
        question = waiter.question
        may_wait = self.options.hold and deadline is not None
        decision = self.decide(question, now, may_wait=may_wait)
        model = self._chooser.fleet.model(decision.base_model)
        if deadline is not None and not is_retry:
            self._note_return(model, question, decision, now)
        if may_wait and deadline is not None:
            if self.options.admission and not is_retry:
                self._note_crowding(model, decision, now)
            gate = WorkerGate(model, self.replicas, now)
            is_first = decision.base_model not in self.queue.by_model
            if not ((is_first and gate.admits(decision, 0.0)) or gate.is_bypassed_by(decision)):
                self._hold(waiter, decision, deadline, now)
                return None
        self._bill(question.tenant, decision, took_turn=False)
        return decision

    def withdraw(self, waiter: Waiter, now: float) -> None:
        """A held request's client has left."""
        self.queue.remove_unserved(waiter, "abandoned", now)
        self._wake(now)

    def reserve(
        self, question: Question, decision: Decision, now: float, *, streams: bool, expires: bool
    ) -> Reservation:
        """Count a request's load on its worker, until the ledger closes it."""
        leg = decision.first_leg
        leg.context.traffic.turn += 1
        self._chooser.note_sent(decision, leg.seconds, None, now)
        reservation = self.ledger.reserve(question, decision, now, streams=streams, expires=expires)
        self._history.note(decision, now)
        self.accounts.usage(question.tenant).prefill_seconds += leg.seconds
        if not is_warm(leg.context):
            leg.target.load.cold_sent_at = now
        return reservation

    def note_question(self, tenant: Tenant, decision: Decision, now: float) -> None:
        """Count a plain question's prefill. It steers later choices, and holds nobody up."""
        leg = decision.first_leg
        target, prompt = leg.target, leg.context.prompt
        block_size = target.index.shape.block_size
        leg.context.traffic.turn += 1
        self._history.note(decision, now)
        if target.index.healer:
            offer_to_healer(target, prompt, now)
        if leg.context.adapter is not None:
            target.load.adapters.note_outside(leg.context.adapter, now)
        if target.worker.peer_group:
            marks = marks_of(prompt.keys(target.index.shape))
            target.worker.peering.sessions.note(marks, prompt.length, now)
        is_cached = leg.overlap_tokens and prompt.reusable - leg.overlap_tokens < block_size
        if is_cached and not (leg.context.batch.prompts or leg.pull):
            return
        seconds = leg.seconds
        prompt_id = hash(prompt.tokens[-256:] or prompt.keys(target.index.shape))
        self._chooser.note_sent(decision, seconds, prompt_id, now)
        self.accounts.usage(tenant).prefill_seconds += seconds
        self._bill(tenant, decision, took_turn=False)
        target.load.note_question(seconds, now)
        prediction = None
        if not target.stream.batches:
            if prompt.length > block_size:
                target.silence.note_request(0, now)
            if not target.worker.hears_events(target, now):
                prediction = prediction_for(leg, self.options, now)
        if prediction:
            prediction.enter(target, now)
        if self.ledger.peers:
            self.ledger.peers.added_untracked_load(target, seconds, prediction)

    def tick(self, now: float) -> None:
        """Do whatever has fallen due: expiries, slow estimates, and a walk down each queue."""
        last = self._refreshed_at
        if last is None or now - last >= REFRESH_SECONDS:
            self._chooser.refresh(now, 0.0 if last is None else now - last)
            self.queue.expire_places(now)
            self._refreshed_at = now
        if expired := self.ledger.expire(now):
            self._history.fallbacks["reservation_expired"] += expired
        if now < self.next_wake:
            return
        self.next_wake = now + _WALK_SECONDS
        for base_model in list(self.queue.by_model):
            self._walk(base_model, now)
        for held in self.queue.overdue(now):
            waited = f"{now - held.first_held_at:.0f} s"
            message = f"No worker had room within {waited}. Retry later, or add workers."
            self._refuse(held.waiter, Overloaded("queue_timeout", message), now)
        if not self.queue.size:
            self.next_wake = math.inf

    def _note_return(
        self, model: Model, question: Question, decision: Decision, now: float
    ) -> None:
        """Note whether a prompt is a session's next turn, and whether its blocks were lost."""
        if self.queue.has_place_for(question, decision):  # A resent prompt is no next turn.
            return
        context, traffic, shape = decision.context, model.traffic, model.shape
        prompt = context.prompt
        returned = traffic.returns.note(prompt.keys(shape), shape.block_size, prompt.length, now)
        traffic.note_found(returned, context.best_tokens, shape.block_size, now)

    def _note_crowding(self, model: Model, decision: Decision, now: float) -> None:
        """With sessions that return and are lost, this switches the admission rule on."""
        context, traffic = decision.context, model.traffic
        if not traffic.returns.are_common or now - traffic.crowded_at < REFRESH_SECONDS:
            return
        waiting = self.queue.by_model.get(decision.base_model, ())
        # The check visits every worker, so a warm request with nothing ahead of it skips it.
        is_clear = not waiting and is_warm(context) and not decision.first_leg.target.load.has_queue
        if not is_clear and is_crowded(model, waiting, context.prompt.length):
            traffic.crowded_at = now

    def _hold(self, waiter: Waiter, decision: Decision, deadline: float, now: float) -> None:
        if self.queue.size >= self.options.max_held:
            question, orders = waiter.question, self.queue.by_model.values()
            loser = displaced_by(question.tenant, 1, orders, lambda share: len(share.waiting))
            own = last_of(question.tenant, orders)
            loser = loser or (own if own and own.urgency > urgency_of(question, decision) else None)
            if loser is None:
                self.queue.totals["refused"] += 1
                raise Overloaded(
                    "queue_full",
                    f"Every worker is backed up and {self.queue.size} requests wait. "
                    "Retry later, or add workers.",
                )
            message = "The queue is full, and this request had to give way. Retry later."
            self._refuse(loser.waiter, Overloaded("queue_full", message), now)
        self.queue.add(waiter, decision, deadline, now)
        self._wake(now)

    def _memory_victim(self, tenant: Tenant, size: int) -> Victim | None:
        orders = self.queue.by_model.values()
        loser = displaced_by(tenant, size, orders, lambda share: share.memory_bytes)
        return partial(self._refuse, loser.waiter) if loser else None

    def _walk(self, base_model: str, now: float) -> None:
        try:
            model = self._chooser.fleet.model(base_model)
        except RouterError:
            for held in self.queue.by_model.get(base_model, ()):
                self._deliver(held.waiter, self._decide_alone(held.waiter, now), now)
            return
        gate = WorkerGate(model, self.replicas, now)
        walk = Walk(self._chooser, model, gate, now)
        for held, outcome in walk.outcomes(self.queue, base_model):
            if isinstance(outcome, Decision):
                took_turn = not gate.is_bypassed_by(outcome)
                self._bill(held.waiter.question.tenant, outcome, took_turn=took_turn)
                # People look held requests up, but a large fleet's costs take long to write down.
                is_cheap = len(model.targets) <= LARGE_FLEET or now >= self._history.next_sample_at
                if is_cheap and self._history.takes_samples:
                    self._chooser.add_costs(held.waiter.question, outcome, now)
            self._deliver(held.waiter, outcome, now)
        if walk.is_cut_short:
            self._wake(now)

    def _decide_alone(self, waiter: Waiter, now: float) -> Decision | RouterError:
        """Its base model is gone, but another may serve the alias that it asked for."""
        try:
            return self.decide(waiter.question, now)
        except RouterError as error:
            return error

    def _deliver(self, waiter: Waiter, outcome: Decision | RouterError, now: float) -> None:
        if self.queue.remove(waiter):  # An earlier delivery may have ended it.
            waiter.on_turn(outcome, now)

    def _refuse(self, waiter: Waiter, error: RouterError, now: float) -> None:
        if self.queue.remove_unserved(waiter, "refused", now):
            waiter.on_turn(error, now)

    def _bill(self, tenant: Tenant, decision: Decision, *, took_turn: bool) -> None:
        if order := self.queue.by_model.get(decision.base_model):
            order.bill(tenant, decision.first_leg.seconds, took_turn=took_turn)

    def _wake(self, now: float) -> None:
        if self.queue.by_model and now < self.next_wake:
            self.next_wake = now
            self.on_earlier_wake()
