"""The series of the router and of each worker, model and tenant: names, sources and help texts."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from api.routes.reporting.views import blocks_by_tier
from router.fleet.worker import Worker
from router.service.problems import router_problems
from router.service.service import Service
from router.telemetry.problems import problems_of

T = TypeVar("T")
Table = Mapping[str, tuple[str | Callable[[T], Any], str]]
"""By `name{label,label}`: the attribute or the function that gives its values, and its help."""


def _faults(kind: str) -> Callable[[Worker], int]:
    return lambda worker: sum(stream.faults[kind] for stream in worker.streams.by_rank.values())


def _skipped(worker: Worker) -> Counter[str]:
    return sum((stream.rank.skipped for stream in worker.streams.by_rank.values()), Counter())


def _ready_workers(service: Service) -> dict[str, int]:
    return {m.name: len({t.worker for t in m.servers}) for m in service.fleet.base_models()}


def _queue_total(kind: str) -> Callable[[Service], int]:
    return lambda service: service.scheduler.queue.totals[kind]


def _fallbacks(service: Service) -> dict[str, int]:
    replica = service.replica
    return dict(
        service.history.fallbacks,
        **service.journal.fallbacks(),
        previous_response_unknown=service.homes.unknown,
        record_dropped=service.recorder.dropped if service.recorder else 0,
        redis_call_failed=replica.link.failures if replica else 0,
        replica_message_dropped=replica.channel.dropped if replica else 0,
    )


OF_HTTP: Table[Any] = {
    "requests_total{route,status}": ("requests", "HTTP requests; 499 is a client that left."),
    "closed_connections_total{cause}": (
        "closed_connections",
        "Connections that the router closed at a limit.",
    ),
}
OF_ROUTER: Table[Service] = {
    "decisions_total{reason}": ("history.reasons", "Requests routed."),
    "tokenizations_total{route,source}": (
        "prompts.reader.counts",
        "Where prompts' tokens came from.",
    ),
    "ready_workers{model}": (_ready_workers, "Those that can serve."),
    "media_total{outcome}": (
        "prompts.reader.media.counts",
        "Images, sounds and videos in prompts, by how each was identified.",
    ),
    "held_requests": ("scheduler.queue.size", "Requests waiting in the router."),
    "holds_total": (_queue_total("held"), "Requests that had to wait."),
    "refused_requests_total": (_queue_total("refused"), "Requests that the queue answered 429."),
    "abandoned_holds_total": (_queue_total("abandoned"), "Held requests whose client left."),
    "resumed_holds_total": (
        _queue_total("resumed"),
        "Requests that were sent again, and got their place back.",
    ),
    "memory_used_bytes": ("memory.used_bytes", "In requests and reservations."),
    "memory_budget_bytes": ("memory.limit_bytes", "The limit on those."),
    "memory_refusals_total": ("memory.refused_total", "429s for want of memory."),
    "index_blocks": ("index.blocks", "Blocks that count against the limit."),
    "index_max_blocks": ("index.max_blocks", "The block limit."),
    "index_nodes": (lambda s: len(s.index.radix_tables.radix), "Distinct keys in the radix."),
    "shed_blocks_total": ("index.shed_blocks", "Blocks dropped at the limit."),
    "router_problem{code}": (
        lambda s: {p.code: 1 for p in router_problems(s)},
        "1 for each problem the router has.",
    ),
    "snapshots_total{outcome}": ("snapshots.outcomes", "Ranks saved and restored."),
    "warmings_total{outcome}": ("warmer.outcomes", "Requests that warm named prefixes."),
    "pool_lookups_total{outcome}": ("supervisor.pools.outcomes", "Queries to pool masters."),
    "fallbacks_total{kind}": (_fallbacks, "Other times that something was given up."),
}
OF_ROUTER_TIMES: Table[Any] = {
    "decision_seconds": ("decision_seconds", "Time to match and choose."),
    "time_to_first_token_seconds": ("first_token_seconds", "Of proxied streams, holding included."),
}
OF_WORKER: Table[Worker] = {
    "worker_state{state}": (lambda w: {w.state: 1}, "1 for its present state."),
    "worker_problem{code}": (
        lambda w: {p.code: 1 for p in problems_of(w, time.monotonic())},
        "1 for each problem it has.",
    ),
    "worker_ejections_total": ("health.ejections", "Times it was taken out of service."),
    "active_requests": ("active_requests", "Requests and reservations in flight."),
    "backlog_seconds": (
        lambda w: max(t.load.backlog.seconds(time.monotonic()) for t in w.targets),
        "Prefill ahead of a new request.",
    ),
    "blocks{tier}": (lambda w: blocks_by_tier(w.targets), "Indexed blocks."),
    "events_applied_total": (
        lambda w: sum(t.index.applied for t in w.targets),
        "Events applied.",
    ),
    "events_skipped_total{reason}": (_skipped, "Events skipped."),
    "event_lag_seconds": (
        lambda w: max(t.stream.lag_seconds for t in w.targets),
        "The last batch's age when applied.",
    ),
    "event_gaps_total": (_faults("gap"), "Gaps that could not be filled."),
    "batches_replayed_total": (_faults("replayed"), "Batches fetched by replay."),
    "batches_repeated_total": (_faults("repeat"), "Pushed batches ignored as repeats."),
    "replays_failed_total": (_faults("replay_failed"), "Replays that brought nothing."),
    "engine_restarts_total": (_faults("restart"), "Engine restarts noticed."),
    "routed_requests_total": ("accuracy.routed_requests", "Decisions for it."),
    "routed_prompt_tokens_total": (
        lambda w: w.accuracy.routed_prompt_tokens - w.accuracy.routed_estimated_tokens,
        "Their prompt tokens, where those were known exactly.",
    ),
    "routed_estimated_prompt_tokens_total": (
        "accuracy.routed_estimated_tokens",
        "An estimate of their other prompt tokens.",
    ),
    "routed_overlap_tokens_total": (
        "accuracy.routed_overlap_tokens",
        "Their predicted cached tokens.",
    ),
    "pulls_total": ("peering.pulls", "Requests that it was told to pull for."),
    "pulled_tokens_total": ("peering.pulled_tokens", "The tokens of those pulls."),
    "pull_failures_total{cause}": ("peering.failures", "Its pulls that missed or were slow."),
    "replies_total": ("accuracy.replies", "Proxied replies that succeeded."),
    "prompt_tokens_total": (
        lambda w: w.accuracy.prompt_tokens - w.accuracy.estimated_tokens,
        "Their prompt tokens, as the engine or the tokenizer counted them.",
    ),
    "estimated_prompt_tokens_total": (
        "accuracy.estimated_tokens",
        "An estimate of their other prompt tokens.",
    ),
    "predicted_cached_tokens_total": (
        "accuracy.predicted_tokens",
        "Their predicted cached tokens.",
    ),
    "checked_replies_total": ("accuracy.checked_replies", "Replies that reported cached tokens."),
    "exact_replies_total": (
        "accuracy.exact_replies",
        "Checked replies that equalled the prediction.",
    ),
    "checked_prompt_tokens_total": (
        "accuracy.checked_prompt_tokens",
        "Checked replies' prompt tokens.",
    ),
    "checked_predicted_tokens_total": (
        "accuracy.checked_predicted_tokens",
        "Checked replies' predicted cached tokens.",
    ),
    "actual_cached_tokens_total": (
        "accuracy.actual_tokens",
        "Checked replies' reported cached tokens.",
    ),
}
OF_PRESSURE: Table[Any] = {
    "saturation": ("saturation", "Demand over capacity; above 1, add workers."),
    "admission_on": ("is_admission_on", "1 while the admission rule applies."),
    "caches_oversubscribed": ("is_oversubscribed", "1 while cold requests wait for room."),
    "cold_requests": ("cold_requests", "Cold requests waiting."),
    "cold_wait_seconds": ("longest_wait_seconds", "The longest wait among them."),
}
OF_REQUESTS: Table[Any] = {
    "request_outcomes_total{status}": ("statuses", "Forwarded requests, refusals included."),
    "request_errors_total{code}": ("errors", "Those that were not served, by cause."),
    "request_prompt_tokens_total": (
        "prompt_tokens",
        "Prompt tokens of the requests that workers ran, by the engine's count or an exact one.",
    ),
    "request_estimated_prompt_tokens_total": (
        "estimated_prompt_tokens",
        "An estimate of their other prompt tokens.",
    ),
    "request_predicted_tokens_total": ("predicted_tokens", "Their predicted cached tokens."),
    "request_checked_prompt_tokens_total": (
        "checked_prompt_tokens",
        "Prompt tokens of the replies that reported cached tokens.",
    ),
    "request_cached_tokens_total": ("cached_tokens", "The cached tokens that they reported."),
    "request_output_tokens_total": ("output_tokens", "Output tokens that engines reported."),
    "request_estimated_output_tokens_total": (
        "estimated_output_tokens",
        "Events of the streams that reported none. Each has at least one token.",
    ),
    "prefill_saved_seconds_total": (
        "saved_seconds",
        "Estimated prefill time that the engines' caches saved, with or without the router's help.",
    ),
}
OF_REQUEST_TIMES: Table[Any] = {
    "request_held_seconds": ("held", "Time spent waiting in the router."),
    "request_first_token_seconds": ("first_token", "From arrival to a stream's first token."),
    "request_duration_seconds": ("duration", "From arrival to the end of a served request."),
}
OF_TENANT: Table[Any] = {
    "tenant_weight": ("weight", "Its weight."),
    "tenant_active_requests": ("in_flight", "Its requests and reservations in flight."),
    "tenant_held_requests": ("held", "Its requests waiting in the router."),
    "tenant_prefill_seconds_total": ("prefill_seconds", "Expected prefill time of all it sent."),
}
