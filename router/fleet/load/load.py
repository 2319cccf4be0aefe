"""The work that one rank has been given and has not finished, checked against its gauges."""

import math
from collections import Counter
from dataclasses import dataclass, field

from indexer.kernel import HASH_BYTES, hashes_in, pack_hashes
from router.fleet.load.adapter_slots import AdapterSlots
from router.fleet.load.backlog import QUEUE_SECONDS, Backlog, Work
from router.fleet.load.encoder_cache import EncoderCache

SAMPLE_TOKENS = 512
_GAUGES_STALE_SECONDS = 15.0
# Until an engine shows a queue, it is sent this much more than it is seen to finish.
_FIRST_WINDOW_SECONDS = 4.0
_TRANSIT_SECONDS = 0.9  # A request that was sent this lately may not have reached its engine.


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


@dataclass(slots=True, eq=False)
class Load:
    """Owns one rank's open requests, and what has been seen of its queue."""

    requests: int = 0
    tokens: int = 0
    backlog: Backlog = field(default_factory=Backlog)
    adapters: AdapterSlots = field(default_factory=AdapterSlots)
    encoded: EncoderCache = field(default_factory=EncoderCache)
    capacity_tokens: int = 2**62
    context_tokens: int = 2**62
    cold_sent_at: float = -math.inf  # Only this replica's cold requests count.
    turn: int = 0  # Ties go to the rank whose last request had the earliest turn.
    eviction_share: float = 0.0  # It is 0 with room to spare, and 1 when fresh blocks go.
    sees_prefills_end: bool = False
    """Whether events or callers have lately told when an unstreamed prefill ended."""
    outside_running: float = 0.0
    outside_waiting: float = 0.0
    gauges_at: float = 0.0
    has_outside_queue: bool = False
    _present: dict[Work, None] = field(default_factory=dict)
    """The engine has not shown these to be absent."""
    _sample_users: Counter[int] = field(default_factory=Counter)
    _samples: int = 0
    _sequences: int = 0
    _peak_sequences: int = 0
    _unstarted: int = 0
    _peak_unstarted: int = 0
    _waiting: float | None = None
    _window_seconds: float = _FIRST_WINDOW_SECONDS

    @property
    def distinct_tokens(self) -> int:
        """Tokens in flight, with a prefix that several requests share counted once."""
        return self.tokens - SAMPLE_TOKENS * (self._samples - len(self._sample_users))

    @property
    def waiting(self) -> float | None:
        """The engine's own count of its waiting requests, if it has given one lately."""
        return self._waiting

    @property
    def has_queue(self) -> bool:
        """Whether some of the router's requests are seen not to have begun."""
        if self.has_outside_queue:
            return False
        if self._waiting is None or self._window_seconds == QUEUE_SECONDS:
            return bool(self.backlog.watched or (self._waiting and self._unstarted))
        return bool(self._waiting and self._unstarted)

    def is_backed_up(self, now: float, least_seconds: float) -> bool:
        """Whether a queue has been seen, and a new request would only lengthen it."""
        if self._waiting is None:
            return self.backlog.watched_left(now) > max(QUEUE_SECONDS, least_seconds)
        return self._queued_seconds(now) > max(self._window_seconds, least_seconds)

    def own_backlog(self, now: float) -> float:
        """Open requests' prefill, or 0 where holding would only let other callers go first."""
        if self.has_outside_queue:
            return 0.0
        return self.backlog.watched_left(now) + self.backlog.unwatched_left(now)

    def add(self, work: Work, now: float) -> None:
        self.requests += 1
        self._sequences += work.sequences
        self._unstarted += work.sequences
        self._peak_sequences = max(self._peak_sequences, self._sequences)
        self._peak_unstarted = max(self._peak_unstarted, self._unstarted)
        self._present[work] = None
        self.tokens += work.tokens
        self.backlog.add(work, now)
        if work.adapter is not None:
            self.adapters.add(work.adapter, now)
        if work.sampled_keys:
            samples = hashes_in(work.sampled_keys)
            self._sample_users.update(samples)
            self._samples += len(samples)

    def end_prefill(self, work: Work, now: float) -> None:
        """Call once, for work that has been added and not removed."""
        self._unstarted -= 1
        self.backlog.note_end(work, now)

    def remove(self, work: Work, now: float) -> None:
        self.requests -= 1
        self._sequences -= work.sequences
        self._unstarted -= work.sequences - (work.prefilled_at is not None)
        if work in self._present:
            self._withdraw(work, now)

    def note_question(self, seconds: float, now: float) -> None:
        """Its caller will probably send it, so it counts as outside load until the next reading."""
        self.backlog.add_guess(seconds, now)
        self.outside_running += self._waiting is not None

    def note_gauges(self, running: float, waiting: float | None, now: float) -> None:
        """`waiting` is None for an engine that does not report its queue."""
        counted = running + (waiting or 0.0)
        # What the engine counts beyond our own requests came from somewhere else.
        outside = max(0.0, counted - self._peak_sequences)
        self.outside_waiting = min(waiting or 0.0, outside)
        self.outside_running = outside - self.outside_waiting
        self.has_outside_queue = bool(outside) and (waiting or 0.0) > self._peak_unstarted
        self._waiting = waiting
        self._peak_sequences, self._peak_unstarted = self._sequences, self._unstarted
        self.gauges_at = now
        if waiting is not None:
            self._withdraw_absent(counted, now)
            self._adjust_window(running, waiting, now)

    def expire(self, now: float) -> None:
        """Drop old gauges, and the prefills whose end was to be seen and has not been."""
        if now - self.gauges_at > _GAUGES_STALE_SECONDS:
            self.outside_running = self.outside_waiting = 0.0
            self.has_outside_queue = False
            self._waiting = None
            self.adapters.note_reading((), now)
        self.backlog.fade_guesses(now)
        for work in () if self._waiting else list(self.backlog.watched):
            if not work.is_streamed and now > work.due_at + work.seconds + _TRANSIT_SECONDS:
                self.backlog.remove(work, now)
                self.sees_prefills_end = False

    def _queued_seconds(self, now: float) -> float:
        """Prefills whose end will not be seen count only once the engine has shown a queue."""
        if self._window_seconds < _FIRST_WINDOW_SECONDS or self.has_outside_queue:
            return self.own_backlog(now)
        return self.backlog.watched_left(now)

    def _adjust_window(self, running: float, waiting: float, now: float) -> None:
        """The backlog that closes a worker doubles at each reading that contradicts it."""
        window = self._window_seconds
        if waiting:
            is_first = window in (_FIRST_WINDOW_SECONDS, math.inf)
            window = QUEUE_SECONDS if is_first else max(QUEUE_SECONDS, window / 2)
        elif not running:
            window = math.inf if self._present else _FIRST_WINDOW_SECONDS
        elif self.distinct_tokens > self.capacity_tokens or (
            self._unstarted > 1 and self._queued_seconds(now) > window
        ):
            window *= 2  # The engine has begun what the router took for a queue.
        self._window_seconds = window
        if not waiting:
            self.backlog.note_no_queue(now, is_idle=not running)

    def _withdraw_absent(self, counted: float, now: float) -> None:
        """If the engine has fewer requests than it was sent, the oldest reservations are gone."""
        if len(self._present) <= counted:
            return
        settled = [work for work in self._present if now - work.sent_at > _TRANSIT_SECONDS]
        suspects = [work for work in settled if work.is_reserved or not counted]
        for work in suspects[: max(0, len(settled) - int(counted))]:
            self._withdraw(work, now)

    def _withdraw(self, work: Work, now: float) -> None:
        del self._present[work]
        self.tokens -= work.tokens
        self.backlog.remove(work, now)
        if work.adapter is not None:
            self.adapters.remove(work.adapter, now)
        users = self._sample_users
        for key in hashes_in(work.sampled_keys) if work.sampled_keys else ():
            self._samples -= 1
            if (count := users.pop(key)) > 1:
                users[key] = count - 1
