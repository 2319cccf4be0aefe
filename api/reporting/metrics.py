"""The Prometheus page. It is read from live state, so a worker's series leave with it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, chain
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from api.reporting.request_metrics import ready_workers, request_families, tenant_families
from api.reporting.views import blocks_by_tier
from router.fleet.worker import Worker
from router.scheduling.pressure import Pressure, pressures
from router.service.problems import router_problems
from router.service.service import Service
from router.telemetry.history import Histogram
from router.telemetry.problems import problems_of

_Values = Mapping[Any, float] | float  # keyed by a label, or by a tuple of them
_WORKERS_PER_TURN = 64
_SAMPLES_PER_TURN = 500


def _faults(worker: Worker, kind: str) -> int:
    return sum(stream.faults[kind] for stream in worker.streams.by_rank.values())


def _skipped(worker: Worker) -> Counter[str]:
    return sum((stream.rank.skipped for stream in worker.streams.by_rank.values()), Counter())


_BY_WORKER: dict[str, tuple[str, Callable[[Worker, float], _Values]]] = {
    "worker_state{state}": ("1 for its present state.", lambda w, _: {w.state: 1}),
    "worker_problem{code}": (
        "1 for each problem it has.",
        lambda w, now: {p.code: 1 for p in problems_of(w, now)},
    ),
    "worker_ejections_total": (
        "Times it was taken out of service.",
        lambda w, _: w.health.ejections,
    ),
    "active_requests": ("Requests and reservations in flight.", lambda w, _: w.active_requests),
    "backlog_seconds": (
        "Prefill ahead of a new request.",
        lambda w, now: max(t.load.backlog(now) for t in w.targets),
    ),
    "blocks{tier}": ("Indexed blocks.", lambda w, _: blocks_by_tier(w.targets)),
    "events_applied_total": (
        "Events applied.",
        lambda w, _: sum(t.index.applied for t in w.targets),
    ),
    "events_skipped_total{reason}": ("Events skipped.", lambda w, _: _skipped(w)),
    "event_lag_seconds": (
        "The last batch's age when applied.",
        lambda w, _: max(t.stream.lag_seconds for t in w.targets),
    ),
    "event_gaps_total": ("Gaps that could not be filled.", lambda w, _: _faults(w, "gap")),
    "batches_replayed_total": ("Batches fetched by replay.", lambda w, _: _faults(w, "replayed")),
    "batches_repeated_total": (
        "Pushed batches ignored as repeats.",
        lambda w, _: _faults(w, "repeat"),
    ),
    "replays_failed_total": (
        "Replays that brought nothing.",
        lambda w, _: _faults(w, "replay_failed"),
    ),
    "engine_restarts_total": ("Engine restarts noticed.", lambda w, _: _faults(w, "restart")),
    "routed_requests_total": ("Decisions for it.", lambda w, _: w.accuracy.routed),
    "routed_prompt_tokens_total": (
        "Their prompt tokens.",
        lambda w, _: w.accuracy.routed_prompt_tokens,
    ),
    "routed_overlap_tokens_total": (
        "Their predicted cached tokens.",
        lambda w, _: w.accuracy.routed_overlap_tokens,
    ),
    "replies_total": ("Proxied replies that succeeded.", lambda w, _: w.accuracy.requests),
    "prompt_tokens_total": ("Their prompt tokens.", lambda w, _: w.accuracy.prompt_tokens),
    "predicted_cached_tokens_total": (
        "Their predicted cached tokens.",
        lambda w, _: w.accuracy.predicted_tokens,
    ),
    "checked_replies_total": (
        "Replies that reported cached tokens.",
        lambda w, _: w.accuracy.checked,
    ),
    "exact_replies_total": (
        "Checked replies that equalled the prediction.",
        lambda w, _: w.accuracy.exact,
    ),
    "checked_prompt_tokens_total": (
        "Checked replies' prompt tokens.",
        lambda w, _: w.accuracy.checked_prompt_tokens,
    ),
    "checked_predicted_tokens_total": (
        "Checked replies' predicted cached tokens.",
        lambda w, _: w.accuracy.checked_predicted_tokens,
    ),
    "actual_cached_tokens_total": (
        "Checked replies' reported cached tokens.",
        lambda w, _: w.accuracy.actual_tokens,
    ),
}


_BY_MODEL: dict[str, tuple[str, Callable[[Pressure], float]]] = {
    "saturation": ("Demand over capacity; above 1, add workers.", lambda p: p.saturation),
    "admission_on": ("1 while the admission rule applies.", lambda p: p.is_admission_on),
    "caches_oversubscribed": (
        "1 while cold requests wait for room.",
        lambda p: p.is_oversubscribed,
    ),
    "cold_requests": ("Cold requests waiting.", lambda p: p.cold_requests),
    "cold_wait_seconds": ("The longest wait among them.", lambda p: p.longest_wait_seconds),
}


def _family(
    declared: str, help: str, *first_labels: str
) -> CounterMetricFamily | GaugeMetricFamily:
    """`declared` is as in PromQL: `name{label,label}`."""
    name, _, labels = declared.rstrip("}").partition("{")
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"kvrouter_{name}", help, labels=[*first_labels, *filter(None, labels.split(","))])


def _add(family: CounterMetricFamily | GaugeMetricFamily, values: _Values, *first: str) -> Metric:
    if isinstance(values, Mapping):
        for key, value in values.items():
            family.add_metric([*first, *((key,) if isinstance(key, str) else key)], value)
    else:
        family.add_metric(first, values)
    return family


def _histogram(name: str, help: str, histogram: Histogram) -> Metric:
    buckets = list(
        zip([*map(str, histogram.bounds), "+Inf"], accumulate(histogram.counts), strict=True)
    )
    return HistogramMetricFamily(f"kvrouter_{name}", help, buckets, histogram.sum)


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _text_in_pieces(family: Metric) -> Iterator[bytes]:
    samples = family.samples
    for start in range(0, len(samples) or 1, _SAMPLES_PER_TURN):
        family.samples = samples[start : start + _SAMPLES_PER_TURN]
        text = generate_latest(_Collected([family]))
        # Only the first piece keeps the family's HELP and TYPE lines.
        yield text.split(b"\n", 2)[2] if start else text


class Metrics:
    """Owns the count of HTTP requests, and reads every other figure from the service."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._process = ProcessCollector(registry=CollectorRegistry())
        self.requests: Counter[tuple[str, int]] = Counter()
        self.closed_connections: Counter[str] = Counter()

    async def page(self) -> bytes:
        """A large fleet's page takes long, so it is made in turns."""
        families = {name: _family(name, help, "worker") for name, (help, _) in _BY_WORKER.items()}
        for number, worker in enumerate(list(self._service.fleet.workers.values()), 1):
            now = time.monotonic()
            for name, (_, read) in () if worker.removed else _BY_WORKER.items():
                _add(families[name], read(worker, now), worker.id)
            if number % _WORKERS_PER_TURN == 0:
                await asyncio.sleep(0)
        pieces = [generate_latest(_Collected([*self._of_router(), *self._process.collect()]))]
        by_model = request_families(list(self._service.journal.totals.series.items()))
        by_tenant = tenant_families(self._service.scheduler.accounts.by_label)
        for family in chain(families.values(), by_model, by_tenant):
            for piece in _text_in_pieces(family):
                pieces.append(piece)
                await asyncio.sleep(0)
        return b"".join(pieces)

    def _of_router(self) -> Iterator[Metric]:
        service = self._service
        history, index, queue = service.history, service.index, service.scheduler.queue
        requests = {(route, str(status)): n for (route, status), n in self.requests.items()}
        tokenizations = service.prompts.reader.counts
        table: list[tuple[str, str, _Values]] = [
            ("decisions_total{reason}", "Requests routed.", history.reasons),
            ("requests_total{route,status}", "HTTP requests; 499 is a client that left.", requests),
            (
                "tokenizations_total{route,source}",
                "Where prompts' tokens came from.",
                tokenizations,
            ),
            ("held_requests", "Requests waiting in the router.", queue.size),
            ("holds_total", "Requests that had to wait.", queue.held_total),
            (
                "refused_requests_total",
                "Requests that the queue answered 429.",
                queue.refused_total,
            ),
            ("memory_used_bytes", "In requests and reservations.", service.memory.used_bytes),
            ("memory_budget_bytes", "The limit on those.", service.memory.limit_bytes),
            ("memory_refusals_total", "429s for want of memory.", service.memory.refused_total),
            (
                "closed_connections_total{cause}",
                "Connections that the router closed at a limit.",
                self.closed_connections,
            ),
            ("index_blocks", "Blocks that count against the limit.", index.blocks),
            ("index_max_blocks", "The block limit.", index.max_blocks),
            ("index_nodes", "Distinct keys in the radix.", len(index.radix_tables.radix)),
            ("shed_blocks_total", "Blocks dropped at the limit.", index.shed_blocks),
            (
                "router_problem{code}",
                "1 for each problem the router has.",
                {p.code: 1 for p in router_problems(service)},
            ),
            ("snapshots_total{outcome}", "Ranks saved and restored.", service.snapshots.outcomes),
            (
                "warmings_total{outcome}",
                "Requests that warm named prefixes.",
                service.warmer.outcomes,
            ),
            (
                "pool_lookups_total{outcome}",
                "Queries to pool masters.",
                sum((m.outcomes for m in service.supervisor.pools.values()), Counter[str]()),
            ),
            (
                "fallbacks_total{kind}",
                "Other times that something was given up.",
                self._fallbacks(),
            ),
        ]
        models = pressures(service.fleet, service.scheduler, time.monotonic())
        for name, (help, read) in _BY_MODEL.items():
            table.append((f"{name}{{model}}", help, {p.model: read(p) for p in models}))
        for declared, help, values in table:
            yield _add(_family(declared, help), values)
        yield ready_workers(service.fleet)
        yield _histogram("decision_seconds", "Time to match and choose.", history.decision_seconds)
        yield _histogram(
            "time_to_first_token_seconds",
            "Of proxied streams, holding included.",
            history.first_token_seconds,
        )

    def _fallbacks(self) -> Mapping[str, float]:
        service, replica = self._service, self._service.replica
        return service.history.fallbacks | Counter(
            **service.journal.fallbacks(),
            previous_response_unknown=service.homes.unknown,
            record_dropped=service.recorder.dropped if service.recorder else 0,
            redis_call_failed=replica.link.failures if replica else 0,
            replica_message_dropped=replica.channel.dropped if replica else 0,
        )
