"""A request for a worker, and the answer."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from msgspec import Struct

from indexer import Prompt
from router.engines.peer_pull import transfer_params
from router.fleet.load.encoder_cache import EncoderInput
from router.fleet.peering import Pull
from router.fleet.worker import Target, Worker
from router.scheduling.policy.context import NO_EXTRA_PROMPTS, Costs, ExtraPrompts, RoutingContext
from router.scheduling.policy.conversations import ConversationTurn
from router.scheduling.tenant import DEFAULT_TENANT, Tenant


class Question(Struct, frozen=True):
    """What the chooser is told about a request. A retry asks an amended copy."""

    model: str
    prompt: Prompt
    policy: str | None = None
    exclude: Collection[str] = ()
    bound_to: str | None = None
    """The only worker that can serve it, because it holds the previous response."""
    may_split: bool = True
    batch: ExtraPrompts = NO_EXTRA_PROMPTS
    sequences: int = 1
    """How many replies the engine generates for it: its prompts, times `n`."""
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
    encoder_inputs: Sequence[EncoderInput] = ()
    may_pull: bool = False
    """Whether its front end can tell the worker to pull its prefix from a peer."""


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
    batches_before: int = 0
    """How many event batches the target had sent when the request left for it."""
    pull: Pull | None = None
    must_wait: bool = False
    """Whether its worker cannot serve it yet, so that it may only be held."""

    @property
    def first_leg(self) -> "Decision":
        """The part that computes the prompt."""
        return self.prefill or self

    @property
    def uncached_tokens(self) -> int:
        return self.context.tokens - self.overlap_tokens

    @property
    def rank_header(self) -> str | None:
        return str(self.target.header_rank) if self.pins_rank and not self.omits_rank else None

    def transfer_params(self) -> dict[str, Any] | None:
        """What tells its worker to pull. Each call names a transfer of its own."""
        source = self.pull and self.pull.source
        if not (source and (peer := source.worker.spec.peer)):
            return None
        return transfer_params(peer.host or source.worker.spec.host, peer.port, source.rank)

    @property
    def seconds(self) -> float:
        return self.work * self.context.traffic.pace.prefill * self.target.speed.prefill
