"""Everything that this router does because it is one of several."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import astuple

from indexer import Batch, Outcome
from router.errors import Unavailable
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.requests.responses.homes import Home, ResponseHomes
from router.scheduling.scheduler import Scheduler
from router.state.records import Records, StoreDown
from router.state.replicas.channel import RedisChannel
from router.state.replicas.home_list import HomeList
from router.state.replicas.link import Link
from router.state.replicas.load import SharedLoad
from router.state.replicas.messages import (
    Listing,
    Message,
    Offered,
    Overlooked,
    Responded,
    Wanted,
    Written,
)
from router.state.replicas.push_log import PushLog
from router.state.replicas.pushes import SharedPushes
from router.state.replicas.retention import LogRetention
from router.state.replicas.store import RedisStore
from router.state.snapshots import Snapshots
from router.tasks import Tasks, repeat

_BEAT_SECONDS = 1.0
_AUDIT_SECONDS = 3.0


class Replica:
    """Owns the tasks that keep this router in step with the others through Redis."""

    def __init__(
        self, url: str, prefix: str, fleet: Fleet, scheduler: Scheduler, homes: ResponseHomes
    ) -> None:
        self._fleet = fleet
        self._homes = homes
        self.link = Link(url, prefix, scheduler.ledger.replica)
        self.store = RedisStore(self.link)
        self.channel = RedisChannel(self.link)
        self.load = scheduler.ledger.peers = SharedLoad(fleet, scheduler, self.channel.send)
        homes.listeners.append(lambda home: self.channel.send(Responded(*astuple(home))))
        self.home_list = HomeList(self.link)
        self._log = PushLog(self.link)
        self._pushes = SharedPushes(self.link, self._log, self.channel.send)
        self._retention = LogRetention(self.link, self._log, self._pushes.read_through)
        self._tasks = Tasks()
        self._records_changed = asyncio.Event()
        self._pushed = asyncio.Event()
        self._unread: dict[Worker, int] = {}
        self._is_restored: Callable[[Worker], bool] = lambda _: False

    def start(
        self, records: Records, is_restored: Callable[[Worker], bool], snapshots: Snapshots
    ) -> None:
        self._is_restored = is_restored
        self.link.on_saves_due = self._pushes.on_repaired = snapshots.due.set
        snapshots.on_saved[self.store] = self._retention.note_saved
        records.on_written = lambda: self.channel.send(Written())
        self._tasks.start(repeat(partial(self._audit_snapshots, snapshots), _AUDIT_SECONDS))
        self._tasks.start(self.channel.publish_for_ever())
        self._tasks.start(repeat(partial(self.channel.listen, self._receive), 0.3))
        self._tasks.start(repeat(self._beat, _BEAT_SECONDS))
        self._tasks.start(repeat(partial(self._poll, records), _BEAT_SECONDS))
        self._tasks.start(repeat(partial(self._sync_when_told, records), 0))
        self._tasks.start(repeat(self._read_when_told, 0))
        self._tasks.start(repeat(self._pushes.serve_wants, 0))

    async def stop(self) -> None:
        await self._tasks.close()
        self.channel.send(Listing([]))
        await self.channel.flush()

    async def close(self) -> None:
        if not self.link.error:
            with suppress(StoreDown):
                await self.link.resign()
        await self.link.redis.aclose()

    async def push(
        self, worker: Worker, batch: Batch, seq: int | None, epoch: str | None
    ) -> Outcome:
        try:
            outcome = await self._pushes.push(worker, batch, seq, epoch)
        except StoreDown as error:
            raise Unavailable(
                "store_unavailable", f"The batch cannot be stored: {error}. Send it again."
            ) from None
        stamp = worker.log_positions[batch.rank or 0]
        self.channel.send(Written(worker.id, stamp, worker.identity))
        return outcome

    async def catch_up(self) -> None:
        """Apply every pushed batch that Redis has. Raises `StoreDown`."""
        await self._read_all(await self._log.heads())

    async def _read_all(self, heads: dict[str, int]) -> None:
        await self._read({w: heads.get(w.identity, 0) for w in self._fleet.workers.values()})

    async def _read(self, heads: dict[Worker, int]) -> None:
        """Read the workers' logs side by side, since each may wait for another replica."""
        work = [
            self._pushes.catch_up(worker, head)
            for worker, head in heads.items()
            if self._is_restored(worker) and self._pushes.is_out_of_step(worker, head)
        ]
        for result in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    def _worker(self, id: str, identity: str) -> Worker | None:
        worker = self._fleet.workers.get(id)
        return worker if worker and worker.identity == identity else None

    def _receive(self, replica: str, message: Message) -> None:
        match message:
            case Responded(id, home, owner):
                self._homes.hear(Home(id, home, owner))
            case Written(None):
                self._records_changed.set()
            case Written(str(id), stamp, identity):
                if worker := self._worker(id, identity):
                    self._pushes.note_head(worker, stamp)
                    self._unread[worker] = stamp
                    self._pushed.set()
            case Overlooked(id, identity, stamp):
                if overlooked := self._worker(id, identity):
                    self._pushes.note_overlooked(overlooked, stamp)
                    self._unread.setdefault(overlooked, stamp)
                    self._pushed.set()
            case Wanted(id, identity):
                if (wanted := self._worker(id, identity)) and self._is_restored(wanted):
                    self._pushes.note_want(wanted, replica)
            case Offered(to, id, identity):
                if to == self.link.replica and (offered := self._worker(id, identity)):
                    self._pushes.note_offer(offered, message)
            case _:
                self.load.receive(replica, message, time.monotonic())

    async def _beat(self) -> None:
        self.load.beat(time.monotonic())
        self._pushes.repeat_warnings()

    async def _poll(self, records: Records) -> None:
        """Poll Redis in case a notification was lost, and keep the push log short."""
        await self.link.check_writable()
        with suppress(StoreDown):
            await self.link.try_to_lead()
            await records.sync()
            heads = await self._log.heads()
            await self._read_all(heads)
            await self._retention.step(self._fleet.workers.values(), heads, time.monotonic())

    async def _audit_snapshots(self, snapshots: Snapshots) -> None:
        """Have the snapshots written back that Redis has evicted, or lost in a failover."""
        if self.link.leads:
            with suppress(StoreDown):
                snapshots.save_again(self.store, await self.store.lost_snapshots())

    async def _sync_when_told(self, records: Records) -> None:
        await self._records_changed.wait()
        self._records_changed.clear()
        await records.refresh()

    async def _read_when_told(self) -> None:
        await self._pushed.wait()
        self._pushed.clear()
        unread, self._unread = self._unread, {}
        with suppress(StoreDown):
            await self._read(unread)
