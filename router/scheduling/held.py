"""What is kept about a request while it waits in the router."""

from dataclasses import dataclass, field
from typing import NamedTuple

from router.fleet.worker import Target
from router.scheduling.submission import Submission


class PendingChoice(NamedTuple):
    """A held request's choice to wait for one target. Choosing anew at every pass is too slow."""

    target: Target
    seconds: float
    declined: frozenset[Target]
    """The targets that were free when it chose to wait."""
    made_at: float


@dataclass(slots=True, order=True)
class HeldRequest:
    """One waiting request. These sort in the order in which they are served."""

    urgency: int
    """The body's `priority`, turned so that lower is first."""
    priority: float
    number: int
    submission: Submission = field(compare=False)
    base_model: str = field(compare=False)
    held_at: float = field(compare=False)
    first_held_at: float = field(compare=False)
    """Earlier than `held_at` if it was refused and has come back."""
    name: int = field(compare=False)
    """A hash of its prompt, by which it is known if it comes back."""
    uncached_tokens: int = field(compare=False)
    seconds: float = field(compare=False)
    """Its prefill on the worker that caches most of it, when that was last looked up."""
    warming_key: int | None = field(compare=False)
    """A request with this sampled key caches enough of this one to make it warm."""
    choice: PendingChoice | None = field(default=None, compare=False)
