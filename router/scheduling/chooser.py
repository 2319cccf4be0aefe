"""Picks the worker for a question. Changes no load: `Scheduler` does that."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from indexer.blocks.tables import ANY_TIER, NO_MATCH
from indexer.kernel import xxh3
from indexer.kernel.packed import hashes_in
from indexer.keys.prompt import Prompt
from indexer.pools.master import PoolMaster
from router.core.errors import BadInput, Unavailable, quoted
from router.fleet.ejection import most_promising
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.fleet.worker import Target, Worker
from router.load.speed import STEP_SECONDS, TOKEN_SECONDS, prefill_work
from router.policy.balanced import balanced
from router.policy.context import Costs, Policy, RoutingContext
from router.policy.decision import Decision, Question
from router.policy.eviction import rate_evictions
from router.policy.shortlist import LARGE_FLEET, Shortlist
from router.policy.simple import least_loaded, overlap, round_robin
from router.scheduling.roles import are_partners, cannot_split, self_sufficient
from router.scheduling.unscheduled import home_unavailable

POLICIES: Mapping[str, Policy] = {
    "balanced": balanced,
    "overlap": overlap,
    "round-robin": round_robin,
    "least-loaded": least_loaded,
}
_NOTHING_HELD: Mapping[Target, float] = {}
_NO_POOLS: Mapping[PoolMaster | None, int] = {}
_TAIL_BYTES = 64
_BLIND_REASONS: Mapping[Policy, str] = {round_robin: "round_robin", least_loaded: "least_loaded"}


class Chooser:
    """Owns the choice of worker: matches a prompt against the index, and asks the policy."""

    def __init__(
        self, fleet: Fleet, default: str, policies: Mapping[str, Policy] = POLICIES
    ) -> None:
        self.fleet = fleet
        self._default = default
        self._policies = policies
        self._shortlists: WeakKeyDictionary[Model, Shortlist] = WeakKeyDictionary()

    def decide(
        self,
        question: Question,
        now: float,
        *,
        explain: bool = False,
        held_seconds: Mapping[Target, float] = _NOTHING_HELD,
        prefer: Collection[Target] = (),
    ) -> Decision:
        """Where any eligible target is in `prefer`, the choice is among those."""
        policy = self._policies.get(question.policy or self._default)
        if policy is None:
            raise BadInput(
                "unknown_policy",
                f"{quoted(question.policy or '')} is no policy. Use {', '.join(self._policies)}.",
            )
        model, prompt = self.fleet.model(question.model), question.prompt
        pooled = _NO_POOLS
        if model.pools:
            pooled = {master: master.pool.tokens(prompt, now) for master in model.pools}
        matches, turn = model.matcher.match(prompt), question.turn
        if turn and turn.earlier:
            turn.credit_earlier(model, prompt, matches)
        context = RoutingContext(
            prompt, now, model.traffic, matches, pooled, held_seconds, turn, question.batch
        )
        servers = self._servers(model, question, prefer, now)
        if question.bound_to:
            return _choose(model, policy, context, servers, explain, "previous_response")
        if model.prefillers and question.may_split:
            prefillers_for = partial(self._prefillers, model, question, prefer, now)
            if split := _split(model, policy, context, servers, prefillers_for, explain):
                return split
            servers = self_sufficient(servers)
        if len(servers) > LARGE_FLEET and policy is balanced and servers is model.servers:
            if (shortlist := self._shortlists.get(model)) is None:
                shortlist = self._shortlists[model] = Shortlist(servers)
            likely = shortlist.pick(context.matches, now, _name_of(prompt))
            decision = _choose(model, policy, context, likely, False, turn=0)
            if explain:  # List every candidate's costs, but keep the shortlist's answer.
                decision.costs = {}
                policy(context, servers, decision.costs)
            return decision
        return _choose(model, policy, context, servers, explain)

    def decide_held(
        self,
        question: Question,
        now: float,
        held_seconds: Mapping[Target, float],
        free: Collection[Target],
    ) -> Decision:
        """Decide for a held request, which waits for a busy target only if it gains by that."""
        decision = self.decide(question, now, held_seconds=held_seconds)
        leg = decision.prefill or decision
        policy = self._policies[question.policy or self._default]
        if leg.target in free or policy is balanced:  # Only `balanced` prices the wait itself.
            return decision
        other = self.decide(question, now, held_seconds=held_seconds, prefer=free)
        is_as_warm = (other.prefill or other).overlap_tokens >= leg.overlap_tokens
        return other if is_as_warm or policy in _BLIND_REASONS else decision

    def prefill_candidates(self, question: Question, now: float) -> Sequence[Target]:
        """The targets that could compute the prompt if none of it were cached."""
        model = self.fleet.model(question.model)
        servers = self._servers(model, question, (), now)
        if not question.may_split or servers[0].worker.id == question.bound_to:
            return servers
        prefillers = self._candidates(model.prefillers, question, (), now)
        if not prefillers:
            return servers
        return [*prefillers, *(t for t in servers if t.worker.role != "decode")]

    def note_sent(
        self, decision: Decision, seconds: float, prompt_id: int | None, now: float
    ) -> None:
        """Let later choices know of this one. `prompt_id` is given for a plain question."""
        context = decision.context
        leg = decision.prefill or decision
        traffic = context.traffic
        load = leg.target.load
        load.turn = traffic.turn
        if turn := context.turn:
            turn.table.note_sent(turn, context.prompt, leg.target, now)
        traffic.note_prompt(context.prompt.length, context.prompt.length - leg.overlap_tokens)
        if context.best_tokens:
            decoding = traffic.output_tokens * STEP_SECONDS * traffic.pace.decode
            until = now + load.backlog(now) + seconds + decoding
            traffic.note_use(context.best_key, prompt_id, now, until)
        if len(self.fleet.index.ranks) > LARGE_FLEET and (
            shortlist := self._shortlists.get(self.fleet.model(decision.model))
        ):
            shortlist.note_chosen(decision.target)

    def refresh(self, now: float, elapsed: float) -> None:
        """Update what changes too slowly to work out for each decision."""
        self.fleet.index.expire(now)
        for name in {worker.model for worker in self.fleet.workers.values() if worker.model}:
            model = self.fleet.model(name)
            rate_evictions(model.targets, model.traffic, now)
            for worker in model.workers:
                worker.speed.fade(model.traffic.pace, elapsed)
            for target in model.targets:
                target.load.expire_gauges(now)

    def _servers(
        self, model: Model, question: Question, prefer: Collection[Target], now: float
    ) -> Sequence[Target]:
        servers: Sequence[Target] = model.servers
        if model.has_pairs:
            decoder = next(worker for worker in model.workers if worker.needs_prefiller)
            if not (question.may_split and self._prefillers(model, question, (), now, decoder)):
                servers = self_sufficient(servers)
        if servers := self._candidates(servers, question, prefer, now):
            return servers
        raise cannot_split(model, question) or _no_worker(model, question)

    def _prefillers(
        self,
        model: Model,
        question: Question,
        prefer: Collection[Target],
        now: float,
        decoder: Worker,
    ) -> Sequence[Target]:
        partners = [t for t in model.prefillers if are_partners(t.worker, decoder, question.api)]
        return self._candidates(partners, question, prefer, now)

    def _candidates(
        self, targets: Sequence[Target], question: Question, prefer: Collection[Target], now: float
    ) -> Sequence[Target]:
        targets = _eligible(targets, question)
        if longest := self.fleet.model(question.model).longest_context:
            targets = _with_room(targets, question, longest)
        if question.exclude or now < self.fleet.avoids_until:
            targets = most_promising(targets, now, is_retry=bool(question.exclude))
        if prefer:
            targets = [target for target in targets if target in prefer] or targets
        return targets


def _eligible(targets: Sequence[Target], question: Question) -> Sequence[Target]:
    is_isolated = question.tenant.cache_salt
    if targets and (question.exclude or question.needs_url or question.why_unfit or is_isolated):
        usable = [
            target
            for target in targets
            if target.worker.id not in question.exclude
            and (target.worker.spec.url or not question.needs_url)
            and not (question.why_unfit and question.why_unfit(target.worker))
            and (not is_isolated or target.worker.honours_salt(question.api))
        ]
        targets = targets if len(usable) == len(targets) else usable
    if question.bound_to:
        targets = [target for target in targets if target.worker.id == question.bound_to]
    return targets


def _with_room(targets: Sequence[Target], question: Question, longest: int) -> Sequence[Target]:
    """Those whose context fits. What fits nowhere goes to the longest, to be refused there."""
    prompt = question.prompt
    needed = max(prompt.length + max(1, question.output_tokens), question.context_tokens)
    fitting = [target for target in targets if target.worker.fits(min(needed, longest))]
    # An estimated length is no ground for a refusal.
    return fitting if fitting or prompt.exact or question.context_tokens else targets


def _no_worker(model: Model, question: Question) -> Unavailable:
    def why(target: Target) -> str:
        worker = target.worker
        if worker.id in question.exclude:
            return "excluded"
        if question.why_unfit and (unfit := question.why_unfit(worker)):
            return unfit
        if worker.state != "ready":
            return worker.state
        if model.longest_context and not _with_room([target], question, model.longest_context):
            return f"limited to {worker.max_model_len} tokens"
        if question.tenant.cache_salt and not worker.honours_salt(question.api):
            return f"not known to honour `cache_salt` on {question.api}, which this tenant needs"
        if worker.needs_prefiller:
            return "without a prefill worker"
        return "only for prefill" if worker.role == "prefill" else "without a url"

    if question.bound_to:
        home = (why(target) for target in model.targets if target.worker.id == question.bound_to)
        return home_unavailable(question.bound_to, next(home, "not a worker of this model"))
    states = {target.worker.id: why(target) for target in model.targets[:10]}
    listed = "; ".join(f"{id} is {state}" for id, state in states.items())
    return Unavailable("no_worker", f"No worker can serve {quoted(model.name)} now: {listed}.")


def _choose(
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
        repeats = context.is_cached and policy not in _BLIND_REASONS
        turn = _name_of(prompt) + context.best_key if repeats else model.traffic.turn
    if turn := turn % len(targets):
        targets = [*targets[turn:], *targets[:turn]]
    costs: Costs | None = {} if explain else None
    target = policy(context, targets, costs)
    cached, loading = context.reach(target)
    return Decision(
        model.name,
        model.base,
        target,
        context,
        cached,
        prefill_work(cached, prompt.length) + loading * TOKEN_SECONDS + context.batch.work,
        reason or _BLIND_REASONS.get(policy) or _reason(context, target, cached),
        target.worker in model.pinned,
        target.index.revision,
        costs,
    )


def _name_of(prompt: Prompt) -> int:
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
        confirmed = max(confirmed, *(pooled.get(target.worker.pool, 0) for target in targets))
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
    if cached <= context.pooled.get(target.worker.pool, 0):
        return "pool_hit"
    return "predicted" if prompt.exact else "text_prefix"


def _split(
    model: Model,
    policy: Policy,
    context: RoutingContext,
    servers: Sequence[Target],
    prefillers_for: Callable[[Worker], Sequence[Target]],
    explain: bool,
) -> Decision | None:
    """Prefill by cache and decode by load, unless a decoder already holds most of the prompt."""
    length = context.prompt.length
    if any(2 * context.reach(target)[0] > length for target in servers):
        # The policy must agree, or one decoder with the system prompt would get everything.
        alone = _choose(model, policy, context, servers, explain)
        if 2 * alone.overlap_tokens > length and not alone.target.worker.needs_prefiller:
            return alone
    # The decode leg gets a copy, because the two legs have different best prefixes.
    decoding = replace(context)
    _find_best(model, context, model.prefillers)
    turn = _name_of(context.prompt) if context.is_cached else None
    decode = _choose(model, least_loaded, decoding, servers, explain, "split", turn)
    decoder = decode.target.worker
    if decoder.role != "decode" or not (prefillers := prefillers_for(decoder)):
        return None
    prefill = _choose(model, policy, context, prefillers, explain)
    decode.context = context
    decode.work = 0.0
    decode.prefill = prefill
    return decode
