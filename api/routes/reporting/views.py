"""Workers and prefixes as the API shows them. Keys, salts and prompts are never among it."""

from pydantic import BaseModel, Field

from router.engines.known import EngineName
from router.engines.profile import Role
from router.fleet.fleet import Fleet
from router.fleet.spec import PeerSpec
from router.fleet.worker import State, Target, Worker
from router.membership.prefixes import Prefix
from router.membership.warmer import Warmer
from router.scheduling.handover import handover_of
from router.telemetry.problems import problems_of


class ProblemView(BaseModel):
    code: str
    message: str


class LastErrorView(BaseModel):
    cause: str = Field(description="Its status and kind. A message could quote the prompt.")
    seconds_ago: float


class RankView(BaseModel):
    last_seq: int | None = Field(description="The last batch applied.")
    blocks: int


class AccuracyView(BaseModel):
    routed_requests: int
    routed_prompt_tokens: int
    routed_overlap_tokens: int
    replies: int = Field(description="Proxied requests that succeeded.")
    checked_replies: int = Field(description="Those that reported their cached tokens.")
    exact_replies: int
    prompt_tokens: int
    predicted_tokens: int
    checked_prompt_tokens: int
    checked_predicted_tokens: int
    actual_tokens: int = Field(description="Of the checked replies.")
    engine_queried_tokens: int = Field(description="By the engine's own counters.")
    engine_hit_tokens: int


class HandoverView(BaseModel):
    tokens: int = Field(description="Of the recent sessions that only this worker holds.")
    sessions: int
    seconds_left: float = Field(description="Until those, and any unseen ones, count as ended.")
    can_stop: bool = Field(description="It has no such session, no request and no pull.")


class WorkerView(BaseModel):
    id: str
    url: str | None
    model: str | None
    state: State = Field(description="`ready` when it takes traffic.")
    active_requests: int
    blocks: int
    ranks: dict[str, RankView]
    problems: list[ProblemView]
    engine: EngineName
    role: Role
    draining: bool
    peer: PeerSpec | None
    handover: HandoverView | None = Field(description="Null unless it is draining.")
    is_up: bool | None = Field(description="Whether it passes its checks. Null without a `url`.")
    last_error: LastErrorView | None = Field(description="The last request it failed or refused.")
    aliases: list[str]
    adapters: list[str]
    adapter_slots: int | None = Field(description="How many adapters it runs at once.")
    events: list[str] = Field(description="The endpoints that are followed.")
    block_size: int | None
    tiers: dict[str, int] = Field(description="Blocks by tier.")
    cache_fill: float | None = Field(description="Indexed GPU blocks over the cache's capacity.")
    backlog_seconds: float
    accuracy: AccuracyView


class PrefixView(BaseModel):
    id: str
    model: str
    copies: int
    prompt_tokens: int | None
    workers: list[str] = Field(description="Those that hold it now.")
    problems: list[ProblemView]


def blocks_by_tier(targets: list[Target]) -> dict[str, int]:
    tiers: dict[str, int] = {}
    for target in targets:
        for tier, table in target.index.main_group.tiers.items():
            tiers[tier.name.lower()] = tiers.get(tier.name.lower(), 0) + len(table)
    return tiers


def worker_view(fleet: Fleet, worker: Worker, now: float) -> WorkerView:
    targets = worker.targets
    tiers, learnt = blocks_by_tier(targets), targets[0].index.learnt_shape
    block_size = learnt.block_size if learnt else worker.streams.traits.block_size
    capacity = (worker.capacity_tokens or 0) * len(targets)
    is_followed = bool(worker.followers or any(target.stream.batches for target in targets))
    error = worker.health.last_error
    return WorkerView(
        id=worker.id,
        url=worker.spec.url,
        model=worker.model,
        state=worker.state,
        active_requests=worker.active_requests,
        blocks=sum(tiers.values()),
        ranks={
            str(t.rank): RankView(last_seq=t.stream.last_seq, blocks=t.index.main_group.blocks)
            for t in targets
        },
        problems=[ProblemView(**problem._asdict()) for problem in problems_of(worker, now)],
        engine=worker.engine.name,
        role=worker.role,
        draining=worker.spec.draining,
        peer=worker.spec.peer,
        handover=HandoverView(**handover_of(fleet, worker, now)._asdict())
        if worker.spec.draining
        else None,
        is_up=worker.health.up if worker.spec.url else None,
        last_error=LastErrorView(cause=error[0], seconds_ago=now - error[1]) if error else None,
        aliases=worker.names[1:],
        adapters=worker.adapters,
        adapter_slots=worker.adapter_slots or None,
        events=[follower.source.events for follower in worker.followers],
        block_size=block_size,
        tiers=tiers,
        cache_fill=min(1.0, tiers["gpu"] * (block_size or 0) / capacity)
        if capacity and is_followed
        else None,
        backlog_seconds=max(target.load.backlog.seconds(now) for target in targets),
        accuracy=AccuracyView.model_validate(worker.accuracy, from_attributes=True),
    )


def prefix_view(warmer: Warmer, prefix: Prefix) -> PrefixView:
    spec = prefix.spec
    problems = [ProblemView(code="warming_failed", message=prefix.error)] if prefix.error else []
    return PrefixView(
        id=spec.id,
        model=spec.model,
        copies=spec.copies,
        prompt_tokens=prefix.prompt.length if prefix.prompt else None,
        workers=[worker.id for worker in warmer.holders(prefix)],
        problems=problems,
    )
