"""What is kept about a request while it waits in the router."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from router.errors import RouterError
from router.fleet.worker import Target
from router.scheduling.decision import Decision, Question


class Waiter(Protocol):
    """A request, as the scheduler sees it."""

    @property
    def question(self) -> Question: ...
    @property
    def memory_bytes(self) -> int: ...

    def on_turn(self, outcome: Decision | RouterError, now: float) -> None:
        """It has left the queue, with a worker or a refusal."""


class PendingChoice(NamedTuple):
    """A held request's choice to go on waiting. Choosing anew at every walk is too slow."""

    target: Target
    seconds: float
    claimed: frozenset[Target]
    """Later requests may not take these targets."""
    declined: frozenset[Target]
    """The targets that were free when it chose to wait."""
    made_at: float


@dataclass(slots=True, order=True)
class HeldRequest:
    """One waiting request. These sort in the order in which they are served."""

    urgency: int
    """The body's `priority`, turned so that lower is first."""
    due_at: float
    """Until then it gives way to shorter requests that arrive after it."""
    number: int
    waiter: Waiter = field(compare=False)
    base_model: str = field(compare=False)
    first_held_at: float = field(compare=False)
    """Its own arrival, or that of the same prompt which left the queue before it."""
    deadline: float = field(compare=False)
    name: int = field(compare=False)
    """A hash of its prompt, by which it is known if it comes back."""
    memory_bytes: int = field(compare=False)
    uncached_tokens: int = field(compare=False)
    seconds: float = field(compare=False)
    """Its prefill on the worker that caches most of it, when that was last looked up."""
    warming_key: int | None = field(compare=False)
    """A request with this sampled key caches enough of this one to make it warm."""
    choice: PendingChoice | None = field(default=None, compare=False)
