"""Picks the worker for a question. Changes no load: `Scheduler` does that."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from router.errors import BadInput, Unavailable, quoted
from router.fleet.fleet import Fleet
from router.fleet.load.adapter_slots import BASE_MODEL
from router.fleet.load.speed import STEP_SECONDS
from router.fleet.model import Model
from router.fleet.worker import Target
from router.scheduling.candidates import candidates_among, prefillers_for, resting_for, servers_for
from router.scheduling.choice import BLIND_REASONS, choose, choose_pair, name_of
from router.scheduling.decision import Decision, Question
from router.scheduling.policy.balanced import balanced
from router.scheduling.policy.context import Policy, RoutingContext
from router.scheduling.policy.encoder_price import inputs_named_in
from router.scheduling.policy.eviction import rate_evictions
from router.scheduling.policy.shortlist import LARGE_FLEET, Shortlist
from router.scheduling.policy.simple import least_loaded, overlap, round_robin
from router.scheduling.policy.sources import find_pulls
from router.scheduling.pulls import begin_pull, review_pulls
from router.scheduling.roles import self_sufficient

POLICIES: Mapping[str, Policy] = {
    "balanced": balanced,
    "overlap": overlap,
    "round-robin": round_robin,
    "least-loaded": least_loaded,
}
_NOTHING_HELD: Mapping[Target, float] = {}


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
        may_wait: bool = False,
    ) -> Decision:
        """Where any eligible target is in `prefer`, the choice is among those.

        If no worker is in service, the choice is one that is resting.
        """
        policy = self._policies.get(question.policy or self._default)
        if policy is None:
            raise BadInput(
                "unknown_policy",
                f"{quoted(question.policy or '')} is no policy. Use {', '.join(self._policies)}.",
            )
        model, prompt = self.fleet.model(question.model), question.prompt
        pooled = model.matcher.pooled(prompt, now)
        matches, turn = model.matcher.match(prompt), question.turn
        if turn and turn.earlier:
            turn.credit_earlier(model, prompt, matches)
        context = RoutingContext(
            prompt, now, model.traffic, matches, pooled, held_seconds, turn, question.batch
        )
        # The shortlist knows only prefixes and load, so it could miss where these are cheapest.
        has_media = prompt.media or question.encoder_inputs
        if has_extras := has_media or prompt.lora_name or model.base_needs_slot:
            _note_extras(context, model, question)
        try:
            servers = servers_for(self.fleet, model, question, prefer, now)
        except Unavailable:
            if not (resting := resting_for(self.fleet, model, question, now, may_wait)):
                raise
            decision = choose(model, policy, context, resting, explain)
            decision.must_wait = may_wait
            return decision
        if question.bound_to:
            return choose(model, policy, context, servers, explain, "previous_response")
        if model.prefillers and question.may_split:
            partners_of = partial(prefillers_for, self.fleet, model, question, prefer, now)
            if split := choose_pair(model, policy, context, servers, partners_of, explain):
                return split
            servers = self_sufficient(servers)
        may_pull = model.sources and question.may_pull
        is_whole_fleet = len(servers) > LARGE_FLEET and servers is model.servers
        if is_whole_fleet and policy is balanced and not has_extras:
            if (shortlist := self._shortlists.get(model)) is None:
                shortlist = self._shortlists[model] = Shortlist(servers)
            likely = shortlist.pick(context.matches, now, name_of(prompt))
            if may_pull:
                context.pulls = find_pulls(context, model.sources, likely, question.api)
            decision = choose(model, policy, context, likely, False, turn=0)
            if explain:  # List every candidate's costs, but keep the shortlist's answer.
                decision.costs = {}
                policy(context, servers, decision.costs)
            return decision
        if may_pull:
            context.pulls = find_pulls(context, model.sources, servers, question.api)
        return choose(model, policy, context, servers, explain)

    def decide_held(
        self,
        question: Question,
        now: float,
        held_seconds: Mapping[Target, float],
        free: Collection[Target],
    ) -> Decision:
        """Decide for a held request, which waits for a busy target only if it gains by that."""
        decision = self.decide(question, now, held_seconds=held_seconds, may_wait=True)
        leg = decision.first_leg
        policy = self._policies[question.policy or self._default]
        if leg.target in free or policy is balanced:  # Only `balanced` prices the wait itself.
            return decision
        other = self.decide(question, now, held_seconds=held_seconds, prefer=free, may_wait=True)
        is_as_warm = other.first_leg.overlap_tokens >= leg.overlap_tokens
        return other if is_as_warm or policy in BLIND_REASONS else decision

    def add_costs(self, question: Question, decision: Decision, now: float) -> None:
        """Write down the candidates' costs for a decision that was made without them."""
        leg = decision.first_leg
        candidates = self.prefill_candidates(question, now)
        if leg.target in candidates:
            leg.costs = {}
            self._policies[question.policy or self._default](leg.context, candidates, leg.costs)

    def prefill_candidates(self, question: Question, now: float) -> Sequence[Target]:
        """The targets that could compute the prompt if none of it were cached."""
        model = self.fleet.model(question.model)
        servers = candidates_among(self.fleet, model, model.servers, question, (), now)
        if not question.may_split or question.bound_to:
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
        leg = decision.first_leg
        traffic = context.traffic
        load = leg.target.load
        load.turn = traffic.turn
        if decision.pull:
            begin_pull(decision.pull, context.prompt, now)
        if turn := context.turn:
            turn.table.note_sent(turn, context.prompt, leg.target, now)
        traffic.note_prompt(context.prompt.length, context.prompt.length - leg.overlap_tokens)
        if context.encoder_inputs:
            load.encoded.note_sent(context.encoder_inputs, leg.overlap_tokens)
        if context.best_tokens:
            decoding = traffic.output_tokens * STEP_SECONDS * traffic.pace.decode
            until = now + load.backlog.seconds(now) + seconds + decoding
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
            prefilling = sum(target.load.backlog.seconds(now) > 0 for target in model.targets)
            model.traffic.note_prefilling(prefilling / max(1, len(model.targets)), elapsed)
            model.traffic.pace.fade(elapsed)
            for worker in model.workers:
                worker.speed.fade(model.traffic.pace, elapsed)
                if worker.peer_group:
                    review_pulls(worker, model.traffic.pace, now, elapsed)
            for target in model.targets:
                target.load.expire(now)


def _note_extras(context: RoutingContext, model: Model, question: Question) -> None:
    prompt = question.prompt
    context.adapter = prompt.lora_name or (BASE_MODEL if model.base_needs_slot else None)
    named = inputs_named_in(prompt, question.tenant.name)
    context.encoder_inputs = question.encoder_inputs or named
