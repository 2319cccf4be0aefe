"""The prefills that one rank has been sent and has not finished."""

import math
from dataclasses import dataclass, field

from msgspec import Struct

QUEUE_SECONDS = 0.2
"""The prefill that a worker may have ahead of it before further requests wait in the router."""
_OVERDUE_SHARE = 0.1  # A first token that is overdue is still to come.
# Short prefills ride along in decode steps, so some of them leave a worker as good as idle.
_SHORT_SECONDS, _SLACK_SECONDS = 0.02, 0.5
_LONGEST_GUESS_SECONDS = 60.0


class Work(Struct, eq=False, kw_only=True):
    """One request's load on one rank."""

    tokens: int
    seconds: float
    """Its expected prefill time."""
    sent_at: float
    is_watched: bool
    """Whether the end of its prefill should be seen: as a first token, an event or a report."""
    is_streamed: bool = False
    """Whether that is certain, because its reply streams through this router."""
    is_reserved: bool = False
    """Whether an outside caller sends it, and so may never do so."""
    sequences: int = 1
    """How many requests the engine's gauges count for it."""
    sampled_keys: bytes = b""
    """Some of its block keys, by which a shared prefix is counted once."""
    adapter: str | None = None
    due_at: float = 0.0
    """When its prefill should end."""
    prefilled_at: float | None = None
    """When its prefill was seen to end."""


@dataclass(slots=True, eq=False)
class Backlog:
    """Owns one rank's unfinished prefills, and tells those that are seen from those only guessed.

    A watched prefill counts until its end is seen. The others drain by the clock.
    """

    watched: dict[Work, None] = field(default_factory=dict)
    watched_seconds: float = 0.0
    _since: float = 0.0
    unwatched_until: float = 0.0
    _with_slack_until: float = 0.0
    _last_seconds: float = 0.0
    _own_until: float = 0.0  # This clock leaves out plain questions.
    ended_at: float = -math.inf
    """When a prefill was last seen to end."""
    prefilled_seconds: float = 0.0
    """The running total, which tells decode time from prefill time."""

    def seconds(self, now: float) -> float:
        """The prefill that is expected to be ahead of a new request."""
        return max(0.0, self.unwatched_until - now) + self.watched_left(now)

    def watched_left(self, now: float) -> float:
        if not self.watched:
            return 0.0
        left = self.watched_seconds - (now - self._since)
        return max(left, _OVERDUE_SHARE * self.watched_seconds)

    def unwatched_left(self, now: float) -> float:
        """Of open requests. A plain question is none, since nothing says that it was sent."""
        return max(0.0, self._own_until - now)

    def add(self, work: Work, now: float) -> None:
        if work.is_watched:
            if not self.watched:
                self._since = now
            self.watched[work] = None
            self.watched_seconds += work.seconds
            work.due_at = now + self.seconds(now)
        else:
            self._own_until = max(self._own_until, now) + work.seconds
            work.due_at = self.add_guess(work.seconds, now)

    def add_guess(self, seconds: float, now: float) -> float:
        """Return when it should be done. Idle time is not banked."""
        self.prefilled_seconds += seconds
        self._last_seconds = seconds
        done_at = self._with_slack_until
        done_at = self._with_slack_until = (done_at if done_at > now else now) + seconds
        until = self.unwatched_until
        if seconds > _SHORT_SECONDS:
            until = (until if until > now else now) + seconds
        beyond_slack = done_at - _SLACK_SECONDS
        self.unwatched_until = until if until > beyond_slack else beyond_slack
        return done_at

    def note_end(self, work: Work, now: float) -> None:
        """Its prefill was seen to end, so the next one has begun."""
        if work.is_watched:
            self.prefilled_seconds += min(now - self._since, 2 * work.seconds)
        self.remove(work, now)
        work.prefilled_at = self.ended_at = self._since = now

    def remove(self, work: Work, now: float) -> None:
        """Take back what is left of a prefill. A second call does nothing."""
        if work in self.watched:
            del self.watched[work]
            self.watched_seconds = self.watched_seconds - work.seconds if self.watched else 0.0
        elif not work.is_watched and work.due_at > now:
            left = min(work.seconds, work.due_at - now)
            self._with_slack_until -= left
            self._own_until -= left
            if work.seconds > _SHORT_SECONDS or self.unwatched_until > now:
                self.unwatched_until -= left
        work.due_at = 0.0

    def note_no_queue(self, now: float, *, is_idle: bool) -> None:
        """The engine has begun all that it was sent, so little but the latest prefill is left."""
        self._cap_guesses(now if is_idle else now + self._last_seconds + _SLACK_SECONDS)

    def fade_guesses(self, now: float) -> None:
        self._cap_guesses(now + _LONGEST_GUESS_SECONDS)

    def _cap_guesses(self, until: float) -> None:
        self.unwatched_until = min(self.unwatched_until, until)
        self._with_slack_until = min(self._with_slack_until, until)
        self._own_until = min(self._own_until, until)
