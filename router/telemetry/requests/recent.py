"""The latest requests, kept so that they can be searched."""

import math
from collections import deque
from collections.abc import Collection
from heapq import nlargest
from itertools import chain, islice

from router.telemetry.requests.record import RequestRecord
from router.telemetry.requests.search import Search

KEPT_SERVED = 4096
KEPT_ERRORS = 1024
KEPT_EXPLANATIONS = 512


class RecentRequests:
    """Owns the open requests and the last to end. Errors are kept apart, so they stay longer."""

    def __init__(self) -> None:
        self._open: dict[int, RequestRecord] = {}
        self._served: deque[RequestRecord] = deque(maxlen=KEPT_SERVED)
        self._errors: deque[RequestRecord] = deque(maxlen=KEPT_ERRORS)
        self._explained_quick: deque[RequestRecord] = deque()
        self._explained_slow: deque[RequestRecord] = deque()

    def on_begin(self, record: RequestRecord) -> None:
        self._open[id(record)] = record

    def on_end(self, record: RequestRecord, now: float) -> None:
        del self._open[id(record)]
        (self._errors if record.error else self._served).append(record)
        if record.explanation:  # One is several times the size of the rest of a record.
            explained = self._explained_slow if record.is_slow(now) else self._explained_quick
            explained.append(record)
            if len(explained) > KEPT_EXPLANATIONS:
                oldest = explained.popleft()
                oldest.explanation, oldest.is_explanation_dropped = None, True

    @property
    def open(self) -> Collection[RequestRecord]:
        """The oldest first."""
        return self._open.values()

    @property
    def has_errors(self) -> bool:
        return bool(self._errors)

    def find(
        self, sought: str, limit: int, now: float, *, only_errors: bool = False
    ) -> list[RequestRecord]:
        """An exact id comes first, then open requests from the oldest, then the last to end.

        With nothing sought, the only open requests listed are those held, in up to half the room.
        """
        kept = [self._errors] if only_errors else [self._errors, self._served]
        still_open = () if only_errors else self.open
        if sought:
            matches = Search(sought, now).matches
            found = list(filter(matches, chain(islice(still_open, KEPT_SERVED), *kept)))
        else:
            found = list(islice((r for r in still_open if r.is_held), limit // 2))
            found += (r for records in kept for r in islice(reversed(records), limit))
        return nlargest(limit, found, key=lambda r: (r.id == sought, r.ended_at or math.inf))
