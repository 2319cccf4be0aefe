"""A request's record as OpenTelemetry spans. Importing this needs the `tracing` extra."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.telemetry.requests.record import Attempt, RequestRecord

_W3C = TraceContextTextMapPropagator()
# OpenTelemetry has names of its own for these fields. The others go under `kvrouter.`.
_STANDARD_NAMES = {
    "status": "http.response.status_code",
    "error": "error.type",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}


class OtlpTracer:
    """Owns the exporter, which sends from a thread of its own. `OTEL_*` variables configure it."""

    def __init__(self, version: str) -> None:
        self._exporter = _CountingExporter(_otlp_exporter())
        ours = Resource.create({"service.name": "kvrouter", "service.version": version})
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("kvrouter", version)

    @property
    def dropped(self) -> int:
        return self._exporter.failed

    def begin(self, record: RequestRecord, headers: Mapping[str, str]) -> None:
        record.trace = _OpenSpans(self._tracer, record, extract(headers, Context()))

    def close(self) -> None:
        """Send what is left. This waits for the collector."""
        self._provider.shutdown()


class _OpenSpans:
    """Starts the spans that a worker must hear of. The rest are made from the record at its end."""

    def __init__(self, tracer: Tracer, record: RequestRecord, parent: Context) -> None:
        self._tracer = tracer
        self._epoch_offset_ns = time.time_ns() - time.monotonic_ns()
        self._root = self._start(record.route, parent, record.arrived_at, SpanKind.SERVER)
        self._inside = set_span_in_context(self._root, parent)
        self._attempts: list[Span] = []
        if self._root.is_recording():
            record.trace_id = f"{self._root.get_span_context().trace_id:032x}"

    def begin_attempt(self, now: float) -> str:
        span = self._start("attempt", self._inside, now, SpanKind.CLIENT)
        self._attempts.append(span)
        headers: dict[str, str] = {}
        _W3C.inject(headers, set_span_in_context(span))
        return headers["traceparent"]

    def end(self, record: RequestRecord) -> None:
        if not self._root.is_recording():
            return
        assert record.ended_at is not None
        ended_at = record.ended_at
        if record.read_at is not None and record.parsed_at is not None:
            self._add("tokenize", record.read_at, record.parsed_at)
        for span, attempt in zip(self._attempts, record.attempts, strict=True):
            self._end_attempt(span, attempt, ended_at)
        if record.held_since is not None:
            self._add("hold", record.held_since, ended_at)
        if record.first_token_at is not None:
            self._root.add_event("first_token", timestamp=self._ns(record.first_token_at))
        self._root.set_attributes(_attributes(record.fields(ended_at) | {"trace_id": None}))
        if record.ending == "failed":
            self._root.set_status(StatusCode.ERROR, record.detail)
        self._root.end(self._ns(ended_at))

    def _end_attempt(self, span: Span, attempt: Attempt, request_ended_at: float) -> None:
        if attempt.held_seconds:
            self._add("hold", attempt.began_at - attempt.held_seconds, attempt.began_at)
        names = ("worker", "dp_rank", "prefill_worker", "reason", "predicted_tokens")
        span.set_attributes(_attributes({name: getattr(attempt, name) for name in names}))
        if attempt.failure:
            span.set_status(StatusCode.ERROR, attempt.failure)
        span.end(self._ns(attempt.ended_at or request_ended_at))

    def _add(self, name: str, began_at: float, ended_at: float) -> None:
        self._start(name, self._inside, began_at, SpanKind.INTERNAL).end(self._ns(ended_at))

    def _start(self, name: str, parent: Context, at: float, kind: SpanKind) -> Span:
        return self._tracer.start_span(name, parent, kind, start_time=self._ns(at))

    def _ns(self, monotonic: float) -> int:
        return self._epoch_offset_ns + round(monotonic * 1e9)


def _attributes(fields: Mapping[str, Any]) -> dict[str, Any]:
    known = ((name, value) for name, value in fields.items() if value is not None)
    return {_STANDARD_NAMES.get(name, f"kvrouter.{name}"): value for name, value in known}


class _CountingExporter(SpanExporter):
    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self.failed = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._exporter.export(spans)
        if result is not SpanExportResult.SUCCESS:
            self.failed += len(spans)
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _otlp_exporter() -> SpanExporter:
    """Each exporter is imported only if it is used, since gRPC takes much memory."""
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    match (protocol or "http/protobuf").strip().lower():
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter()
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter()
    raise ValueError(f"the OTLP protocol {protocol!r} is neither http/protobuf nor grpc")
