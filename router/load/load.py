"""What one rank has in hand."""

_BACKLOG_FLOOR = 0.1  # a first token that is overdue is still to come
# Short prefills ride along in decode steps, so some of them leave a worker as good as idle.
_SHORT_SECONDS, _SLACK_SECONDS = 0.02, 0.5
GAUGES_STALE_SECONDS = 15.0


class Load:
    __slots__ = (
        "_peak_requests",
        "_with_slack_until",
        "awaited_seconds",
        "awaiting",
        "capacity_tokens",
        "eviction_share",
        "gauges_at",
        "outside_running",
        "outside_waiting",
        "prefill_since",
        "prefilled_seconds",
        "requests",
        "tokens",
        "turn",
        "unwatched_until",
    )

    def __init__(self) -> None:
        self.requests = self.tokens = 0
        self.capacity_tokens = 2**62
        self.turn = 0  # of the last request sent here, so that ties go round
        self.eviction_share = 0.0  # from 0, with room to spare, to 1, when it evicts fresh blocks
        # Prefills whose first token we will see.
        self.awaiting = 0
        self.awaited_seconds = self.prefill_since = 0.0
        # Those whose first token we may never see drain by the clock.
        self.unwatched_until = self._with_slack_until = 0.0
        self.prefilled_seconds = 0.0  # all that was ever sent, to tell decode time from prefill
        self.outside_running = self.outside_waiting = self.gauges_at = 0.0
        self._peak_requests = 0

    def backlog(self, now: float) -> float:
        """Seconds of prefill still ahead of a new request."""
        seconds = self.unwatched_until - now if self.unwatched_until > now else 0.0
        return seconds + self.awaited_backlog(now) if self.awaiting else seconds

    def awaited_backlog(self, now: float) -> float:
        awaited = self.awaited_seconds
        left, floor = awaited - (now - self.prefill_since), _BACKLOG_FLOOR * awaited
        return left if left > floor else floor

    def add_request(self, tokens: int) -> None:
        self.requests += 1
        self.tokens += tokens
        self._peak_requests = max(self._peak_requests, self.requests)

    def remove_request(self, tokens: int) -> None:
        self.requests -= 1
        self.tokens -= tokens

    def add_unwatched(self, seconds: float, now: float) -> float:
        """Return when it should be done. Idle time is not banked."""
        self.prefilled_seconds += seconds
        done_at = self._with_slack_until
        done_at = self._with_slack_until = (done_at if done_at > now else now) + seconds
        until = self.unwatched_until
        if seconds > _SHORT_SECONDS:
            until = (until if until > now else now) + seconds
        beyond_slack = done_at - _SLACK_SECONDS
        self.unwatched_until = until if until > beyond_slack else beyond_slack
        return done_at

    def remove_unwatched(self, seconds: float, due_at: float, now: float) -> None:
        """Take back what the clock has not yet drained."""
        left = min(seconds, max(0.0, due_at - now))
        self._with_slack_until -= left
        if seconds > _SHORT_SECONDS or self.unwatched_until > now:
            self.unwatched_until -= left

    def add_awaited(self, seconds: float, now: float) -> None:
        if not self.awaiting:
            self.prefill_since = now
        self.awaiting += 1
        self.awaited_seconds += seconds

    def remove_awaited(self, seconds: float) -> None:
        self.awaiting -= 1
        self.awaited_seconds = self.awaited_seconds - seconds if self.awaiting else 0.0

    def note_gauges(self, running: float, waiting: float, now: float) -> None:
        """What the engine counts beyond our own requests came from somewhere else."""
        outside = max(0.0, running + waiting - self._peak_requests)
        self.outside_waiting = min(waiting, outside)
        self.outside_running = outside - self.outside_waiting
        self._peak_requests, self.gauges_at = self.requests, now

    def expire_gauges(self, now: float) -> None:
        if now - self.gauges_at > GAUGES_STALE_SECONDS:
            self.outside_running = self.outside_waiting = 0.0
