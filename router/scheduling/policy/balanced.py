"""The default policy: the lowest cost in seconds. docs/routing.md explains each term."""

import math
from collections.abc import Sequence

from indexer import NO_MATCH
from router.fleet.load.speed import (
    ATTENTION_PAIR_SECONDS,
    KV_READ_SECONDS,
    STEP_SECONDS,
    TOKEN_SECONDS,
    prefill_work,
)
from router.fleet.worker import Target
from router.scheduling.policy.adapter_price import adapter_prices
from router.scheduling.policy.context import Costs, RoutingContext
from router.scheduling.policy.encoder_price import encoder_prices
from router.scheduling.policy.price import recomputation_price

BACKLOG_WEIGHT = 2.0
INTERFERENCE_WEIGHT = 0.1
KV_READ_WEIGHT = 0.15
EVICTION_WEIGHT = 8.0
OUTSIDE_WEIGHT = 2.0  # Only the number of other callers' requests is known, so it is kept even.
_HALF_PAIR = 0.5 * ATTENTION_PAIR_SECONDS
_LEAST_OUTSIDE_TOKENS = 256  # Other callers' prompts may be less well cached than ours.
_TERMS = (
    "backlog",
    "prefill",
    "interference",
    "slow_decode",
    "eviction",
    "recomputation",
    "no_room",
)


def balanced(context: RoutingContext, targets: Sequence[Target], costs: Costs | None) -> Target:
    # This loop is the hot path, so what is the same for every target is worked out before it.
    now, traffic, length = context.now, context.traffic, context.prompt.length
    matches, held, pulls = context.matches, context.held_seconds, context.pulls
    is_shared = bool(context.pooled or pulls)  # Equal matches may then reach differently far.
    pace, best = traffic.pace.prefill, context.best_tokens
    decoding = traffic.output_tokens * traffic.pace.decode
    read_cost = KV_READ_WEIGHT * decoding * KV_READ_SECONDS
    step_cost = INTERFERENCE_WEIGHT * decoding * STEP_SECONDS
    stall_weight = INTERFERENCE_WEIGHT * traffic.decode_squeeze
    price = recomputation_price(context, targets) * pace if best else 0.0
    whole_work = length * (TOKEN_SECONDS + _HALF_PAIR * length)
    best_work = best * (TOKEN_SECONDS + _HALF_PAIR * best)
    has_extras = context.adapter is not None or context.encoder_inputs
    extras = _extra_terms(context, targets) if has_extras else None
    chosen, lowest, last_match = targets[0], math.inf, None
    for target in targets:
        load, speed = target.load, target.speed
        match = matches.get(target.index.id, NO_MATCH)
        if match is not last_match or is_shared:
            last_match, loading = match, 0.0
            _, _, any_tier, cached = match
            if any_tier > cached or is_shared:
                cached, loading = context.reach(target)
            cached_work = cached * (TOKEN_SECONDS + _HALF_PAIR * cached)
            work = (whole_work - cached_work + loading * TOKEN_SECONDS) * pace
            missed = price * (best_work - cached_work) if best > cached else 0.0
        prefill = work * speed.prefill
        recomputation = missed if price >= 0 else missed * speed.prefill
        guessed_until = load.backlog.unwatched_until
        backlog = guessed_until - now if guessed_until > now else 0.0
        interference = no_room = 0.0
        if load.requests or load.outside_running or load.outside_waiting:
            requests: float = load.requests
            tokens: float = load.tokens
            if outside := OUTSIDE_WEIGHT * (load.outside_running + load.outside_waiting):
                requests, tokens = requests + outside, tokens + outside * traffic.prompt_tokens
                each = prefill_work(0, max(_LEAST_OUTSIDE_TOKENS, traffic.uncached_tokens))
                # The gauges also count what callers that never report back have sent.
                backlog = max(backlog, load.outside_waiting * each * pace * speed.prefill)
            if load.backlog.watched:
                backlog += load.backlog.watched_left(now)
            interference = stall_weight * requests * prefill
            interference += read_cost * speed.decode * (tokens + requests * length)
            if load.tokens + length - cached > load.capacity_tokens >= length:
                # Siblings in a burst hold their prefix once between them.
                shared = cached * (load.requests - 1) if context.best_is_predicted else 0
                if load.tokens - shared + length - cached > load.capacity_tokens:
                    no_room = decoding * STEP_SECONDS
        backlog = BACKLOG_WEIGHT * (backlog + held.get(target, 0.0) if held else backlog)
        slow_decode = step_cost * (speed.decode - 1.0)
        eviction = EVICTION_WEIGHT * prefill * load.eviction_share
        if pulls and (pull := pulls.get(target)):
            prefill += pull.seconds  # It delays this request alone, so it is no interference.
            # The copy pushes as much out of the caches as computing it would have.
            copied = prefill_work(pull.start, pull.end) * pace
            eviction += EVICTION_WEIGHT * copied * load.eviction_share
        cost = backlog + prefill + interference + slow_decode + eviction + recomputation + no_room
        if extras:
            cost += sum(extras[target].values())
        if cost < lowest or (
            cost == lowest and load.turn < chosen.load.turn and not context.is_cached
        ):
            chosen, lowest = target, cost
        if costs is not None:
            terms = (backlog, prefill, interference, slow_decode, eviction, recomputation, no_room)
            costs[target] = dict(zip(_TERMS, terms, strict=True), total=cost)
            costs[target].update(extras[target] if extras else ())
    return chosen


def _extra_terms(context: RoutingContext, targets: Sequence[Target]) -> Costs:
    """The terms that only a request with an adapter or with media has."""
    prices = zip(adapter_prices(context, targets), encoder_prices(context, targets), strict=True)
    return {
        target: {"adapter": adapter, "encoder": encoder}
        for target, (adapter, encoder) in zip(targets, prices, strict=True)
    }
