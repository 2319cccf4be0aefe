"""The price of computing a prefix again when another worker holds it."""

from collections.abc import Sequence

from router.fleet.load.speed import KV_READ_SECONDS, prefill_work
from router.fleet.worker import Target
from router.scheduling.policy.context import RoutingContext

# A cached prefix that no request is using is worth waiting for. The price falls with its length.
_HIGHEST, _LOWEST, _EXTRA_SECONDS = 24.0, 4.0, 6.0
_IN_USE = 8.0
_BURST_SECONDS = 1.0
_BURST_PATIENCE = 3.0
_READ_WEIGHT = 0.2
_REQUESTS_TO_SHARE = 8


def recomputation_price(context: RoutingContext, targets: Sequence[Target]) -> float:
    """The multiplier on the time spent recomputing a prefix that another worker holds.

    It is zero for a hot prefix, and negative when many requests will share the new copy.
    """
    now, traffic, best = context.now, context.traffic, context.best_tokens
    use = traffic.use_of(context.best_key, now)
    if use is None and not context.best_is_predicted:
        seconds = prefill_work(0, best) * traffic.pace.prefill
        return min(_HIGHEST, _LOWEST + _EXTRA_SECONDS / seconds)
    if use:
        is_settled = now - use.since > _BURST_SECONDS
        if is_settled and use.requests > _REQUESTS_TO_SHARE:
            return _REQUESTS_TO_SHARE / use.requests - 1
        if use.second_latest_end >= now and (is_settled or _is_swamped(context, targets)):
            return 0.0
    # The prefix may be a system prompt, so waiting pays only if it is most of this prompt.
    return _IN_USE * (best / context.prompt.length) ** 2


def _is_swamped(context: RoutingContext, targets: Sequence[Target]) -> bool:
    """A burst on a new prefix stays together, until waiting costs far more than another copy."""
    traffic, best = context.traffic, context.best_tokens
    reading = _READ_WEIGHT * traffic.output_tokens * traffic.pace.decode * KV_READ_SECONDS
    patience = _BURST_PATIENCE * prefill_work(0, best) * traffic.pace.prefill
    for target in targets:
        wait = target.load.backlog.seconds(context.now) + reading * target.load.tokens
        if wait <= patience and context.reach(target)[0] == best:
            return False
    return True
