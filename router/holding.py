"""Holds requests while their worker is backed up, so that short ones can pass long ones."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from router.chooser import Chooser
from router.decision import Decision, Question
from router.errors import Overloaded, RouterError
from router.fleet.worker import Target
from router.options import RouterOptions
from router.policy.speed import prefill_work

BACKED_UP_SECONDS = 0.2
_PATIENCE = 3.0  # a request lets later ones pass for this many times its own prefill
_CONSIDERED = 64


@dataclass(slots=True, order=True)
class Ticket:
    priority: float
    number: int
    deadline: float = field(compare=False)
    question: Question = field(compare=False)
    deliver: Callable[[Decision | RouterError], None] = field(compare=False)
    """Must reserve before it returns, so that the next ticket sees the load."""


def _is_backed_up(decision: Decision, now: float) -> bool:
    return (decision.prefill or decision).target.load.backlog(now) > BACKED_UP_SECONDS


class HoldingQueue:
    def __init__(self, chooser: Chooser, options: RouterOptions) -> None:
        self._chooser, self._options = chooser, options
        self._by_model: dict[str, list[Ticket]] = {}
        self._numbers = itertools.count()
        self.size = self.held_total = self.refused_total = 0

    def lets_through(self, decision: Decision, now: float) -> bool:
        if not self._options.hold:
            return True
        return decision.model not in self._by_model and not _is_backed_up(decision, now)

    def hold(
        self,
        question: Question,
        decision: Decision,
        now: float,
        deliver: Callable[[Decision | RouterError], None],
    ) -> Ticket:
        if self.size >= self._options.max_held:
            self.refused_total += 1
            raise Overloaded(
                "queue_full",
                f"Every worker is backed up and {self.size} requests wait. "
                "Retry later, or add workers.",
            )
        situation = decision.situation
        uncached = prefill_work(situation.best_tokens, question.prompt.length)
        # Nobody gives way for so long that it would itself run out of time.
        patience = min(
            _PATIENCE * uncached * situation.traffic.pace.prefill,
            self._options.max_wait_seconds / 3,
        )
        ticket = Ticket(
            now + patience,
            next(self._numbers),
            now + self._options.max_wait_seconds,
            question,
            deliver,
        )
        bisect.insort(self._by_model.setdefault(question.model, []), ticket)
        self.size += 1
        self.held_total += 1
        return ticket

    def withdraw(self, ticket: Ticket) -> None:
        tickets = self._by_model.get(ticket.question.model, [])
        at = bisect.bisect_left(tickets, ticket)
        if at < len(tickets) and tickets[at] is ticket:
            del tickets[at]
            self.size -= 1
            if not tickets:
                del self._by_model[ticket.question.model]

    def reconsider(self, now: float) -> None:
        for tickets in list(self._by_model.values()):
            self._pass_over(tickets[:_CONSIDERED], now)

    def expire(self, now: float) -> None:
        late = [t for tickets in self._by_model.values() for t in tickets if t.deadline <= now]
        for ticket in late:
            self.refused_total += 1
            waited = f"{self._options.max_wait_seconds:g} s"
            self._end(
                ticket,
                Overloaded(
                    "queue_timeout",
                    f"No worker had room within {waited}. Retry later, or add workers.",
                ),
            )

    def _pass_over(self, tickets: list[Ticket], now: float) -> None:
        """One that stays held closes its worker to those behind it, which is what ends its wait."""
        held: dict[Target, float] = {}
        for ticket in tickets:
            try:
                decision = self._chooser.decide(ticket.question, now, held_seconds=held)
            except RouterError as error:
                self._end(ticket, error)
                continue
            leg = decision.prefill or decision
            if leg.target in held or _is_backed_up(decision, now):
                held[leg.target] = held.get(leg.target, 0.0) + leg.seconds
                if not self._any_open(decision.model, held, now):
                    return
            else:
                self._end(ticket, decision)

    def _any_open(self, name: str, held: dict[Target, float], now: float) -> bool:
        model = self._chooser.fleet.model(name)
        return any(
            target not in held and target.load.backlog(now) <= BACKED_UP_SECONDS
            for target in itertools.chain(model.servers, model.prefillers)
        )

    def _end(self, ticket: Ticket, result: Decision | RouterError) -> None:
        self.withdraw(ticket)
        ticket.deliver(result)
