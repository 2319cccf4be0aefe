"""Where each request's record begins and ends."""

import random
from collections.abc import Mapping
from typing import TYPE_CHECKING

from router.telemetry.requests.access_log import AccessLog
from router.telemetry.requests.recent import RecentRequests
from router.telemetry.requests.record import LONGEST_ID, RequestRecord
from router.telemetry.requests.totals import RequestTotals
from router.telemetry.requests.window import RequestWindow

if TYPE_CHECKING:  # It needs the `tracing` extra.
    from router.telemetry.requests.spans import OtlpTracer


class RequestJournal:
    """Owns everything that is made from requests' records, and hands each record to all of it.

    A front end calls `begin` when a request arrives, and `end` exactly once, however it ends.
    """

    def __init__(self) -> None:
        self.totals = RequestTotals()
        self.window = RequestWindow()
        self.recent = RecentRequests()
        self.access_log: AccessLog | None = None
        self.tracer: OtlpTracer | None = None

    @property
    def needs_every_record(self) -> bool:
        """If not, a front end may answer a question without a record, and only count it."""
        return bool(self.access_log or self.tracer)

    def begin(self, record: RequestRecord, given_id: str, now: float) -> None:
        """`given_id` is the client's own name for the request, or empty."""
        record.id = given_id[:LONGEST_ID] or f"{random.getrandbits(128):032x}"
        record.arrived_at = now
        self.recent.on_begin(record)

    def end(self, record: RequestRecord, status: int, now: float) -> None:
        record.on_end(status, now)
        self.recent.on_end(record, now)
        self.window.add(record, status, now)
        if record.is_forwarded:
            self.totals.add(record, status, now)
        if self.access_log:
            self.access_log.add(record, now)
        if trace := record.trace:
            record.trace = None
            trace.end(record)

    def advance(self, prefill_seconds: Mapping[str, float], now: float) -> None:
        """Call at each step of the history, with each tenant's total prefill seconds."""
        self.window.advance(prefill_seconds)
        self.totals.make_room(now)

    def fallbacks(self) -> dict[str, int]:
        return {
            "access_log_dropped": self.access_log.dropped if self.access_log else 0,
            "span_dropped": self.tracer.dropped if self.tracer else 0,
            "metric_labels_full": self.totals.overflowed,
        }
