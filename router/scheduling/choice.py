"""Has a policy choose among candidates, and names the reason for its choice."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from indexer import ANY_TIER, NO_MATCH, Prompt
from indexer.kernel import hashes_in, xxh3
from router.fleet.load.speed import TOKEN_SECONDS, prefill_work
from router.fleet.model import Model
from router.fleet.worker import Target, Worker
from router.scheduling.decision import Decision
from router.scheduling.policy.context import Costs, Policy, RoutingContext
from router.scheduling.policy.simple import least_loaded, round_robin

_TAIL_BYTES = 64
BLIND_REASONS: Mapping[Policy, str] = {round_robin: "round_robin", least_loaded: "least_loaded"}


def choose(
    model: Model,
    policy: Policy,
    context: RoutingContext,
    targets: Sequence[Target],
    explain: bool,
    reason: str | None = None,
    turn: int | None = None,
) -> Decision:
    """`turn` says which target comes first, and so wins a tie."""
    _find_best(model, context, targets)
    prompt = context.prompt
    if turn is None:
        # A question that is wholly cached adds no load, and should get the same answer again.
        repeats = context.is_cached and policy not in BLIND_REASONS
        turn = name_of(prompt) + context.best_key if repeats else model.traffic.turn
    if turn := turn % len(targets):
        targets = [*targets[turn:], *targets[:turn]]
    costs: Costs | None = {} if explain else None
    target = policy(context, targets, costs)
    cached, loading = context.reach(target)
    pull = context.pulls.get(target) if context.pulls else None
    reason = "peer_hit" if pull else reason or BLIND_REASONS.get(policy)
    length = min(prompt.length, target.load.context_tokens)  # The engine refuses a longer one.
    return Decision(
        model.name,
        model.base,
        target,
        context,
        pull.cached_tokens if pull else cached,
        prefill_work(cached, max(cached, length)) + loading * TOKEN_SECONDS + context.batch.work,
        reason or _reason(context, target, cached),
        target.worker in model.pinned,
        target.index.revision,
        costs,
        pull=pull,
    )


def name_of(prompt: Prompt) -> int:
    """A hash of the prompt that, unlike `hash`, is the same on every replica."""
    return xxh3(prompt.tokens[-_TAIL_BYTES:], prompt.length)


def _find_best(model: Model, context: RoutingContext, targets: Sequence[Target]) -> None:
    confirmed, best, matches = 0, 0, context.matches
    for target in targets if matches else ():
        _, _, any_tier, expected = matches.get(target.index.id, NO_MATCH)
        if any_tier > confirmed:
            confirmed = any_tier
        if expected > best:
            best = expected
    if pooled := context.pooled:
        confirmed = max(confirmed, *(pooled.get(target.index.id, 0) for target in targets))
    if pulls := context.pulls:
        confirmed = max(confirmed, *(pull.end for pull in pulls.values()))
    context.best_is_predicted = best > confirmed
    best = best if best > confirmed else confirmed
    context.best_tokens, context.is_cached = best, False
    if best:
        prompt, block_size = context.prompt, model.shape.block_size
        keys = hashes_in(prompt.keys(model.shape))
        last = min(best // block_size, len(keys)) - 1
        context.best_key = keys[last] if last >= 0 else 0
        context.is_cached = best > prompt.reusable - block_size


def _reason(context: RoutingContext, target: Target, cached: int) -> str:
    prompt = context.prompt
    if cached < context.best_tokens:
        return "load"
    if not cached:
        return "short_prompt" if prompt.reusable < target.index.shape.block_size else "no_overlap"
    if cached <= context.matches.get(target.index.id, NO_MATCH)[ANY_TIER]:
        return "cache_hit"
    if cached <= context.pooled.get(target.index.id, 0):
        return "pool_hit"
    return "predicted" if prompt.exact else "text_prefix"


def choose_pair(
    model: Model,
    policy: Policy,
    context: RoutingContext,
    servers: Sequence[Target],
    partners_of: Callable[[Worker], Sequence[Target]],
    explain: bool,
) -> Decision | None:
    """Prefill by cache and decode by load, unless a decoder already holds most of the prompt."""
    length = context.prompt.length
    if any(2 * context.reach(target)[0] > length for target in servers):
        # The policy must agree, or one decoder with the system prompt would get everything.
        alone = choose(model, policy, context, servers, explain)
        if 2 * alone.overlap_tokens > length and not alone.target.worker.needs_prefiller:
            return alone
    # The decode leg gets a copy, because the two legs have different best prefixes.
    decoding = replace(context)
    _find_best(model, context, model.prefillers)
    turn = name_of(context.prompt) if context.is_cached else None
    decode = choose(model, least_loaded, decoding, servers, explain, "split", turn)
    decoder = decode.target.worker
    if decoder.role != "decode" or not (prefillers := partners_of(decoder)):
        return None
    prefill = choose(model, policy, context, prefillers, explain)
    decode.context = context
    decode.work = 0.0
    decode.prefill = prefill
    return decode
