"""What a front end gives the scheduler, and what it gets back."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from router.core.errors import RouterError
from router.policy.decision import Decision, Question
from router.scheduling.reservation import Reservation
from router.tenants.tenant import Tenant


class Assignment(NamedTuple):
    """A request's worker, with the load that is counted there until it is released."""

    decision: Decision
    reservation: Reservation
    held_seconds: float = 0.0


Deliver = Callable[[Assignment | RouterError], None]


class Submission(Struct, eq=False):
    """One request for a worker."""

    question: Question
    watched: bool
    """Whether its first token will be reported."""
    deliver: Deliver | None = None
    """Gets the outcome if the request is held. A request without it is never held."""
    expires: bool = False
    """True where an outside caller holds the reservation, and may never release it."""
    is_retry: bool = False

    @property
    def tenant(self) -> Tenant:
        return self.question.tenant
