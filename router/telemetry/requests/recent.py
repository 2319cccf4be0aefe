"""The latest requests, kept so that one can be found by its id."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from heapq import nlargest
from itertools import chain, islice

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
        kept = [self._errors] if only_errors else [self._errors, self._served]
        if sought:
            still_open = () if only_errors else islice(self._open.values(), KEPT_SERVED)
            found = _matching(chain(still_open, *kept), sought)
        else:
            found = chain.from_iterable(islice(reversed(records), limit) for records in kept)
        return nlargest(limit, found, key=lambda r: (r.id == sought, r.ended_at or math.inf))


def _matching(records: Iterable[RequestRecord], sought: str) -> Iterator[RequestRecord]:
    status = int(sought) if re.fullmatch("[1-5][0-9][0-9]", sought) else 0
    # A status would also turn up inside random ids, so a part of an id must be longer than one.
    may_be_part = len(sought) > 3
    for record in records:
        worker = record.attempts[-1].worker if record.attempts else None
        names = (record.id, record.tenant, record.model, worker, record.error, record.trace_id)
        if sought in names or record.status == status or (may_be_part and sought in record.id):
            yield record
