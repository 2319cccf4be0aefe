"""What `/v1/route` and `/v1/overlap` answer."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from indexer import ANY_TIER, NO_MATCH, Prompt
from router.fleet.model import Model
from router.scheduling.decision import Decision
from router.scheduling.history import candidates_of

_Exact = Annotated[bool, Meta(description="False if the tokens are an estimate.")]


class RouteAnswer(Struct, omit_defaults=True, gc=False):
    worker: str
    url: str | None
    dp_rank: int
    prompt_tokens: int
    overlap_tokens: int
    reason: str
    reservation: str | None = None
    cache_salt: Annotated[str | None, Meta(description="Send it on, in place of your own.")] = None
    source: Annotated[str | None, Meta(description="The peer that the worker pulls from.")] = None
    kv_transfer_params: Annotated[dict[str, Any] | None, Meta(description="Send it on.")] = None
    held_seconds: float | None = None
    prefill: str | None = None
    prefill_url: str | None = None
    prefill_dp_rank: int | None = None
    candidates: list[dict[str, Any]] | None = None
    prefill_candidates: list[dict[str, Any]] | None = None
    exact: _Exact = True


class WorkerOverlap(Struct, omit_defaults=True, gc=False):
    tokens: int
    tiers: dict[str, int]
    ranks: dict[str, int]
    pool_load_tokens: int | None = None


class OverlapAnswer(Struct, omit_defaults=True, gc=False):
    prompt_tokens: int
    workers: dict[str, WorkerOverlap]
    exact: _Exact = True


def explained(decision: Decision) -> RouteAnswer:
    answer = answer_of(decision)
    answer.candidates = candidates_of(decision)
    if decision.prefill:
        answer.prefill_candidates = candidates_of(decision.prefill)
    return answer


def answer_of(decision: Decision, cache_salt: str | None = None) -> RouteAnswer:
    target, leg = decision.target, decision.prefill
    answer = RouteAnswer(
        target.worker.id,
        target.worker.spec.url,
        target.header_rank,
        decision.context.prompt.length,
        (leg or decision).overlap_tokens,
        decision.reason,
        cache_salt=cache_salt,
        exact=decision.context.prompt.exact,
    )
    if decision.pull:
        answer.source = decision.pull.source.worker.id
        answer.kv_transfer_params = decision.transfer_params()
    if leg:
        answer.prefill, answer.prefill_url = leg.target.worker.id, leg.target.worker.spec.url
        answer.prefill_dp_rank = leg.target.header_rank
    return answer


def overlaps(model: Model, prompt: Prompt, now: float) -> dict[str, WorkerOverlap]:
    matches = model.matcher.match(prompt)
    pooled = model.matcher.pooled(prompt, now)
    workers = {worker.id: WorkerOverlap(0, {"gpu": 0}, {}) for worker in model.workers}
    for target in model.targets:
        entry, match = workers[target.worker.id], matches.get(target.index.id, NO_MATCH)
        for tier in target.index.main_group.tiers:
            name = tier.name.lower()
            entry.tiers[name] = max(entry.tiers.get(name, 0), match[tier])
        tokens = match[ANY_TIER]
        if (in_pool := pooled.get(target.index.id)) is not None:
            entry.tiers["pool"] = in_pool
            to_load, tokens = max(0, in_pool - tokens), max(tokens, in_pool)
            if (
                tokens > entry.tokens
                or entry.pool_load_tokens is None
                or to_load < entry.pool_load_tokens
            ):
                entry.pool_load_tokens = to_load
        entry.ranks[str(target.rank)] = tokens
        entry.tokens = max(entry.tokens, tokens)
    return workers
