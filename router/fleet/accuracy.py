"""A worker's predicted hits beside its real ones."""

from collections import deque
from typing import Literal

_RECENT = 50
_ENOUGH_CHECKS = 5
_MISS_SHARE = 0.3
_WINDOW_REQUESTS = 10
_SILENT_REQUESTS = 5
_SILENT_SECONDS = 2.0
Miss = Literal["overload", "unexplained"]


class Accuracy:
    """Owns one worker's counts of predicted and actual hits, and says when they disagree."""

    def __init__(self) -> None:
        # These count every decision, whether or not a reply passes through the router.
        self.routed_requests = self.routed_prompt_tokens = self.routed_overlap_tokens = 0
        self.replies = self.prompt_tokens = self.predicted_tokens = 0
        # These are the parts of the two counts of prompt tokens that were worked out from text.
        self.routed_estimated_tokens = self.estimated_tokens = 0
        # These count only replies that reported their cached tokens.
        self.checked_replies = self.exact_replies = 0
        self.checked_prompt_tokens = self.checked_predicted_tokens = self.actual_tokens = 0
        # These follow the engine's own counters, from when the router first read them.
        self.engine_hit_tokens = self.engine_queried_tokens = 0
        self.counters_disagree = False
        self._misses: deque[Miss | None] = deque(maxlen=_RECENT)
        self._window_had_queue = self._counters_had_queue = False
        self._counters: tuple[int, int] | None = None
        self._window_start = (0, 0, 0)

    @property
    def replies_disagree(self) -> bool:
        misses = self._misses
        return len(misses) - misses.count(None) >= max(_ENOUGH_CHECKS, _MISS_SHARE * len(misses))

    @property
    def blames_overload(self) -> bool:
        """Whether the hits that went missing were mostly lost while their requests waited."""
        if self.replies_disagree:
            return self._misses.count("overload") > self._misses.count("unexplained")
        return self._counters_had_queue

    def note_reply(
        self, prompt_tokens: int, predicted: int, actual: int | None, slack: int | None, cause: Miss
    ) -> None:
        """A prediction within `slack` tokens is no miss. With None it was only an estimate."""
        self.replies += 1
        self.prompt_tokens += prompt_tokens
        self.predicted_tokens += predicted
        if actual is None:
            return
        self.checked_replies += 1
        self.exact_replies += actual == predicted
        self.checked_prompt_tokens += prompt_tokens
        self.checked_predicted_tokens += predicted
        self.actual_tokens += actual
        if slack is not None and (predicted or actual):
            self._misses.append(cause if abs(actual - predicted) > slack or not actual else None)

    def note_counters(self, hits: int, queries: int, has_queue: bool) -> None:
        before, self._counters = self._counters, (hits, queries)
        if before is None or queries < before[1]:  # the first reading, or a new process
            self._start_window()
            return
        self.engine_hit_tokens += max(0, hits - before[0])
        self.engine_queried_tokens += queries - before[1]
        self._window_had_queue |= has_queue
        replies, predicted, engine_hits = self._window_start
        if self.replies - replies >= _WINDOW_REQUESTS and queries > before[1]:
            # Other callers can only add hits, so only a shortfall says anything.
            found = self.engine_hit_tokens - engine_hits
            self.counters_disagree = found < 0.5 * (self.predicted_tokens - predicted)
            self._counters_had_queue = self._window_had_queue
            self._start_window()

    def _start_window(self) -> None:
        self._window_had_queue = False
        self._window_start = (self.replies, self.predicted_tokens, self.engine_hit_tokens)


class Silence:
    """Notices requests that should have caused events, and did not. An idle worker is no alarm."""

    __slots__ = ("_batches", "_since", "requests")

    def __init__(self) -> None:
        self.requests = self._batches = 0
        self._since = 0.0

    def note_request(self, batches: int, now: float) -> None:
        if batches != self._batches or not self.requests:
            self.requests, self._batches, self._since = 0, batches, now
        self.requests += 1

    def is_suspect(self, batches: int, now: float) -> bool:
        return (
            self.requests >= _SILENT_REQUESTS
            and batches == self._batches
            and now - self._since >= _SILENT_SECONDS
        )
