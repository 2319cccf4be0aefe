"""Turns a question into a counted decision, now or when a worker has room."""

import asyncio
import time

from router.config.options import RouterOptions
from router.core.errors import RouterError
from router.policy.decision import Decision, Question
from router.scheduling.chooser import Chooser
from router.scheduling.ledger import Ledger, Reservation
from router.scheduling.queue import HoldingQueue
from router.telemetry.history import DecisionHistory

_RECONSIDER_SECONDS = 0.02  # backlogs also drain by the clock, which wakes nobody


class Dispatcher:
    def __init__(
        self, chooser: Chooser, ledger: Ledger, history: DecisionHistory, options: RouterOptions
    ) -> None:
        self._chooser, self._ledger, self._history = chooser, ledger, history
        self.queue = HoldingQueue(chooser, options)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._is_imminent = False
        ledger.on_freed = self._reconsider_soon

    def decide(self, question: Question, now: float, explain: bool = False) -> Decision:
        history = self._history
        explain = explain or now >= history.next_sample_at
        started = time.perf_counter()
        decision = self._chooser.decide(question, now, explain=explain)
        history.decision_seconds.observe(time.perf_counter() - started)
        return decision

    def charge(self, decision: Decision, now: float) -> None:
        self._ledger.charge(decision, now)
        self._history.note(decision, now)

    def reserve(
        self, decision: Decision, now: float, *, watched: bool, expires: bool
    ) -> Reservation:
        reservation = self._ledger.reserve(decision, now, watched=watched, expires=expires)
        self._history.note(decision, now)
        return reservation

    async def admit(self, question: Question, *, watched: bool) -> Reservation:
        """The caller must close what it gets. If it is cancelled here, nothing is left open."""
        now = time.monotonic()
        decision = self.decide(question, now)
        if self.queue.lets_through(decision, now):
            return self.reserve(decision, now, watched=watched, expires=False)
        granted: asyncio.Future[Reservation] = self._loop.create_future()

        def deliver(result: Decision | RouterError) -> None:
            if granted.done():
                return
            try:
                if isinstance(result, RouterError):
                    raise result
                granted.set_result(
                    self.reserve(result, time.monotonic(), watched=watched, expires=False)
                )
            except RouterError as error:
                granted.set_exception(error)

        ticket = self.queue.hold(question, decision, now, deliver)
        self._reconsider_soon()
        try:
            return await granted
        except asyncio.CancelledError:
            self.queue.withdraw(ticket)
            if granted.done() and not granted.cancelled() and not granted.exception():
                self._ledger.close(granted.result(), time.monotonic(), failed=True)
            raise

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _reconsider_soon(self) -> None:
        # Not at once: the ledger calls this from the middle of a change.
        if self.queue.size and not self._is_imminent:
            self.close()
            self._is_imminent, self._timer = True, self._loop.call_soon(self._reconsider)

    def _reconsider(self) -> None:
        now, self._is_imminent, self._timer = time.monotonic(), False, None
        self.queue.reconsider(now)
        if self.queue.size and not self._is_imminent:
            self._timer = self._loop.call_later(_RECONSIDER_SECONDS, self._reconsider)
