"""Users who play a trace's sessions in a closed loop: each turn waits for the reply before it."""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from indexer.kernel import HASH_BYTES, chain_keys, hashes_in, pack_hashes
from router.simulation.workload import Arrival, block_hashes, leading_blocks_in
from router.telemetry.trace import TRACE_BLOCK, TraceRequest

_RAMP_SHARE = 1 / 8
UNCOUNTED_SHARE = 1 / 4
_RETRY_SECONDS = 1.0
_LONGEST_RUNS = 4  # Load then stops even if a counted turn still waits, so that a run ends.


@dataclass(frozen=True, slots=True)
class Turn:
    pause: float
    length: int
    output: int
    hashes: bytes
    """One for each full block, not yet chained into keys."""
    shared_blocks: int
    """Other sessions have these leading blocks too. The rest are new at each playing."""
    known_blocks: int
    """A perfect cache would have these."""

    def keys(self, playing: int) -> bytes:
        at = self.shared_blocks * HASH_BYTES
        if at == len(self.hashes):
            return chain_keys(self.hashes)
        renamed = pack_hashes([hashes_in(self.hashes)[self.shared_blocks] ^ playing])
        return chain_keys(self.hashes[:at] + renamed + self.hashes[at + HASH_BYTES :])


Session = Sequence[Turn]


def sessions_of(requests: Sequence[TraceRequest]) -> list[Session]:
    """A request without a `session_id` is a session of one turn."""
    grouped: dict[object, list[tuple[TraceRequest, bytes]]] = {}
    for request, hashes in zip(requests, block_hashes(requests), strict=True):
        name = object() if request.session_id is None else request.session_id
        grouped.setdefault(name, []).append((request, hashes))
    users: Counter[int] = Counter()
    for lines in grouped.values():
        users.update(set().union(*(hashes_in(chain_keys(hashes)) for _, hashes in lines)))
    shared = {key for key, count in users.items() if count > 1}
    return [list(_turns(lines, shared)) for lines in grouped.values()]


def _turns(lines: Sequence[tuple[TraceRequest, bytes]], shared: set[int]) -> Iterator[Turn]:
    seen: set[int] = set()
    for request, hashes in lines:
        keys = hashes_in(chain_keys(hashes))
        shared_blocks = leading_blocks_in(shared, keys)
        yield Turn(
            (request.delay or 0.0) / 1000,
            max(1, request.input_length),
            max(1, request.output_length),
            hashes,
            shared_blocks,
            max(shared_blocks, leading_blocks_in(seen, keys)),
        )
        seen.update(keys)


class ClosedLoop:
    """Owns the users. Each starts part-way through a session, and then plays whole ones."""

    def __init__(self, sessions: Sequence[Session], users: int, seconds: float) -> None:
        self._sessions = sessions
        self._seconds = seconds
        self._start = UNCOUNTED_SHARE * seconds
        self._scripts = [self._script(user) for user in range(users)]
        self._upcoming: list[tuple[float, int, Arrival]] = []
        self._numbers = itertools.count()
        self._unfinished = 0  # These turns count, and have not ended.
        self._ended = 0
        self._now = 0.0
        self.counted: list[Arrival] = []
        for user in range(users):
            self._begin(user, random.Random(f"start {user}").uniform(0, _RAMP_SHARE * seconds), 0.0)

    @property
    def next_at(self) -> float:
        return self._upcoming[0][0] if self._upcoming else math.inf

    @property
    def is_over(self) -> bool:
        is_hopeless = self._now >= 2 * _LONGEST_RUNS * self._seconds  # Clients may always give up.
        return self._now >= self._seconds and (not self._unfinished or is_hopeless)

    @property
    def progress(self) -> float:
        return min(1.0, self._now / self._seconds)

    @property
    def turns_a_second(self) -> float:
        return self._ended / (self._seconds - self._start)

    @property
    def counted_span(self) -> tuple[float, float]:
        return self._start, self._seconds

    def take(self) -> Arrival:
        self._now, _, arrival = heapq.heappop(self._upcoming)
        if self._now == arrival.at and self.counts(arrival):
            self._unfinished += 1
            self.counted.append(arrival)
        return arrival

    def counts(self, arrival: Arrival) -> bool:
        return self._start <= arrival.at < self._seconds

    def on_refused(self, arrival: Arrival, now: float) -> None:
        self.plan(arrival, now + _RETRY_SECONDS)

    def on_finished(self, arrival: Arrival, now: float) -> None:
        self._now = now
        self._unfinished -= self.counts(arrival)
        self._ended += self._start <= now < self._seconds
        if now < _LONGEST_RUNS * self._seconds:
            self.next_turn(arrival.user, now)

    def next_turn(self, user: int, now: float) -> None:
        self._begin(user, now, 1.0)

    def plan(self, arrival: Arrival, at: float) -> None:
        heapq.heappush(self._upcoming, (at, next(self._numbers), arrival))

    def _begin(self, user: int, now: float, pause_share: float) -> None:
        turn, playing = next(self._scripts[user])
        pause = pause_share * turn.pause
        known = turn.known_blocks * TRACE_BLOCK
        arrival = Arrival(
            now + pause, turn.length, turn.output, turn.keys(playing), known, pause, user
        )
        self.plan(arrival, arrival.at)

    def _script(self, user: int) -> Iterator[tuple[Turn, int]]:
        """Each user has a generator of its own, so every policy gets the same sessions."""
        rng = random.Random(user)
        for number in itertools.count():
            session = rng.choice(self._sessions)
            playing = rng.getrandbits(64)
            first = 0 if number else rng.randrange(len(session))
            yield from ((turn, playing) for turn in session[first:])
