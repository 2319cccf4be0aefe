"""Everything that this router does because it is one of several."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from indexer.events.model import Batch, Outcome
from router.core.errors import Unavailable
from router.core.tasks import Tasks, repeat
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.replicas.channel import Channel
from router.replicas.link import Link
from router.replicas.load import SharedLoad
from router.replicas.messages import (
    Listing,
    Message,
    Offered,
    Overlooked,
    Responded,
    Stored,
    Wanted,
)
from router.replicas.pushes import SharedPushes
from router.replicas.store import RedisStore
from router.responses.homes import ResponseHomes
from router.scheduling.scheduler import Scheduler
from router.state.records import Records, StoreDown

_BEAT_SECONDS = 1.0
_UNCLAIMED_SECONDS = 600.0


class Replica:
    def __init__(
        self, url: str, prefix: str, fleet: Fleet, scheduler: Scheduler, homes: ResponseHomes
    ) -> None:
        self._fleet, self._homes = fleet, homes
        self.link = Link(url, prefix, scheduler.ledger.replica)
        self.store, self.channel = RedisStore(self.link), Channel(self.link)
        self.load = scheduler.peers = SharedLoad(fleet, scheduler, self.channel.send)
        homes.on_noted = lambda id, worker: self.channel.send(Responded(id, worker))
        self._pushes, self._tasks = SharedPushes(self.link, self.channel.send), Tasks()
        self._records_changed, self._pushed = asyncio.Event(), asyncio.Event()
        self._unread: dict[Worker, int] = {}
        self._unclaimed_since: dict[str, float] = {}
        self._is_restored: Callable[[Worker], bool] = lambda _: False

    def start(
        self, records: Records, is_restored: Callable[[Worker], bool], save_soon: Callable[[], None]
    ) -> None:
        self._is_restored = is_restored
        # The lead is won anew whenever Redis has been emptied, of its snapshots too.
        self.link.on_lead_won = self._pushes.on_mended = save_soon
        records.on_written = lambda: self.channel.send(Stored())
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
        stamp = worker.streams.get(batch.rank or 0).position[0]
        self.channel.send(Stored(worker.id, stamp, worker.identity))
        return outcome

    async def catch_up(self) -> None:
        """Apply every pushed batch that Redis has. Raises `StoreDown`."""
        heads, now = await self._pushes.heads(), time.monotonic()
        await self._read({w: heads.pop(w.identity, 0) for w in self._fleet.workers.values()})
        self._unclaimed_since = {name: self._unclaimed_since.get(name, now) for name in heads}
        for identity, since in list(self._unclaimed_since.items()):
            if self.link.leads and now - since > _UNCLAIMED_SECONDS:
                await self._pushes.forget(identity)

    async def _read(self, heads: dict[Worker, int]) -> None:
        """Side by side, because each may wait for another replica's answer."""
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
            case Responded(id, home):
                self._homes.note(id, home, tell=False)
            case Stored(None):
                self._records_changed.set()
            case Stored(str(id), stamp, identity):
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
            case Offered(to, id, identity, names):
                if to == self.link.replica and (offered := self._worker(id, identity)):
                    self._pushes.note_offer(offered, names)
            case _:
                self.load.receive(replica, message, time.monotonic())

    async def _beat(self) -> None:
        self.load.beat(time.monotonic())

    async def _poll(self, records: Records) -> None:
        """Messages make it prompt; this makes it certain."""
        with suppress(StoreDown):
            await self.link.try_to_lead()
            await records.sync()
            await self.catch_up()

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
