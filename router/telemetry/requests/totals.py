"""Totals of forwarded requests since the start, by model and tenant, for the metrics."""

from collections import defaultdict

from router.scheduling.history import Histogram
from router.telemetry.requests.record import RequestRecord

MAX_SERIES = 256
_OTHER = "other"
_IDLE_SECONDS = 3600.0
_WAIT_BOUNDS = (0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)
_DURATION_BOUNDS = (0.1, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0)


class RequestSeries:
    """The totals of one model and tenant. Tokens are those of the requests that workers ran."""

    def __init__(self) -> None:
        self.statuses: defaultdict[int, int] = defaultdict(int)
        self.errors: defaultdict[str, int] = defaultdict(int)
        self.prompt_tokens = self.estimated_prompt_tokens = 0
        self.predicted_tokens = 0
        self.checked_prompt_tokens = 0
        self.cached_tokens = 0
        self.output_tokens = self.estimated_output_tokens = 0
        self.saved_seconds = 0.0
        self.held = Histogram(0.0, *_WAIT_BOUNDS)
        self.first_token = Histogram(*_WAIT_BOUNDS)
        self.duration = Histogram(*_DURATION_BOUNDS)
        self.used_at = 0.0

    def add(self, record: RequestRecord, status: int, now: float) -> None:
        self.used_at = now
        self.statuses[status] += 1
        if record.parsed_at is not None:
            self.held.observe(record.held_seconds(now))
        if record.first_token_at is not None:
            self.first_token.observe(record.first_token_at - record.arrived_at)
        if record.error:
            self.errors[record.error] += 1
        elif record.attempts:
            self.duration.observe(now - record.arrived_at)
        if record.has_run:
            self._add_tokens(record)

    def _add_tokens(self, record: RequestRecord) -> None:
        prompt_tokens = record.prompt_tokens or 0
        if record.is_prompt_counted:
            self.prompt_tokens += prompt_tokens
        else:
            self.estimated_prompt_tokens += prompt_tokens
        self.predicted_tokens += record.attempts[-1].predicted_tokens
        self.output_tokens += record.output_tokens or 0
        self.estimated_output_tokens += record.estimated_output_tokens or 0
        self.saved_seconds += record.saved_seconds()
        if record.cached_tokens is not None:
            self.checked_prompt_tokens += prompt_tokens
            self.cached_tokens += record.cached_tokens


class RequestTotals:
    """Owns a bounded table of series. Beyond `MAX_SERIES`, new pairs count as `other`."""

    def __init__(self) -> None:
        self.series: dict[tuple[str, str], RequestSeries] = {}
        self.overflowed = 0

    def add(self, record: RequestRecord, status: int, now: float) -> None:
        key = (record.model or "", record.tenant_label)
        series = self.series.get(key)
        if series is None:
            if len(self.series) >= MAX_SERIES:
                self.overflowed += 1
                key = (_OTHER, _OTHER)
            series = self.series.get(key) or self.series.setdefault(key, RequestSeries())
        series.add(record, status, now)

    def make_room(self, now: float) -> None:
        """Adapters and tenants come and go, so a full table drops those idle for an hour."""
        if len(self.series) >= MAX_SERIES:
            kept = self.series.items()
            self.series = {key: s for key, s in kept if now - s.used_at < _IDLE_SECONDS}
