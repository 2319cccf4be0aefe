"""Keeps in touch with one worker: its probe, health, gauges and event sockets."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import zmq.asyncio

from indexer.events.model import Tier
from indexer.ingest.follower import Follower
from indexer.ingest.stream import TooManyRanks
from indexer.ingest.subscriber import BadEndpoint
from router.config.options import RouterOptions
from router.core.tasks import repeat
from router.fleet.client import CallFailed, WorkerClient
from router.fleet.fleet import Fleet
from router.fleet.gauges import Gauges, read_gauges
from router.fleet.probe import probe
from router.fleet.worker import Worker

log = logging.getLogger(__name__)
_CHECKS_PER_PROBE = 5  # Probes are repeated because adapters come and go.
_CHECKS_PER_SECOND = 100  # The limit is for the whole fleet, so a large one is checked less often.


@dataclass(slots=True)
class MonitorDependencies:
    """What every worker's monitor uses."""

    fleet: Fleet
    options: RouterOptions
    zmq: zmq.asyncio.Context
    restore: Callable[[Worker], Awaitable[None]]
    on_join: Callable[[Worker], None]
    """Called as a worker comes up, before it takes traffic."""
    on_down: Callable[[Worker], None]


class WorkerMonitor:
    """Owns the task that checks one worker, and the sockets that follow its events."""

    def __init__(self, worker: Worker, dependencies: MonitorDependencies) -> None:
        self.worker = worker
        self._dependencies = dependencies
        self.restored, self.tried = asyncio.Event(), asyncio.Event()
        self._checks_since_probe = 0
        self._gauges_read_at = time.monotonic()
        self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        self._task.cancel()
        self.restored.set()
        self.tried.set()
        for follower in self.worker.followers:
            follower.close()
        self.worker.followers = []

    def spec_changed(self) -> None:
        self._checks_since_probe = _CHECKS_PER_PROBE
        if self.restored.is_set():
            self._follow()

    async def _run(self) -> None:
        try:
            await self._dependencies.restore(self.worker)
        finally:
            self.restored.set()
        await repeat(self._check, self._interval)

    def _interval(self) -> float:
        crowd = len(self._dependencies.fleet.workers) / _CHECKS_PER_SECOND
        return max(self._dependencies.options.probe_seconds, crowd)

    async def _check(self) -> None:
        self._follow()
        if self.worker.client:
            before = self.worker.state
            await self._check_engine(self.worker.client)
            self._log_change(before)
        self.tried.set()

    def _log_change(self, before: str) -> None:
        worker = self.worker
        if worker.state == "unhealthy" and before != "unhealthy":
            log.warning("Worker %s takes no traffic: %s", worker.id, worker.health.error)
        elif worker.state != before:
            log.info("Worker %s (%s) is %s", worker.id, worker.model, worker.state)

    async def _check_engine(self, client: WorkerClient) -> None:
        worker, health = self.worker, self.worker.health
        self._checks_since_probe += 1
        # A restarted engine may publish on other ports.
        in_doubt = not health.up or not all(f.subscriber.connected for f in worker.followers)
        probes = in_doubt or self._checks_since_probe >= _CHECKS_PER_PROBE
        try:
            if probes:
                facts = await probe(client, worker.spec)
                health.key_refused, self._checks_since_probe = False, 0
                worker.facts = facts
                self._follow()
            if probes or not worker.engine.health_generates:
                await self._ask_health(client)
            with suppress(CallFailed):  # many servers have no metrics
                self._note_gauges(
                    read_gauges((await client.call("/metrics")).decode(errors="replace"))
                )
        except CallFailed as error:
            health.key_refused = error.is_refusal
            health.check_failed(str(error))
            self._checks_since_probe = _CHECKS_PER_PROBE
            if not health.up:
                self._dependencies.on_down(worker)
            return
        was_up = health.up
        health.check_passed(time.monotonic())
        if health.up and not was_up:
            self._dependencies.on_join(worker)

    async def _ask_health(self, client: WorkerClient) -> None:
        try:
            await client.call("/health")
        except CallFailed as error:
            if error.status not in (404, 405):
                raise

    def _note_gauges(self, gauges: Gauges) -> None:
        worker, now = self.worker, time.monotonic()
        before, worker.gauges = worker.gauges, gauges
        started = (before.started_at, gauges.started_at)
        if None not in started and started[0] != started[1]:
            self._note_new_process(now)
        self._gauges_read_at = now
        if gauges.hit_tokens is not None and gauges.queried_tokens is not None:
            worker.accuracy.note_counters(gauges.hit_tokens, gauges.queried_tokens)
        targets = worker.targets
        for target in targets:
            if gauges.asleep and not before.asleep:
                target.index.clear_tier(Tier.GPU)
                target.index.predictions.clear()
            ranks = (
                gauges.running.keys() | gauges.waiting.keys()
                if len(targets) == 1
                else [target.rank]
            )
            target.load.note_gauges(
                sum(gauges.running.get(rank, 0) for rank in ranks),
                sum(gauges.waiting.get(rank, 0) for rank in ranks),
                now,
            )

    def _note_new_process(self, now: float) -> None:
        """Reset the ranks whose sequence numbers have not yet shown the engine's restart."""
        streams = self.worker.streams.by_rank.values()
        unaware = [stream for stream in streams if stream.restarted_at < self._gauges_read_at]
        for stream in unaware:
            stream.restart(now)
        for follower in [f for f in self.worker.followers if f.stream in unaware]:
            follower.close()
            self.worker.followers.remove(follower)
        self._follow()

    def _follow(self) -> None:
        worker, dependencies = self.worker, self._dependencies
        wanted = worker.spec.sources(worker.facts.sources if worker.facts else [])
        if wanted == [follower.source for follower in worker.followers]:
            return
        kept = {}
        for follower in worker.followers:
            if follower.source in wanted:
                kept[follower.source] = follower
                continue
            follower.close()
            if follower.source.events not in [source.events for source in wanted]:
                follower.stream.restart(time.monotonic())
        followers = []
        worker.notices.pop("bad_endpoint", None)
        for source in wanted:
            try:
                followers.append(
                    kept.get(source)
                    or Follower(
                        dependencies.zmq,
                        source,
                        worker.streams,
                        dependencies.options.max_body_bytes,
                    )
                )
            except (BadEndpoint, TooManyRanks) as error:
                worker.notices["bad_endpoint"] = str(error)
        worker.followers = followers
