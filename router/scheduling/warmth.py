"""Tells warm requests, which add little to any cache, from cold ones."""

import math

from indexer.kernel import hashes_in
from router.fleet.load.backlog import QUEUE_SECONDS
from router.fleet.load.load import SAMPLE_TOKENS, sample_keys
from router.fleet.load.speed import prefill_work
from router.scheduling.decision import Decision
from router.scheduling.policy.context import RoutingContext

_WARM_SHARE = 0.8


def least_prefill_seconds(context: RoutingContext) -> float:
    """The prefill on the worker that caches most of the prompt, in any tier."""
    work = prefill_work(context.best_tokens, context.prompt.length) + context.batch.work
    return work * context.traffic.pace.prefill


def is_warm(context: RoutingContext) -> bool:
    """It is mostly cached, or its prefill is too short to make a queue."""
    return (
        context.best_tokens >= _WARM_SHARE * context.tokens
        or least_prefill_seconds(context) <= QUEUE_SECONDS
    )


def warming_key(decision: Decision) -> int | None:
    """The first sampled key that lies deep enough in the prompt for a hit on it to be warm."""
    prompt = decision.context.prompt
    shape = decision.target.index.shape
    samples = hashes_in(sample_keys(prompt.keys(shape), shape.block_size))
    depth = min(math.ceil(_WARM_SHARE * prompt.length / SAMPLE_TOKENS), len(samples))
    return samples[depth - 1] if depth else None
