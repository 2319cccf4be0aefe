"""What one rank has in hand."""

_BACKLOG_FLOOR = 0.1  # a first token that is overdue is still to come
GAUGES_STALE_SECONDS = 15.0


class Load:
    __slots__ = (
        "_peak_requests",
        "awaited_seconds",
        "awaiting",
        "capacity_tokens",
        "gauges_at",
        "outside_running",
        "outside_waiting",
        "prefill_since",
        "prefilled_seconds",
        "requests",
        "tokens",
        "unwatched_until",
    )

    def __init__(self) -> None:
        self.requests = self.tokens = 0
        self.capacity_tokens = 2**62
        # Prefills whose first token we will see.
        self.awaiting = 0
        self.awaited_seconds = self.prefill_since = 0.0
        # Those whose first token we will not see drain by the clock.
        self.unwatched_until = 0.0
        self.prefilled_seconds = 0.0  # all that was ever sent, to tell decode time from prefill
        self.outside_running = self.outside_waiting = self.gauges_at = 0.0
        self._peak_requests = 0

    def backlog(self, now: float) -> float:
        """Seconds of prefill still ahead of a new request."""
        seconds = self.unwatched_until - now if self.unwatched_until > now else 0.0
        if self.awaiting:
            awaited = self.awaited_seconds
            seconds += max(awaited - (now - self.prefill_since), _BACKLOG_FLOOR * awaited)
        return seconds

    def add_request(self, tokens: int) -> None:
        self.requests += 1
        self.tokens += tokens
        self._peak_requests = max(self._peak_requests, self.requests)

    def remove_request(self, tokens: int) -> None:
        self.requests -= 1
        self.tokens -= tokens

    def add_unwatched(self, seconds: float, now: float) -> float:
        """Return when it should be done. Idle time is not banked."""
        self.unwatched_until = max(self.unwatched_until, now) + seconds
        self.prefilled_seconds += seconds
        return self.unwatched_until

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
