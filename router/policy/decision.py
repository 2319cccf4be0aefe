"""A request for a worker, and the answer."""

from collections.abc import Collection
from dataclasses import dataclass

from indexer.keys.prompt import Prompt
from router.fleet.worker import Target
from router.policy.context import Costs, RoutingContext


@dataclass(slots=True)
class Question:
    model: str
    prompt: Prompt
    policy: str | None = None
    exclude: Collection[str] = ()
    bound_to: str | None = None
    """The one worker that can serve it, if it is up: it holds the previous response."""
    may_split: bool = True
    needs_url: bool = False


@dataclass(slots=True)
class Decision:
    model: str
    target: Target
    context: RoutingContext
    overlap_tokens: int
    work: float
    """Its prefill in guessed seconds, before the worker's speed is applied."""
    reason: str
    pins_rank: bool
    revision: int
    """Of the target's index when it was read."""
    costs: Costs | None = None
    prefill: "Decision | None" = None

    @property
    def seconds(self) -> float:
        return self.work * self.context.traffic.pace.prefill * self.target.speed.prefill
