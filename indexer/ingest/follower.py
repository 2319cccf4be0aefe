"""Follows one publisher. `Follower.receive` takes a batch from the socket to the index."""

import asyncio
import random
import time
from collections import deque
from contextlib import aclosing
from typing import NamedTuple

import zmq.asyncio

from indexer.events.decode import BadBatch, decode_batch
from indexer.events.model import Batch
from indexer.ingest.replay import ReplayFailed, replay
from indexer.ingest.stream import UNREADABLE, Stream, TooManyRanks, WorkerStreams
from indexer.ingest.subscriber import Subscriber
from indexer.kernel import xxh3

QUIET_SECONDS = 1.0
_IDLE_CHECKS_PER_SECOND = 12  # shared by all ranks, because each check opens a connection
_MAX_HELD_BATCHES = 10_000
_MAX_REPLAYED_FINGERPRINTS = 1024
_FINGERPRINT_BYTES = 1024  # the timestamp comes first, and alone tells two processes apart


class Source(NamedTuple):
    events: str
    replay: str | None = None
    rank: int | None = None
    """None leaves it to each batch to name its rank."""


class _NumberedBatch(NamedTuple):
    seq: int
    batch: Batch
    fingerprint: int
    size: int


def _decode(seq: int, payload: bytes) -> _NumberedBatch:
    try:
        batch = decode_batch(payload)
    except BadBatch:
        batch = UNREADABLE
    fingerprint = xxh3(payload[:_FINGERPRINT_BYTES], len(payload))
    return _NumberedBatch(seq, batch, fingerprint, len(payload))


