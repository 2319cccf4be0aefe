"""The Prometheus page. It is read from live state, so a worker's series leave with it."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from api.routes.reporting import series
from api.server.application import Application
from router.scheduling.history import Histogram
from router.scheduling.pressure import pressures
from router.service.service import Service

_Values = Mapping[Any, float] | float | Histogram  # A mapping's keys are a label, or several.
_SUBJECTS_PER_TURN = 64
_SAMPLES_PER_TURN = 500


def _family(declared: str, help: str, *first_labels: str, is_histogram: bool) -> Any:
    """`declared` is as in PromQL: `name{label,label}`."""
    name, _, own = f"kvrouter_{declared}".rstrip("}").partition("{")
    labels = [*first_labels, *filter(None, own.split(","))]
    if is_histogram:
        return HistogramMetricFamily(name, help, labels=labels)
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(name, help, labels=labels)


def _add(family: Any, values: _Values, *first: str) -> None:
    if isinstance(values, Histogram):
        edges = [*map(str, values.bounds), "+Inf"]
        family.add_metric(first, [*zip(edges, accumulate(values.counts), strict=True)], values.sum)
    elif isinstance(values, Mapping):
        for key, value in values.items():
            own = key if isinstance(key, tuple) else (key,)
            family.add_metric([*first, *map(str, own)], value)
    else:
        family.add_metric(first, values)


async def _read(
    table: series.Table[Any],
    subjects: Iterable[tuple[tuple[str, ...], Any]],
    *labels: str,
    is_histogram: bool = False,
) -> list[Metric]:
    """Each subject comes with its values for `labels`."""
    readers = [
        (
            _family(declared, help, *labels, is_histogram=is_histogram),
            attrgetter(source) if isinstance(source, str) else source,
        )
        for declared, (source, help) in table.items()
    ]
    for number, (names, subject) in enumerate(subjects, 1):
        for family, read in readers:
            _add(family, read(subject), *names)
        if number % _SUBJECTS_PER_TURN == 0:
            await asyncio.sleep(0)
    return [family for family, _ in readers]


class _Collected(NamedTuple):
    family: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.family]


def _text_in_pieces(family: Metric) -> Iterator[bytes]:
    samples = family.samples
    for start in range(0, len(samples) or 1, _SAMPLES_PER_TURN):
        family.samples = samples[start : start + _SAMPLES_PER_TURN]
        text = generate_latest(_Collected(family))
        # Only the first piece keeps the family's HELP and TYPE lines.
        yield text.split(b"\n", 2)[2] if start else text


class Metrics:
    """Makes the page from the service's figures, and those of the application that serves it."""

    def __init__(self, service: Service, app: Application) -> None:
        self._service = service
        self._app = app
        self._process = ProcessCollector(registry=CollectorRegistry())

    async def page(self, *, with_tenants: bool) -> bytes:
        """A large fleet's page takes long, so it is made in turns."""
        service = self._service
        workers = (((w.id,), w) for w in list(service.fleet.workers.values()) if not w.removed)
        models = pressures(service.fleet, service.scheduler, time.monotonic())
        requests = list(service.journal.totals.series.items())
        tenants = [((name,), usage) for name, usage in service.scheduler.accounts.by_label.items()]
        families = [
            *await _read(series.OF_HTTP, [((), self._app)]),
            *await _read(series.OF_ROUTER, [((), service)]),
            *await _read(series.OF_ROUTER_TIMES, [((), service.history)], is_histogram=True),
            *self._process.collect(),
            *await _read(series.OF_WORKER, workers, "worker"),
            *await _read(series.OF_PRESSURE, (((p.model,), p) for p in models), "model"),
            *await _read(series.OF_REQUESTS, requests, "model", "tenant"),
            *await _read(series.OF_REQUEST_TIMES, requests, "model", "tenant", is_histogram=True),
            *await _read(series.OF_TENANT, tenants, "tenant"),
        ]
        pieces = []
        for family in families:
            if not with_tenants:
                family.samples = [each for each in family.samples if "tenant" not in each.labels]
            for piece in _text_in_pieces(family):
                pieces.append(piece)
                await asyncio.sleep(0)
        return b"".join(pieces)
