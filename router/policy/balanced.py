"""The default policy: the lowest cost in seconds. docs/routing.md explains each term."""

import math
from collections.abc import Sequence

from indexer.lanes import NO_MATCH
from router.fleet.worker import Target
from router.policy.situation import Costs, Situation
from router.policy.speed import (
    ATTENTION_PAIR_SECONDS,
    KV_READ_SECONDS,
    STEP_SECONDS,
    TOKEN_SECONDS,
    prefill_work,
)

INTERFERENCE_WEIGHT = 0.1
EVICTION_WEIGHT = 4.0
RECOMPUTATION_WEIGHT = 8.0
IDLE_BACKLOG_SECONDS = 0.025  # less than this fits in the engine's next step
_BURST_SECONDS = 1.0
_BURST_PATIENCE = 3.0
_TERMS = (
    "backlog",
    "prefill",
    "interference",
    "slow_decode",
    "eviction",
    "recomputation",
    "no_room",
)


def balanced(situation: Situation, targets: Sequence[Target], costs: Costs | None) -> Target:
    # This loop is the hot path, so what is the same for every target is worked out before it.
    now, traffic, length = situation.now, situation.traffic, situation.prompt.length
    matches, pooled, held = situation.matches, situation.pooled, situation.held_seconds
    pace, median_age, best = traffic.pace.prefill, traffic.median_age, situation.best_tokens
    decoding = traffic.output_tokens * traffic.pace.decode
    read_cost = INTERFERENCE_WEIGHT * decoding * KV_READ_SECONDS
    step_cost = INTERFERENCE_WEIGHT * decoding * STEP_SECONDS
    price = 0.0 if not best or _is_hot(situation, targets) else RECOMPUTATION_WEIGHT * pace
    half_pair = 0.5 * ATTENTION_PAIR_SECONDS
    whole_work = length * (TOKEN_SECONDS + half_pair * length)
    best_work = best * (TOKEN_SECONDS + half_pair * best)
    chosen, lowest = targets[0], math.inf
    for target in targets:
        load, speed, index = target.load, target.speed, target.index
        _, _, any_tier, cached = matches.get(index.id, NO_MATCH)
        loading = 0.0
        if any_tier > cached or pooled:
            cached, loading = situation.reach(target)
        cached_work = cached * (TOKEN_SECONDS + half_pair * cached)
        prefill = (whole_work - cached_work + loading * TOKEN_SECONDS) * pace * speed.prefill
        backlog = load.backlog(now) + held.get(target, 0.0) if held else load.backlog(now)
        requests: float = load.requests
        tokens: float = load.tokens
        if load.outside_running or load.outside_waiting:
            outside = load.outside_running + load.outside_waiting
            requests, tokens = requests + outside, tokens + outside * traffic.prompt_tokens
            backlog += load.outside_waiting * prefill_work(0, traffic.uncached_tokens) * pace
        backlog = backlog - IDLE_BACKLOG_SECONDS if backlog > IDLE_BACKLOG_SECONDS else 0.0
        interference = no_room = 0.0
        if requests:
            interference = INTERFERENCE_WEIGHT * requests * prefill
            interference += read_cost * speed.decode * (tokens + requests * length)
            if load.tokens + length - cached > load.capacity_tokens:
                no_room = decoding * STEP_SECONDS
        slow_decode = step_cost * (speed.decode - 1.0)
        age = now - index.turnover.oldest_at
        eviction = EVICTION_WEIGHT * prefill / (1.0 + age / median_age) if age < math.inf else 0.0
        recomputation = price * (best_work - cached_work) if best > cached else 0.0
        cost = backlog + prefill + interference + slow_decode + eviction + recomputation + no_room
        if cost < lowest:
            chosen, lowest = target, cost
        if costs is not None:
            terms = (backlog, prefill, interference, slow_decode, eviction, recomputation, no_room)
            costs[target] = dict(zip(_TERMS, terms, strict=True), total=cost)
    return chosen


def _is_hot(situation: Situation, targets: Sequence[Target]) -> bool:
    """Whether the best prefix is in such use that another copy of it would pay for itself."""
    now, traffic = situation.now, situation.traffic
    use = traffic.use_of(situation.best_key)
    if use is None or use.second_latest_end < now:
        return False
    if now - use.since > _BURST_SECONDS:
        return True
    # A burst on a new prefix stays together, until waiting costs far more than another copy.
    reading = INTERFERENCE_WEIGHT * traffic.output_tokens * traffic.pace.decode * KV_READ_SECONDS
    wait = min(
        (
            target.load.backlog(now) + 2 * reading * target.load.tokens
            for target in targets
            if situation.reach(target)[0] == situation.best_tokens
        ),
        default=0.0,
    )
    return wait > _BURST_PATIENCE * prefill_work(0, situation.best_tokens) * traffic.pace.prefill