class Follower:
    """Owns the order of one publisher's batches: it fills gaps by replay, and notices restarts."""

    def __init__(
        self, context: zmq.asyncio.Context, source: Source, streams: WorkerStreams, max_bytes: int
    ) -> None:
        self.source = source
        self._context = context
        self._streams = streams
        self._max_bytes = max_bytes
        self._began_at = time.time()
        self.replay_error: str | None = None
        self.stream = self._first_stream()
        self._held: deque[_NumberedBatch] = deque()
        self._held_bytes = 0
        self._replayed: dict[int, int] = {}
        self._asked_again_for: int | None = None
        self._recovery: asyncio.Task[None] | None = None
        self._quiet_check: asyncio.Task[None] | None = None
        self._check_at = time.monotonic() + QUIET_SECONDS
        self.subscriber = Subscriber(
            context, source.events, max_bytes, self.receive, self._on_reconnect
        )
        if source.replay:
            self._recover(unverified=False)

    def receive(self, frames: list[bytes]) -> None:
        """Take one live message (topic, number, payload) from the socket to the index."""
        if len(frames) != 3 or len(frames[1]) != 8:
            self.stream.rank.skipped["malformed_batch"] += 1
            return
        now = time.monotonic()
        self._postpone_quiet_check(now)
        message = _decode(int.from_bytes(frames[1], "big"), frames[2])
        if self._recovery:
            self._hold(message)  # the batches before it are still being replayed
            return
        stream = self._stream_of(message)
        if stream is None:
            return
        self._notice_restart(stream, message, now)
        if message.seq > stream.next_seq and self.source.replay:
            self._hold(message)
            self._recover(unverified=False)
        else:
            stream.apply_live(message.batch, message.seq, now, message.fingerprint)

    @property
    def catching_up(self) -> bool:
        return self._recovery is not None

    def close(self) -> None:
        self._stop_replays()
        self.subscriber.close()

    def tick(self, now: float) -> None:
        """Ask a quiet engine for its last batch, since no later one will show a loss or restart."""
        idle = not self._recovery and (not self._quiet_check or self._quiet_check.done())
        if self.source.replay and idle and now > self._check_at:
            self._check_at = now + QUIET_SECONDS
            self._quiet_check = asyncio.create_task(self._check_quietly())

    def _postpone_quiet_check(self, now: float) -> None:
        self._check_at = now + QUIET_SECONDS
        if self._quiet_check:
            self._quiet_check.cancel()
            self._quiet_check = None

    def _first_stream(self) -> Stream:
        if self.source.rank is not None:
            return self._streams.get(self.source.rank)
        restored = (s for s in self._streams.by_rank.values() if s.last_seq is not None)
        return next(restored, self._streams.get(0))

    def _stream_of(self, message: _NumberedBatch) -> Stream | None:
        rank = message.batch.rank
        if self.source.rank is None and rank is not None:
            try:
                self.stream = self._streams.get(rank)
            except TooManyRanks:
                self.stream.rank.skipped["too_many_ranks"] += 1
                return None
        return self.stream

    def _hold(self, message: _NumberedBatch) -> None:
        """Keep a live batch until the replay ends. Overflow drops the oldest, to be replayed."""
        self._held.append(message)
        self._held_bytes += message.size
        while len(self._held) > _MAX_HELD_BATCHES or self._held_bytes > self._max_bytes:
            self._held_bytes -= self._held.popleft().size
            self.stream.faults["held_overflow"] += 1

    def _notice_restart(self, stream: Stream, message: _NumberedBatch, now: float) -> None:
        """A new process repeats a number, or sends another batch under one that was replayed."""
        went_back = stream.last_live_seq is not None and message.seq <= stream.last_live_seq
        if went_back or self._replayed.pop(message.seq, message.fingerprint) != message.fingerprint:
            self._restart(now)

    def _restart(self, now: float) -> None:
        self._replayed.clear()
        self.stream.restart(now)

    def _on_reconnect(self) -> None:
        """After a break, only a replay can tell lost batches from a new engine process."""
        self._stop_replays()
        self._drop_held()
        if self.source.replay:
            self._recover(unverified=True)
        else:
            self._drop_unverified()

    def _drop_unverified(self) -> None:
        ranks = self._streams.by_rank.values() if self.source.rank is None else [self.stream]
        for stream in ranks:
            if stream.last_seq is not None:
                stream.lose("the connection to the engine broke", time.monotonic())
                # Whatever number comes next, it starts from an empty index.
                stream.last_live_seq = stream.last_seq

    def _stop_replays(self) -> None:
        for task in (self._recovery, self._quiet_check):
            if task:
                task.cancel()
        self._recovery = self._quiet_check = None

    def _recover(self, unverified: bool) -> None:
        self._recovery = asyncio.create_task(self._catch_up(unverified))
        self._recovery.add_done_callback(self._end_failed_recovery)

    def _end_failed_recovery(self, task: asyncio.Task[None]) -> None:
        """Stop holding live batches if a recovery crashes. The next one shows the gap again."""
        if task is self._recovery and not task.cancelled():
            self._recovery = None
            self.replay_error = repr(task.exception())
            self.stream.faults["replay_failed"] += 1
            self._drop_held()

    def _drop_held(self) -> None:
        self._held.clear()
        self._held_bytes = 0

    async def _check_quietly(self) -> None:
        await self._fetch(unverified=False)
        # A large fleet's idle ranks are asked less often, and at random so that they spread out.
        share = len(self._streams.index.ranks) / _IDLE_CHECKS_PER_SECOND
        self._check_at = time.monotonic() + max(QUIET_SECONDS, share * random.uniform(0.5, 1.5))

    async def _catch_up(self, unverified: bool) -> None:
        """Replay what was missed, then apply the live batches that were held meanwhile."""
        asked_for = self._held[0] if self._held else None
        answered = await self._fetch(unverified)
        if unverified and not answered:
            self._drop_unverified()
        while self._held:
            message = self._held[0]
            now = time.monotonic()
            if stream := self._stream_of(message):
                self._notice_restart(stream, message, now)
                if message.seq > stream.next_seq and answered and message is not asked_for:
                    asked_for = message
                    answered = await self._fetch(unverified=False)
                    continue
                stream.apply_live(message.batch, message.seq, now, message.fingerprint)
            self._held_bytes -= self._held.popleft().size
            await asyncio.sleep(0)
        self._recovery = None
        self._check_at = time.monotonic() + QUIET_SECONDS

    async def _fetch(self, unverified: bool) -> bool:
        """Apply all that the engine has after our last batch. Return whether it answered."""
        while True:
            batches = self.stream.batches
            try:
                if await self._replay_once(unverified):
                    self.replay_error = None
                    return True
            except ReplayFailed as error:
                if self.stream.batches == batches:
                    self.stream.faults["replay_failed"] += 1
                    self.replay_error = str(error)
                    return False
            unverified = False

    async def _replay_once(self, unverified: bool) -> bool:
        """Ask from the last batch we have: a restarted engine has none, or another, by that number.

        Return False to be called again.
        """
        known_seq, known = self.stream.last_seq, self.stream.fingerprint
        replies = 0
        batches = replay(self._context, self.source.replay or "", known_seq or 0, self._max_bytes)
        async with aclosing(batches):
            async for seq, payload in batches:
                message = _decode(seq, payload)
                now = time.monotonic()
                replies += 1
                if seq == known_seq and known and message.fingerprint != known:
                    self._restart(now)
                    return False
                stream = self._stream_of(message)
                if stream is None or seq < stream.next_seq:
                    continue
                if replies > 1 and seq > stream.next_seq != self._asked_again_for:
                    self._asked_again_for = stream.next_seq  # the replay itself dropped it
                    return False
                if unverified and replies == 1 and seq == stream.next_seq:
                    self._drop_unverified()
                self._apply_replayed(stream, message, now)
        is_gap = bool(self._held) and self._held[0].seq > self.stream.next_seq
        if not replies and known_seq is not None and not is_gap:
            self._restart(time.monotonic())
            return False
        return True

    def _apply_replayed(self, stream: Stream, message: _NumberedBatch, now: float) -> None:
        stream.apply(message.batch, message.seq, now, message.fingerprint)
        stream.faults["replayed"] += 1
        if message.batch.sent_at and message.batch.sent_at < self._began_at:
            stream.inherited_at = now - stream.lag_seconds
        self._replayed[message.seq] = message.fingerprint
        if len(self._replayed) > _MAX_REPLAYED_FINGERPRINTS:
            del self._replayed[next(iter(self._replayed))]
