"""Which targets may serve a question, and what to say when none may."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from router.errors import Unavailable, quoted
from router.fleet.ejection import most_promising
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.fleet.worker import Target, Worker
from router.scheduling.decision import Question
from router.scheduling.roles import are_partners, cannot_split, self_sufficient
from router.scheduling.tenant import DEFAULT_TENANT


def servers_for(
    fleet: Fleet, model: Model, question: Question, prefer: Collection[Target], now: float
) -> Sequence[Target]:
    servers: Sequence[Target] = model.servers
    if model.has_pairs:
        decoder = next(worker for worker in model.workers if worker.needs_prefiller)
        if not (question.may_split and prefillers_for(fleet, model, question, (), now, decoder)):
            servers = self_sufficient(servers)
    if servers := candidates_among(fleet, model, servers, question, prefer, now):
        return servers
    raise cannot_split(model, question) or _no_worker(model, question)


def resting_for(
    fleet: Fleet, model: Model, question: Question, now: float, may_wait: bool
) -> Sequence[Target]:
    """The targets that cannot serve it yet, but will without a restart."""
    targets = model.resting
    if not may_wait:  # A paused engine keeps a request until it resumes.
        alone = self_sufficient([t for t in targets if t.worker.role != "prefill"])
        targets = [target for target in alone if target.worker.state != "sleeping"]
    found = candidates_among(fleet, model, targets, question, (), now)
    if found or not (may_wait and question.tenant.cache_salt):
        return found
    targets = [*model.servers, *model.prefillers, *targets]
    untried = [t for t in targets if t.worker.client and t.worker.salt_proof is None]
    unsalted = replace(question, tenant=DEFAULT_TENANT)
    return candidates_among(fleet, model, untried, unsalted, (), now)


def prefillers_for(
    fleet: Fleet,
    model: Model,
    question: Question,
    prefer: Collection[Target],
    now: float,
    decoder: Worker,
) -> Sequence[Target]:
    partners = [t for t in model.prefillers if are_partners(t.worker, decoder, question.api)]
    return candidates_among(fleet, model, partners, question, prefer, now)


def candidates_among(
    fleet: Fleet,
    model: Model,
    targets: Sequence[Target],
    question: Question,
    prefer: Collection[Target],
    now: float,
) -> Sequence[Target]:
    needs_url = question.needs_url and model.lacks_urls
    if question.exclude or needs_url or question.why_unfit or question.tenant.cache_salt:
        targets = _eligible(targets, question)
    if question.bound_to:
        targets = [target for target in targets if target.worker.id == question.bound_to]
    if model.longest_context:
        targets = _with_room(targets, question, model.longest_context)
    if question.exclude or now < fleet.avoids_until:
        targets = most_promising(targets, now, is_retry=bool(question.exclude))
    if prefer:
        targets = [target for target in targets if target in prefer] or targets
    return targets


def _context_needed(question: Question) -> int:
    return max(question.prompt.length + max(1, question.output_tokens), question.context_tokens)


def _eligible(targets: Sequence[Target], question: Question) -> Sequence[Target]:
    is_isolated = question.tenant.cache_salt
    usable = [
        target
        for target in targets
        if target.worker.id not in question.exclude
        and (target.worker.spec.url or not question.needs_url)
        and not (question.why_unfit and question.why_unfit(target.worker))
        and (not is_isolated or target.worker.honours_salt(question.api))
    ]
    return targets if len(usable) == len(targets) else usable


def _with_room(targets: Sequence[Target], question: Question, longest: int) -> Sequence[Target]:
    """Those whose context fits. What fits nowhere goes to the longest, to be refused there."""
    needed = _context_needed(question)
    fitting = [target for target in targets if target.worker.fits(min(needed, longest))]
    # An estimated length is no ground for a refusal.
    return fitting if fitting or question.prompt.exact or question.context_tokens else targets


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
            return (
                f"not known to honour `cache_salt` on {question.api}; "
                "give this tenant `isolated: false` to serve it there"
            )
        if worker.needs_prefiller:
            return "without a prefill worker"
        return "only for prefill" if worker.role == "prefill" else "without a url"

    if question.bound_to:
        home = (why(target) for target in model.targets if target.worker.id == question.bound_to)
        return home_unavailable(question.bound_to, next(home, "not a worker of this model"))
    states = {target.worker.id: why(target) for target in model.targets[:10]}
    listed = "; ".join(f"{id} is {state}" for id, state in states.items())
    return Unavailable("no_worker", f"No worker can serve {quoted(model.name)} now: {listed}.")


def home_unavailable(worker_id: str, why: str) -> Unavailable:
    return Unavailable(
        "home_unavailable",
        f"Only {worker_id} has that response, and it is {why}. "
        "Retry, or send the whole conversation.",
    )
