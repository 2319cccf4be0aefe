"""Holds requests while their worker is backed up, so that short ones can pass long ones."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from router.config.options import RouterOptions
from router.core.errors import Overloaded, RouterError
from router.fleet.worker import Target
from router.load.speed import prefill_work
from router.policy.decision import Decision, Question
from router.scheduling.chooser import Chooser

BACKED_UP_SECONDS = 0.2
_PATIENCE = 3.0  # a request lets later ones pass for this many times its own prefill
_CONSIDERED = 64
_WISH_SECONDS = 0.5


class _Wish(NamedTuple):
    """A choice to wait for one target. Making it again at every pass would be most of the work."""

    target: Target
    seconds: float
    declined: frozenset[Target]
    made_at: float

    def stands(self, free: frozenset[Target], now: float) -> bool:
        return (
            now - self.made_at < _WISH_SECONDS and self.target not in free and free <= self.declined
        )


@dataclass(slots=True, order=True)
class Ticket:
    priority: float
    number: int
    deadline: float = field(compare=False)
    question: Question = field(compare=False)
    deliver: Callable[[Decision | RouterError], None] = field(compare=False)
    """Must reserve before it returns, so that the next ticket sees the load."""
    is_held: bool = field(default=True, compare=False)
    wish: _Wish | None = field(default=None, compare=False)


def _is_backed_up(decision: Decision, now: float) -> bool:
    leg = decision.prefill or decision
    load = leg.target.load
    if load.backlog(now) > BACKED_UP_SECONDS:
        return True
    # The count of tokens takes no account of shared prefixes, so it is believed only while an
    # earlier request is still waiting there.
    fresh = leg.context.prompt.length - leg.overlap_tokens
    return load.awaiting > 0 and load.tokens + fresh > load.capacity_tokens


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
        context = decision.context
        uncached = prefill_work(context.best_tokens, question.prompt.length)
        # Nobody gives way for so long that it would itself run out of time.
        patience = min(
            _PATIENCE * uncached * context.traffic.pace.prefill,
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
        if not ticket.is_held:
            return
        tickets = self._by_model[ticket.question.model]
        del tickets[bisect.bisect_left(tickets, ticket)]
        ticket.is_held = False
        self.size -= 1
        if not tickets:
            del self._by_model[ticket.question.model]

    def reconsider(self, now: float) -> None:
        for name, tickets in list(self._by_model.items()):
            self._pass_over(name, tickets[:_CONSIDERED], now)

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

    def _pass_over(self, name: str, tickets: list[Ticket], now: float) -> None:
        """One that stays held closes its worker to those behind it, which is what ends its wait."""
        free = self._free_targets(name, now)
        held: dict[Target, float] = {}
        for ticket in tickets:
            if free is not None and not free:
                return
            if not ticket.is_held:
                continue
            wish = ticket.wish
            if not (wish and free and wish.stands(free, now)):
                wish = ticket.wish = self._try(ticket, held, free or frozenset(), now)
            if wish:
                held[wish.target] = held.get(wish.target, 0.0) + wish.seconds
                free = free and free - {wish.target}
            elif free:
                free = frozenset(t for t in free if t.load.backlog(now) <= BACKED_UP_SECONDS)

    def _try(
        self, ticket: Ticket, held: dict[Target, float], free: frozenset[Target], now: float
    ) -> _Wish | None:
        """End the ticket, or return what it still waits for."""
        try:
            decision = self._chooser.decide(ticket.question, now, held_seconds=held)
        except RouterError as error:
            self._end(ticket, error)
            return None
        leg = decision.prefill or decision
        if leg.target in held or _is_backed_up(decision, now):
            return _Wish(leg.target, leg.seconds, free, now)
        self._end(ticket, decision)
        return None

    def _free_targets(self, name: str, now: float) -> frozenset[Target] | None:
        """None where there is no worker at all, so that the tickets get their refusals."""
        try:
            model = self._chooser.fleet.model(name)
        except RouterError:
            return None
        targets = itertools.chain(model.servers, model.prefillers)
        free = frozenset(t for t in targets if t.load.backlog(now) <= BACKED_UP_SECONDS)
        return free if model.servers else None

    def _end(self, ticket: Ticket, result: Decision | RouterError) -> None:
        # A delivery may free a worker, and so start another pass that ends this ticket first.
        if ticket.is_held:
            self.withdraw(ticket)
            ticket.deliver(result)
