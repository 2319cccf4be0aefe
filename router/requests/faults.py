"""Whose fault a failed attempt is, and whether to make another. See docs/failures.md."""

import random
from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from router.errors import RouterError, WorkerFailed
from router.fleet.ejection import avoid, ready_peers_of, strike
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.limits import is_own_limit
from router.requests import misrouting
from router.scheduling.candidates import home_unavailable
from router.scheduling.decision import Decision, Question

_MOST_ATTEMPTS = 16
_FAILURES_OF_A_BAD_REQUEST = 3  # It may be what breaks the workers, so it must not visit them all.
_FREE_CORRECTIONS = 3
_MOST_PAUSES = 3
_FIRST_PAUSE_SECONDS = 0.25
_RETRIES_PER_REQUEST = 0.2
_RETRIES_PER_SECOND = 2.0
_MOST_SAVED_RETRIES = 20.0


class Fault(Enum):
    """How an attempt failed."""

    BUSY = auto()
    """The worker is well, and has no room."""
    FAILED = auto()
    """The worker took the request and failed it. Either of them may be to blame."""
    UNREACHABLE = auto()
    """No connection was made, so the request cannot be to blame."""
    LOST = auto()
    """The worker stopped responding while it had the request."""
    MISROUTED = auto()
    """The worker refused it over the router's choice: of rank, adapter or context length."""
    OWN_LIMIT = auto()
    """The router lacked a file or memory."""


def fault_of_status(status: int) -> Fault | None:
    """None for a reply that is the client's to read, whether a success or its own mistake."""
    if status in (429, 503, 529):
        return Fault.BUSY
    return Fault.FAILED if status >= 500 else None


def fault_of_error(error: OSError, *, was_sent: bool) -> Fault:
    if was_sent:
        return Fault.FAILED
    return Fault.OWN_LIMIT if is_own_limit(error) else Fault.UNREACHABLE


class Failure(NamedTuple):
    worker: Worker
    why: str
    fault: Fault
    successes_before: int
    """How many requests the worker had served by then."""


class RetryBudget:
    """Owns the retries that may still be spent, so that they add only a share to an overload."""

    def __init__(self) -> None:
        self._saved = _MOST_SAVED_RETRIES
        self._spent_at = 0.0

    def note_request(self) -> None:
        self._saved += _RETRIES_PER_REQUEST

    def spend(self, now: float) -> bool:
        earned = _RETRIES_PER_SECOND * (now - self._spent_at)
        saved = min(self._saved + earned, _MOST_SAVED_RETRIES)
        self._saved = saved - 1 if saved >= 1 else saved
        self._spent_at = now
        return saved >= 1


class Attempts:
    """Owns one request's failures: whom they count against, and when to try again, if at all."""

    def __init__(
        self, fleet: Fleet, budget: RetryBudget, fallbacks: Counter[str], question: Question
    ) -> None:
        self._fleet = fleet
        self._budget = budget
        self._fallbacks = fallbacks
        self.question = question
        """What the next attempt asks: the parsed question, amended by each failure."""
        self.failures: list[Failure] = []
        self._judged = 0
        self._unexplained = 0
        self._pauses = 0
        self._found_busy: set[Worker] = set()

    def note(self, worker: Worker, why: str, fault: Fault, now: float) -> None:
        health = worker.health
        self.failures.append(Failure(worker, why, fault, health.successes))
        if fault is Fault.BUSY:
            self._fallbacks["worker_busy"] += 1
            avoid(self._fleet, worker, now)
        elif fault is Fault.UNREACHABLE:
            strike(self._fleet, worker, why, now)
        elif fault not in (Fault.OWN_LIMIT, Fault.MISROUTED):
            health.failures_in_row += 1
            self._unexplained += fault is Fault.FAILED and not health.strikes
        if fault is Fault.LOST:
            self._fallbacks["worker_lost"] += 1

    def fault_of_reply(self, leg: Decision, status: int, body: bytes) -> Fault | None:
        """None if the reply is the client's to read. A refusal may amend the question."""
        if status not in misrouting.REFUSALS:
            return fault_of_status(status)
        misrouting.note_refusal(self._fleet, leg)
        correction = misrouting.corrected(self._fleet, self.question, leg, status, body)
        if correction is None:
            return None
        cause, self.question = correction
        self._fallbacks[cause] += 1
        return Fault.MISROUTED

    def error(self) -> RouterError:
        """What to tell a client whose every attempt failed without a reply."""
        if home := self.question.bound_to:
            return home_unavailable(home, f"failing ({self.failures[-1].why})")
        causes = "; ".join(f"{failure.worker.id}: {failure.why}" for failure in self.failures)
        return WorkerFailed("worker_failed", f"No worker answered ({causes}). Check their logs.")

    def on_served(self, by: Worker, now: float) -> None:
        """The request was good after all, so the workers that failed it were at fault."""
        while self._judged < len(self.failures):
            worker, why, fault, successes_before = self.failures[self._judged]
            self._judged += 1
            has_recovered = worker.health.successes != successes_before
            if fault is Fault.FAILED and worker is not by and not has_recovered:
                strike(self._fleet, worker, why, now)

    def next_at(self, now: float) -> float | None:
        """When to try again after the latest failure. None gives up."""
        worker, _, fault, _ = self.failures[-1]
        if fault is Fault.OWN_LIMIT or len(self.failures) >= _MOST_ATTEMPTS:
            return None
        if fault is Fault.MISROUTED:
            return now if len(self.failures) <= _FREE_CORRECTIONS or self._spend(now) else None
        question = self.question
        # Another worker would turn a passing failure into a final 404.
        is_bound = question.bound_to == worker.id
        others = [] if is_bound else self._others(worker)
        if fault is Fault.BUSY:
            return self._after_busy(worker, others, now)
        self.question = replace(question, exclude={*question.exclude, worker.id})
        lost = sum(failure.fault is Fault.LOST for failure in self.failures)
        if is_bound or max(lost, self._unexplained) >= _FAILURES_OF_A_BAD_REQUEST:
            return None
        if fault is not Fault.FAILED or not others:
            return now
        # Moving off a lone bad worker multiplies nothing, however many requests it had.
        stands_out = self._unexplained <= 1 or worker.health.is_suspect or worker.health.strikes
        is_free = stands_out and not all(other.health.is_suspect for other in others)
        return now if is_free or self._spend(now) else None

    def _others(self, worker: Worker) -> list[Worker]:
        excluded = self.question.exclude
        return [other for other in ready_peers_of(self._fleet, worker) if other.id not in excluded]

    def _after_busy(self, worker: Worker, others: list[Worker], now: float) -> float | None:
        """Go at once to a worker that has not said it is busy, or else wait a little."""
        is_news = worker not in self._found_busy
        self._found_busy.add(worker)
        if is_news and any(other.health.avoided_until <= now for other in others):
            return now
        if is_news and worker.role == "prefill" and worker.engine.decodes_alone:
            self.question = replace(self.question, may_split=False)
            return now
        if self._pauses >= _MOST_PAUSES or not self._spend(now):
            return None
        self._found_busy.clear()
        self._pauses += 1
        return now + _FIRST_PAUSE_SECONDS * 2.0**self._pauses * random.uniform(0.5, 1.0)

    def _spend(self, now: float) -> bool:
        is_granted = self._budget.spend(now)
        self._fallbacks["retry_denied"] += not is_granted
        return is_granted
