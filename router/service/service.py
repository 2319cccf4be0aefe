"""The router's parts, built once and wired together, and their start and stop."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from indexer import BYTES_PER_BLOCK, Batch, Index, Outcome, TooManyRanks, new_context
from router.engines.client import new_http_session
from router.errors import BadInput
from router.fleet.fleet import Fleet
from router.fleet.spec import WorkerSpec
from router.fleet.worker import Worker
from router.machine import memory_bytes
from router.membership.discovery import Found, discoveries
from router.membership.monitor import MonitorDependencies
from router.membership.prefixes import Catalog
from router.membership.registry import WorkerRegistry
from router.membership.supervisor import Supervisor
from router.membership.warmer import PAUSE_SECONDS, Warmer
from router.options import RouterOptions
from router.prompts.body import BodyParser
from router.prompts.reader import PromptReader
from router.prompts.request import PromptBuilder
from router.requests.request import RequestDependencies
from router.requests.responses.homes import ResponseHomes
from router.requests.responses.search import HomeSearch
from router.requests.tenants.directory import TenantDirectory
from router.scheduling.chooser import Chooser
from router.scheduling.clock import SchedulerClock
from router.scheduling.history import HISTORY_STEP_SECONDS, DecisionHistory
from router.scheduling.memory import MemoryBudget, default_budget_bytes
from router.scheduling.policy.conversations import Conversations
from router.scheduling.scheduler import Scheduler
from router.service.housekeeping import TICK_SECONDS, Housekeeping
from router.state.folder import Folder
from router.state.homes import SAVE_SECONDS, HomeFile, HomeKeeper, HomeLog
from router.state.records import Records, StoreDown
from router.state.snapshots import Snapshots
from router.tasks import Tasks, repeat
from router.telemetry.recorder import Recorder
from router.telemetry.requests.journal import RequestJournal

if TYPE_CHECKING:
    from router.state.replicas.replica import Replica

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.02
_LAST_SAVE_SECONDS = 20.0


class Service:
    """Owns every part of one router. Build it on the running loop, `start` it, then `close` it."""

    def __init__(
        self,
        options: RouterOptions,
        vet: Callable[[WorkerSpec], None] = lambda _: None,
        tenants: TenantDirectory | None = None,
    ) -> None:
        self.options = options
        self.tenants = tenants or TenantDirectory()
        self.ready = False
        self.empty_api_key: str | None = None
        """Where the API key was set but empty, which leaves the router open."""
        self.discoveries = discoveries(options)
        self.index = Index(options.max_blocks or memory_bytes() // 2 // BYTES_PER_BLOCK)
        self.memory = MemoryBudget(
            options.memory_budget_bytes or default_budget_bytes(memory_bytes())
        )
        self.fleet = Fleet(self.index, options.max_ranks)
        self.history = DecisionHistory(self.fleet)
        self.journal = RequestJournal()
        self.scheduler = Scheduler(
            Chooser(self.fleet, options.policy), self.history, options, self.memory
        )
        self.tenants.follow(self.scheduler.accounts.relist)
        self._clock = SchedulerClock(self.scheduler)
        self.homes = ResponseHomes(HomeSearch(self.fleet).find, self.tenants)
        self.replica = self._join_replicas()
        self.recorder = Recorder(options.record) if options.record else None
        self.folder = Folder(options.state_dir) if options.state_dir else None
        self.stores = [s for s in (self.replica and self.replica.store, self.folder) if s]
        self.records = Records(self.stores)
        self.snapshots = Snapshots(self.fleet, self.stores)
        self._home_keepers = [HomeKeeper(self.homes, each) for each in self._home_logs()]

        self.prompts = PromptBuilder(
            PromptReader(self.fleet, options), options.max_prompt_tokens, self.tenants
        )
        conversations = Conversations(
            self.index, options.affinity_seconds, options.prediction_seconds
        )
        self.parser = BodyParser(self.fleet, self.prompts, self.homes, conversations)
        self.requests = RequestDependencies(
            self.scheduler,
            self.fleet,
            self.history,
            self.homes,
            self.recorder,
        )
        self.catalog = Catalog(self.records)
        self.warmer = Warmer(
            self.fleet, self.catalog, self.prompts, self.scheduler, options, self._may_warm
        )
        self.http = new_http_session()
        self._zmq = new_context()
        self._tasks = Tasks()
        dependencies = MonitorDependencies(
            self.fleet,
            options,
            self._zmq,
            self.snapshots.restore,
            self._on_join,
            self.warmer.worker_down,
            tenants=self.tenants,
            limits=self.requests.limits,
            fallbacks=self.history.fallbacks,
        )
        self.supervisor = Supervisor(dependencies, self.http, self.snapshots.retire)
        self.registry = WorkerRegistry(self.supervisor, self.records, vet)
        self._housekeeping = Housekeeping(
            self.fleet, self.prompts.reader, self.warmer, conversations
        )
        self._unheard = {discovery.name for discovery in self.discoveries}
        self.fleet.unread_sources = self._unread_sources

    async def start(self) -> None:
        """Returns with the stored workers known. `ready` follows when they have caught up."""
        options, start = self.options, self._tasks.start
        await self.records.refresh()
        self.registry.publish("settings", [Found(spec, "") for spec in options.workers])
        for discovery in self.discoveries:
            start(repeat(partial(discovery.run, partial(self._publish, discovery.name)), 1.0))
        if self.replica:
            self.replica.start(self.records, self.supervisor.is_restored, self.snapshots)
        if self.recorder:
            start(repeat(self.recorder.flush, 0.25))
        if self.stores:
            pace = options.snapshot_seconds, options.snapshot_bytes_per_second
            start(repeat(partial(self.snapshots.save_when_due, *pace), 0))
        for keeper in self._home_keepers:
            start(repeat(keeper.sync, SAVE_SECONDS))
        start(repeat(self._housekeeping.tick, TICK_SECONDS))
        start(repeat(self._each_step, HISTORY_STEP_SECONDS))
        start(repeat(self.warmer.step, PAUSE_SECONDS))
        start(self._become_ready())

    async def close(self) -> None:
        await self._tasks.close()
        self._clock.close()
        self.supervisor.close()
        if self.replica:
            await self.replica.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SAVE_SECONDS):
                for keeper in self._home_keepers:
                    await keeper.sync()
                await self.snapshots.save(None)
        for part in (self.replica, self.recorder, self.prompts.reader, self.http):
            if part:
                await part.close()
        if self.folder:
            self.folder.close()
        self._zmq.destroy(0)

    async def push(self, id: str, batch: Batch, seq: int | None, epoch: str | None) -> Outcome:
        while not self.supervisor.is_restored(worker := await self.registry.find(id)):
            await self.supervisor.monitor(worker).restored.wait()
        try:
            if self.replica:
                return await self.replica.push(worker, batch, seq, epoch)
            return await worker.streams.get(batch.rank or 0).push_in_slices(batch, seq, epoch)
        except TooManyRanks as error:
            raise BadInput("too_many_ranks", str(error)) from None

    def _join_replicas(self) -> "Replica | None":
        if self.options.redis_url is None:
            return None
        from router.state.replicas.replica import (
            Replica,
        )  # A lone router need not load Redis's client.

        url = self.options.redis_url.get_secret_value()
        return Replica(url, self.options.redis_prefix, self.fleet, self.scheduler, self.homes)

    def _home_logs(self) -> list[HomeLog]:
        folder = self.options.state_dir
        logs = (self.replica and self.replica.home_list, folder and HomeFile(folder))
        return [each for each in logs if each]

    def _publish(self, source: str, found: list[Found]) -> None:
        self.registry.publish(source, found)
        self._unheard.discard(source)

    def _unread_sources(self) -> list[str]:
        stored = [] if self.records.has_loaded else ["the store of registered workers"]
        return [*stored, *sorted(self._unheard)]

    def _on_join(self, worker: Worker) -> None:
        self.prompts.reader.worker_joined(worker)
        self.warmer.worker_joined(worker)

    def _may_warm(self, worker: Worker) -> bool:
        leads = self.replica is None or self.replica.link.leads
        # Held requests are waiting for exactly such a newcomer.
        return self.ready and leads and (worker.warming or not self.scheduler.queue.size)

    async def _each_step(self) -> None:
        self.history.advance()
        usages = self.scheduler.accounts.by_label.items()
        self.journal.advance({name: u.prefill_seconds for name, u in usages}, time.monotonic())
        if not self.replica:  # A replica reads its records more often than this.
            await self.records.refresh()

    async def _become_ready(self) -> None:
        try:
            async with asyncio.timeout(self.options.startup_seconds):
                while not self._has_caught_up():
                    await asyncio.sleep(_POLL_SECONDS)
                if self.replica and not self.replica.link.error:
                    with suppress(StoreDown):
                        await self.replica.channel.subscribed.wait()
                        await self.replica.catch_up()
        except TimeoutError:
            log.warning("Ready after startup_seconds, although not every worker has caught up")
        self.ready = True

    def _has_caught_up(self) -> bool:
        slot = self.prompts.reader.given_slot
        return (
            (slot is None or slot.loading.done())
            and not self._unheard
            and all(keeper.has_tried for keeper in self._home_keepers)
            and all(monitor.tried.is_set() for monitor in self.supervisor.monitors.values())
            and not any(f.catching_up for w in self.fleet.workers.values() for f in w.followers)
        )
