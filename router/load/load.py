"""The work that one rank has been given and has not finished."""

import math
from collections import Counter

from indexer.kernel.packed import HASH_BYTES, hashes_in, pack_hashes

_BACKLOG_FLOOR = 0.1  # A first token that is overdue is still to come.
# Short prefills ride along in decode steps, so some of them leave a worker as good as idle.
_SHORT_SECONDS, _SLACK_SECONDS = 0.02, 0.5
GAUGES_STALE_SECONDS = 15.0
SAMPLE_TOKENS = 512


def sample_keys(keys: bytes, block_size: int) -> bytes:
    """The key of the block in which each 512 tokens of a prompt end."""
    if len(keys) // HASH_BYTES * block_size < SAMPLE_TOKENS:
        return b""
    if SAMPLE_TOKENS % block_size == 0:
        step = SAMPLE_TOKENS // block_size
        return memoryview(keys).cast("Q")[step - 1 :: step].tobytes()
    blocks = hashes_in(keys)
    ends = range(SAMPLE_TOKENS, len(blocks) * block_size + 1, SAMPLE_TOKENS)
    # Several samples may end in one large block, and each needs a name of its own.
    return pack_hashes(blocks[(end - 1) // block_size] ^ end for end in ends)


class Load:
    """Owns one rank's requests, tokens in flight and prefill backlog."""

    __slots__ = (
        "_peak_requests",
        "_sample_users",
        "_samples",
        "_with_slack_until",
        "awaited_seconds",
        "awaiting",
        "capacity_tokens",
        "cold_sent_at",
        "eviction_share",
        "gauges_at",
        "outside_running",
        "outside_waiting",
        "prefill_since",
        "prefilled_seconds",
        "requests",
        "tokens",
        "turn",
        "unstarted",
        "unwatched_until",
    )

    def __init__(self) -> None:
        self.requests = self.tokens = 0
        self.capacity_tokens = 2**62
        self.unstarted = 0  # These requests are not known to have had their first token.
        self._sample_users: Counter[int] = Counter()
        self._samples = 0
        self.cold_sent_at = -math.inf  # Only this replica's cold requests count.
        self.turn = 0  # Ties go to the rank whose last request had the earliest turn.
        self.eviction_share = 0.0  # It is 0 with room to spare, and 1 when fresh blocks go.
        # These prefills count until their first token is seen.
        self.awaiting = 0
        self.awaited_seconds = self.prefill_since = 0.0
        # Prefills whose first token may never be seen drain by the clock.
        self.unwatched_until = self._with_slack_until = 0.0
        self.prefilled_seconds = 0.0  # The running total tells decode time from prefill time.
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

    @property
    def distinct_tokens(self) -> int:
        """Tokens in flight, with a prefix that several requests share counted once."""
        return self.tokens - SAMPLE_TOKENS * (self._samples - len(self._sample_users))

    def add_request(self, tokens: int, sampled_keys: bytes) -> None:
        self.requests += 1
        self.tokens += tokens
        self._peak_requests = max(self._peak_requests, self.requests)
        if sampled_keys:
            samples = hashes_in(sampled_keys)
            self._sample_users.update(samples)
            self._samples += len(samples)

    def remove_request(self, tokens: int, sampled_keys: bytes) -> None:
        self.requests -= 1
        self.tokens -= tokens
        users = self._sample_users
        for key in hashes_in(sampled_keys) if sampled_keys else ():
            self._samples -= 1
            if (count := users.pop(key)) > 1:
                users[key] = count - 1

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
