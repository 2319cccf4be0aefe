"""The metrics by model and by tenant."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from router.fleet.fleet import Fleet
from router.telemetry.requests.totals import RequestSeries
from router.tenants.accounts import TenantUsage

SeriesByLabels = list[tuple[tuple[str, str], RequestSeries]]
_LABELS = ("model", "tenant")
_COUNTS = {
    "request_outcomes_total": ("statuses", "status", "Forwarded requests, refusals included."),
    "request_errors_total": ("errors", "code", "Those that were not served, by cause."),
}
_SUMS = {
    "request_prompt_tokens_total": ("prompt_tokens", "Served requests' prompt tokens."),
    "request_predicted_tokens_total": ("predicted_tokens", "Their predicted cached tokens."),
    "request_checked_prompt_tokens_total": (
        "checked_prompt_tokens",
        "Prompt tokens of the replies that reported cached tokens.",
    ),
    "request_cached_tokens_total": ("cached_tokens", "The cached tokens that they reported."),
    "request_output_tokens_total": ("output_tokens", "Served requests' output tokens."),
    "prefill_saved_seconds_total": ("saved_seconds", "Estimated prefill time that hits saved."),
}
_HISTOGRAMS = {
    "request_held_seconds": ("held", "Time spent waiting in the router."),
    "request_first_token_seconds": ("first_token", "From arrival to a stream's first token."),
    "request_duration_seconds": ("duration", "From arrival to the end of a served request."),
}
_BY_TENANT = {
    "tenant_weight": ("weight", "Its weight."),
    "tenant_active_requests": ("in_flight", "Its requests and reservations in flight."),
    "tenant_held_requests": ("held", "Its requests waiting in the router."),
    "tenant_prefill_seconds_total": ("prefill_seconds", "Expected prefill time of all it sent."),
}


def tenant_families(usages: Mapping[str, TenantUsage]) -> Iterator[Metric]:
    for name, (attribute, help) in _BY_TENANT.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"kvrouter_{name}", help, labels=["tenant"])
        for tenant, usage in usages.items():
            family.add_metric([tenant], getattr(usage, attribute))
        yield family


def ready_workers(fleet: Fleet) -> Metric:
    family = GaugeMetricFamily("kvrouter_ready_workers", "Those that can serve.", labels=["model"])
    for name in dict.fromkeys(worker.model for worker in fleet.workers.values() if worker.model):
        family.add_metric([name], len({target.worker for target in fleet.model(name).servers}))
    return family


def request_families(table: SeriesByLabels) -> Iterator[Metric]:
    for name, (attribute, label, help) in _COUNTS.items():
        counts = CounterMetricFamily(f"kvrouter_{name}", help, labels=[*_LABELS, label])
        for labels, series in table:
            for key, count in getattr(series, attribute).items():
                counts.add_metric([*labels, str(key)], count)
        yield counts
    for name, (attribute, help) in _SUMS.items():
        sums = CounterMetricFamily(f"kvrouter_{name}", help, labels=_LABELS)
        for labels, series in table:
            sums.add_metric(labels, getattr(series, attribute))
        yield sums
    for name, (attribute, help) in _HISTOGRAMS.items():
        histograms = HistogramMetricFamily(f"kvrouter_{name}", help, labels=_LABELS)
        for labels, series in table:
            histogram = getattr(series, attribute)
            edges = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            buckets = list(zip(edges, accumulate(histogram.counts), strict=True))
            histograms.add_metric(labels, buckets, histogram.sum)
        yield histograms
