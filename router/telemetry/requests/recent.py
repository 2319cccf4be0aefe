"""The latest requests, kept so that one can be found by its id."""

from collections import deque
from collections.abc import Iterator
from heapq import merge
from itertools import islice

from router.telemetry.requests.record import RequestRecord

KEPT_SERVED = 4096
KEPT_ERRORS = 1024
_KEPT_EXPLANATIONS = 256


class RecentRequests:
    """Owns the open requests and the last to end. Errors are kept apart, so they stay longer."""

    def __init__(self) -> None:
        self._open: dict[int, RequestRecord] = {}
        self._served: deque[RequestRecord] = deque(maxlen=KEPT_SERVED)
        self._errors: deque[RequestRecord] = deque(maxlen=KEPT_ERRORS)
        self._explained: deque[RequestRecord] = deque()

    def on_begin(self, record: RequestRecord) -> None:
        self._open[id(record)] = record

    def on_end(self, record: RequestRecord) -> None:
        del self._open[id(record)]
        (self._errors if record.error else self._served).append(record)
        if record.explanation:  # One is several times the size of the rest of a record.
            self._explained.append(record)
            if len(self._explained) > _KEPT_EXPLANATIONS:
                self._explained.popleft().explanation = None

    @property
    def has_errors(self) -> bool:
        return bool(self._errors)

    def find(self, sought: str, limit: int, *, only_errors: bool = False) -> list[RequestRecord]:
        """The latest with `sought` in their id, or as their tenant, model, worker or status.

        Open requests are listed only when something is sought. An exact id comes first.
        """
        records = reversed(self._errors) if only_errors else self._ended()
        if not sought:
            return list(islice(records, limit))
        still_open = () if only_errors else islice(self._open.values(), KEPT_SERVED)
        found = [record for record in (*still_open, *records) if _matches(record, sought)]
        return sorted(found, key=lambda record: record.id != sought)[:limit]

    def _ended(self) -> Iterator[RequestRecord]:
        both = reversed(self._served), reversed(self._errors)
        return iter(merge(*both, key=lambda record: record.ended_at or 0.0, reverse=True))


def _matches(record: RequestRecord, sought: str) -> bool:
    if sought in (record.tenant, record.model, record.error, record.trace_id, str(record.status)):
        return True
    if any(attempt.worker == sought for attempt in record.attempts):
        return True
    # A status would also turn up inside random ids, so a part of an id must be longer than one.
    return sought == record.id or (len(sought) > 3 and sought in record.id)
