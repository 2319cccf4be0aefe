"""Picks the worker for a question. Changes no load: `Scheduler` does that."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from indexer.pools.master import PoolMaster
from router.core.errors import BadInput, quoted
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.fleet.worker import Target
from router.load.speed import STEP_SECONDS
from router.policy.balanced import balanced
from router.policy.context import Policy, RoutingContext
from router.policy.decision import Decision, Question
from router.policy.eviction import rate_evictions
from router.policy.shortlist import LARGE_FLEET, Shortlist
from router.policy.simple import least_loaded, overlap, round_robin
from router.scheduling.candidates import candidates_among, prefillers_for, servers_for
from router.scheduling.choice import BLIND_REASONS, choose, choose_pair, name_of
from router.scheduling.roles import self_sufficient

POLICIES: Mapping[str, Policy] = {
    "balanced": balanced,
    "overlap": overlap,
    "round-robin": round_robin,
    "least-loaded": least_loaded,
}
_NOTHING_HELD: Mapping[Target, float] = {}
_NO_POOLS: Mapping[PoolMaster | None, int] = {}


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
        servers = servers_for(self.fleet, model, question, prefer, now)
        if question.bound_to:
            return choose(model, policy, context, servers, explain, "previous_response")
        if model.prefillers and question.may_split:
            partners_of = partial(prefillers_for, self.fleet, model, question, prefer, now)
            if split := choose_pair(model, policy, context, servers, partners_of, explain):
                return split
            servers = self_sufficient(servers)
        if len(servers) > LARGE_FLEET and policy is balanced and servers is model.servers:
            if (shortlist := self._shortlists.get(model)) is None:
                shortlist = self._shortlists[model] = Shortlist(servers)
            likely = shortlist.pick(context.matches, now, name_of(prompt))
            decision = choose(model, policy, context, likely, False, turn=0)
            if explain:  # List every candidate's costs, but keep the shortlist's answer.
                decision.costs = {}
                policy(context, servers, decision.costs)
            return decision
        return choose(model, policy, context, servers, explain)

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
        return other if is_as_warm or policy in BLIND_REASONS else decision

    def prefill_candidates(self, question: Question, now: float) -> Sequence[Target]:
        """The targets that could compute the prompt if none of it were cached."""
        model = self.fleet.model(question.model)
        servers = servers_for(self.fleet, model, question, (), now)
        if not question.may_split or servers[0].worker.id == question.bound_to:
            return servers
        prefillers = candidates_among(self.fleet, model, model.prefillers, question, (), now)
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
