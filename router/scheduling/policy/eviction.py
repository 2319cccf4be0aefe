"""How much each rank loses by caching more: most where the next block to go is youngest."""

import math
import statistics
from collections.abc import Sequence

from indexer import Tier
from router.fleet.load.traffic import Traffic
from router.fleet.worker import Target

_TELLING_REVISITS = 0.05
_FULL_SHARE = 0.25
SMALLEST_FULL_TOKENS = 16_384


def rate_evictions(targets: Sequence[Target], traffic: Traffic, now: float) -> None:
    # Where nobody comes back for old prefixes, evicting them loses nothing.
    at_stake = min(1.0, traffic.revisit_share / _TELLING_REVISITS)
    ages = [_victim_age(target, now) for target in targets]
    median = statistics.median(ages)
    for target, age in zip(targets, ages, strict=True):
        target.load.eviction_share = at_stake / (1 + age / median) if age < math.inf else 0.0


def _victim_age(target: Target, now: float) -> float:
    """A removal from a cache that holds little does not show that it is full."""
    index, capacity = target.index, target.worker.capacity_tokens
    held = len(index.main_group.tiers[Tier.GPU]) * index.shape.block_size
    if held < (_FULL_SHARE * capacity if capacity else SMALLEST_FULL_TOKENS):
        return math.inf
    return max(1e-3, now - index.eviction_age.oldest_at)
