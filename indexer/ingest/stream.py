"""One rank's place in its engine's numbered batches, and what follows when that place is lost."""

import asyncio
import math
import time
from collections import Counter, deque

from indexer.blocks.index import Index
from indexer.blocks.rank import EngineTraits, RankIndex
from indexer.events.model import Batch, Outcome, Skipped
from indexer.events.slices import in_slices

REPEAT = Outcome(0, {})
UNREADABLE = Batch([Skipped("malformed_batch")])
"""Stands for a numbered batch that could not be decoded."""
_PAST_EPOCHS = 4
_PAST_EPOCH_SECONDS = 60.0  # longer than a retry takes, yet a pusher may use a name again


class Stream:
    """Owns one rank's sequence numbers, and drops its index at a gap or a restart."""

    def __init__(self, index: Index, traits: EngineTraits) -> None:
        self._index = index
        self.rank: RankIndex = index.add_rank(traits)
        self.rank.start_healing()
        self.last_seq: int | None = None
        self.last_live_seq: int | None = None
        self.fingerprint = 0  # the last batch's hash, which a restarted engine cannot match
        self.epoch: str | None = None
        self.batches = 0
        self.lag_seconds = 0.0
        self.faults: Counter[str] = Counter()
        self.lost: tuple[float, str] | None = None
        self.restarted_at = -1.0
        self.inherited_at = -math.inf
        """The latest time at which the engine was at work before this process followed it."""
        # Each past epoch is kept with the number that it had reached, and when it ended.
        self._past_epochs: deque[tuple[str, int, float]] = deque(maxlen=_PAST_EPOCHS)
        self._turn = asyncio.Lock()
        self._is_whole = asyncio.Event()
        self._is_whole.set()

    @property
    def next_seq(self) -> int:
        return 0 if self.last_seq is None else self.last_seq + 1

    def apply(self, batch: Batch, seq: int | None, now: float, fingerprint: int = 0) -> Outcome:
        """Apply the batch that comes next. Any numbers it jumps over are lost for good."""
        if seq is not None:
            if self.last_seq is not None and seq > self.next_seq:
                self.lose(f"batches {self.next_seq} to {seq - 1} never arrived", now)
            elif seq == 0 and not self.rank.entries:
                self.rank.stop_healing()  # followed from its start, it has no unknown parents
            self.last_seq, self.fingerprint = seq, fingerprint
        if batch is UNREADABLE:
            self.lose(f"batch {seq} could not be read", now)
        self.batches += 1
        if batch.sent_at:
            self.lag_seconds = max(0.0, time.time() - batch.sent_at)
        return self._index.apply(self.rank, batch.events, now)

    def apply_live(self, batch: Batch, seq: int, now: float, fingerprint: int) -> None:
        """Apply a batch from the engine's live socket, unless a replay has brought it already."""
        self.last_live_seq = seq
        if seq >= self.next_seq:
            self.apply(batch, seq, now, fingerprint)

    def has_applied(self, seq: int | None, epoch: str | None, now: float) -> bool:
        """Whether a pushed batch is a repeat, in this epoch or in one that has just ended."""
        if seq is None:
            return False
        if epoch in (None, self.epoch):
            return seq < self.next_seq
        return any(
            name == epoch and seq < reached and now - ended_at < _PAST_EPOCH_SECONDS
            for name, reached, ended_at in self._past_epochs
        )

    def note_repeat(self) -> Outcome:
        self.faults["repeat"] += 1
        return REPEAT

    def apply_pushed(self, batch: Batch, seq: int | None, epoch: str | None, now: float) -> Outcome:
        """Apply a batch that was accepted at some earlier time. Any other epoch is a restart."""
        if epoch is not None and epoch != self.epoch:
            if self.epoch is not None:
                self._past_epochs.append((self.epoch, self.next_seq, now))
            if self.batches or self.last_seq is not None or self.rank.entries:
                self.restart(now)
            self.epoch = epoch
        if seq is not None and seq < self.next_seq:
            return self.note_repeat()
        return self.apply(batch, seq, now)

    async def push_in_slices(self, batch: Batch, seq: int | None, epoch: str | None) -> Outcome:
        """Apply a pushed batch unless it is a repeat. Batches take turns, in order."""
        async with self._turn:
            if self.has_applied(seq, epoch, time.monotonic()):
                return self.note_repeat()
            return await self.apply_in_slices(batch, seq, epoch)

    async def apply_in_slices(self, batch: Batch, seq: int | None, epoch: str | None) -> Outcome:
        """Like `apply_pushed`, but the loop runs between slices. Let in one batch at a time."""
        if not self._is_open():
            return Outcome(0, {})
        slices = in_slices(batch.events)
        first = Batch(next(slices), batch.rank, batch.sent_at)
        outcome = self.apply_pushed(first, seq, epoch, time.monotonic())
        if outcome is REPEAT:
            return outcome
        applied, skipped = outcome.applied, Counter(outcome.skipped)
        restarts = self.faults["restart"]
        cancelled = None
        self._is_whole.clear()
        try:
            for events in slices:
                try:
                    await asyncio.sleep(0)
                except asyncio.CancelledError as error:
                    cancelled = error  # The batch has its number, so a retry would not finish it.
                if not self._is_open() or self.faults["restart"] != restarts:
                    break
                outcome = self._index.apply(self.rank, events, time.monotonic())
                applied += outcome.applied
                skipped.update(outcome.skipped)
        finally:
            self._is_whole.set()
        if cancelled:
            raise cancelled
        return Outcome(applied, skipped)

    async def between_batches(self) -> None:
        """Wait until no batch is half applied. A snapshot of one would lack the rest for good."""
        while not self._is_whole.is_set():
            await self._is_whole.wait()

    def _is_open(self) -> bool:
        return self._index.ranks.get(self.rank.id) is self.rank

    def lose(self, what: str, now: float) -> None:
        """Drop the index at a gap, since any block may have been removed in what was missed."""
        self.note_gap(what, now)
        self._drop_index(now)

    def note_gap(self, what: str, now: float) -> None:
        """Report a gap. On its own, this suits one in which only stores were missed."""
        self.faults["gap"] += 1
        self.lost = (now, what)

    def restart(self, now: float) -> None:
        self.faults["restart"] += 1
        self.last_seq = self.last_live_seq = self.lost = None
        self.restarted_at = now
        self.rank.predictions.clear()
        self._drop_index(now)

    def _drop_index(self, now: float) -> None:
        self.rank.reset()
        self.rank.start_healing()
        self.recount(now)

    def recount(self, now: float) -> None:
        """Call after changing the rank other than by a batch."""
        self._index.recount(self.rank, now)


class TooManyRanks(ValueError):
    pass


class WorkerStreams:
    """A worker's streams, by data-parallel rank. A rank appears when it is first named."""

    def __init__(self, index: Index, traits: EngineTraits, max_ranks: int) -> None:
        self.index = index
        self.traits = traits
        self._max_ranks = max_ranks
        self.by_rank: dict[int, Stream] = {}
        self.get(0)

    def get(self, rank: int) -> Stream:
        if rank not in self.by_rank:
            if rank >= self._max_ranks or len(self.index.ranks) >= self._max_ranks:
                raise TooManyRanks(
                    f"Rank {rank} is past the limit of {self._max_ranks} ranks. Raise max_ranks."
                )
            self.by_rank[rank] = Stream(self.index, self.traits)
        return self.by_rank[rank]

    def close(self) -> None:
        for stream in self.by_rank.values():
            self.index.remove_rank(stream.rank)
        self.by_rank = {}
