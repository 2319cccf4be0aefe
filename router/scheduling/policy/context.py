"""What a policy is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from indexer import ANY_TIER, EXPECTED, NO_MATCH, WITH_CPU, Match, Prompt
from router.fleet.load.encoder_cache import EncoderInput
from router.fleet.load.speed import prefill_work
from router.fleet.load.traffic import Traffic
from router.fleet.peering import Pull
from router.fleet.worker import Target
from router.scheduling.policy.conversations import ConversationTurn

# Loading a token from a slower tier, as a share of the time to compute it.
_CPU_LOAD, _POOL_LOAD, _DISK_LOAD = 0.15, 0.35, 0.5


class ExtraPrompts(NamedTuple):
    """A request's prompts beyond the first. They add load, and are taken to be uncached."""

    prompts: int = 0
    tokens: int = 0

    @property
    def work(self) -> float:
        return self.prompts * prefill_work(0, self.tokens // self.prompts) if self.prompts else 0.0


NO_EXTRA_PROMPTS = ExtraPrompts()


class RoutingContext(Struct):
    """One prompt, and what each worker has cached of it, at one moment."""

    prompt: Prompt
    now: float
    traffic: Traffic
    matches: Mapping[int, Match]
    pooled: Mapping[int, int]
    """By rank id, the tokens that it could load from a shared pool."""
    held_seconds: Mapping[Target, float]
    """Prefill that is waiting in the router for each target."""
    turn: ConversationTurn | None = None
    batch: ExtraPrompts = NO_EXTRA_PROMPTS
    best_tokens: int = 0
    best_key: int = 0
    """The key at which the longest cached prefix ends."""
    best_is_predicted: bool = False
    is_cached: bool = False
    """Whether some candidate holds all of the prompt, so that asking adds no load."""
    adapter: str | None = None
    """What needs an adapter's slot, if anything does."""
    encoder_inputs: Sequence[EncoderInput] = ()
    pulls: Mapping[Target, Pull] | None = None
    """What each candidate would pull from a peer."""

    @property
    def tokens(self) -> int:
        """Of all its prompts."""
        return self.prompt.length + self.batch.tokens

    def reach(self, target: Target) -> tuple[int, float]:
        """The tokens it need not compute, and their loading time in tokens' worth of compute."""
        match = self.matches.get(target.index.id, NO_MATCH)
        tokens, loading = match[EXPECTED], 0.0
        if match[ANY_TIER] <= tokens and not (self.pooled or self.pulls):
            return tokens, loading
        pool = self.pooled.get(target.index.id, 0)
        pull = self.pulls.get(target) if self.pulls else None
        for further, share in (
            (match[WITH_CPU], _CPU_LOAD),
            (pool, _POOL_LOAD),
            (match[ANY_TIER], _DISK_LOAD),
            (pull.end if pull else 0, _CPU_LOAD),  # A pull arrives in the CPU tier.
        ):
            if further > tokens:
                tokens, loading = further, loading + share * (further - tokens)
        return tokens, loading


Costs = dict[Target, dict[str, float]]
Policy = Callable[[RoutingContext, Sequence[Target], Costs | None], Target]
"""Picks the first of the best targets. Given `Costs`, it fills in what it weighed."""
