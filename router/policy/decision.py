"""A request for a worker, and the answer."""

from collections.abc import Callable, Collection

from msgspec import Struct

from indexer.keys.prompt import Prompt
from router.fleet.worker import Target, Worker
from router.policy.context import NO_EXTRA_PROMPTS, Costs, ExtraPrompts, RoutingContext
from router.policy.conversations import ConversationTurn
from router.tenants.tenant import DEFAULT_TENANT, Tenant


class Question(Struct):
    """What the chooser is told about a request."""

    model: str
    prompt: Prompt
    policy: str | None = None
    exclude: Collection[str] = ()
    bound_to: str | None = None
    """The only worker that can serve it, because it holds the previous response."""
    may_split: bool = True
    batch: ExtraPrompts = NO_EXTRA_PROMPTS
    needs_url: bool = False
    output_tokens: int = 0
    """The most that it may generate, which must fit in the worker's context too."""
    context_tokens: int = 0
    """The least context that it needs, where a worker's refusal has shown that."""
    omits_rank: bool = False
    why_unfit: Callable[[Worker], str | None] | None = None
    """Says why the front end cannot use a worker, or None if it can."""
    tenant: Tenant = DEFAULT_TENANT
    turn: ConversationTurn | None = None
    """Set for a chat, so that the next turn of its conversation can follow it."""
    priority: int = 0
    """The body's own, which orders it within its tenant. Engines differ on which way is first."""
    api: str = "completions"


class Decision(Struct):
    """The target chosen for a request, and why. It adds no load until it is reserved."""

    model: str
    base_model: str
    target: Target
    context: RoutingContext
    overlap_tokens: int
    work: float
    """Its prefill in guessed seconds, before the worker's speed is applied."""
    reason: str
    pins_rank: bool
    revision: int
    """The revision of the target's index that the decision read."""
    costs: Costs | None = None
    prefill: "Decision | None" = None
    """The prefill worker's part, where the request is split."""
    omits_rank: bool = False
    """Whether the worker is left to pick a rank itself, because it refuses the header."""

    @property
    def rank_header(self) -> str | None:
        return str(self.target.header_rank) if self.pins_rank and not self.omits_rank else None

    @property
    def seconds(self) -> float:
        return self.work * self.context.traffic.pace.prefill * self.target.speed.prefill
