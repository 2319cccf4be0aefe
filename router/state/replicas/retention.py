"""Decides when pushed batches leave Redis."""

import time
from collections import deque
from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

from router.fleet.worker import Worker
from router.state.replicas.link import Link
from router.state.replicas.push_log import PushLog

_AFTER_SAVE_SECONDS = 5.0  # a replica that has just read the snapshot before still needs them
_UNREAD_SECONDS = 1.0  # running replicas have read a batch by then
_UNCLAIMED_SECONDS = 600.0
_UNCLAIMED_WHEN_FULL_SECONDS = 10.0


class LogRetention:
    """Owns the trimming of the push log: after snapshots, after workers, and when Redis is full."""

    def __init__(self, link: Link, log: PushLog, read_through: Callable[[Worker], int]) -> None:
        self._link = link
        self._log = log
        self._read_through = read_through
        self._saved: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()
        self._trims: deque[tuple[float, str, int]] = deque()
        self._unclaimed_since: dict[str, float] = {}
        self._made_room_at = 0.0

    def note_saved(self, worker: Worker, stamp: int) -> None:
        """Redis's snapshots now hold every batch of the worker up to `stamp`."""
        stamp = min(stamp, self._read_through(worker))
        if stamp > self._saved.get(worker, 0):
            self._saved[worker] = stamp
            self._trims.append((time.monotonic() + _AFTER_SAVE_SECONDS, worker.identity, stamp))

    async def step(self, workers: Collection[Worker], logged: Collection[str], now: float) -> None:
        """`logged` has the identities that have a log. Raises `StoreDown`."""
        while self._trims and self._trims[0][0] <= now:
            _, identity, stamp = self._trims.popleft()
            await self._log.trim(identity, stamp)
        # The batches that filled Redis are too young to trim until a moment later.
        needs_room = self._link.full_at + _UNREAD_SECONDS > self._made_room_at
        unclaimed = set(logged) - {worker.identity for worker in workers}
        await self._delete_unclaimed(unclaimed, needs_room, now)
        if needs_room:
            self._made_room_at = now
            await self._make_room([worker for worker in workers if worker.identity in logged])

    async def _delete_unclaimed(self, identities: set[str], needs_room: bool, now: float) -> None:
        self._unclaimed_since = {name: self._unclaimed_since.get(name, now) for name in identities}
        patience = _UNCLAIMED_WHEN_FULL_SECONDS if needs_room else _UNCLAIMED_SECONDS
        for identity, since in self._unclaimed_since.items():
            if now - since > patience and (needs_room or self._link.leads):
                await self._log.delete(identity)

    async def _make_room(self, workers: list[Worker]) -> None:
        """Trim what this replica has applied, and then have it saved: a snapshot needs room too."""
        read_by_all = int(1e6 * (await self._link.clock() - _UNREAD_SECONDS))
        trimmed = 0
        for worker in workers:
            trimmed += await self._log.trim(
                worker.identity, min(self._read_through(worker), read_by_all)
            )
        if trimmed:
            await self._link.ask_leader_to_save()
