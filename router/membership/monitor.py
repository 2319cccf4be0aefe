"""Keeps in touch with one worker: its probe, health, gauges and event sockets."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import zmq.asyncio

from indexer import BadEndpoint, Follower, TooManyRanks
from router.engines.client import CallFailed, WorkerClient
from router.engines.gauges import Gauges, read_gauges
from router.engines.probe import probe
from router.fleet.fleet import Fleet
from router.fleet.readings import note_reading
from router.fleet.worker import Worker
from router.limits import OwnLimits
from router.membership.checkup import CheckResult, Checkup
from router.membership.rank_check import RankCheck
from router.membership.salt_check import SaltCheck
from router.options import RouterOptions
from router.requests.tenants.directory import TenantDirectory
from router.tasks import repeat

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
    tenants: TenantDirectory = field(default_factory=TenantDirectory)
    limits: OwnLimits = field(default_factory=OwnLimits)
    fallbacks: Counter[str] = field(default_factory=Counter)


class WorkerMonitor:
    """Owns the task that checks one worker, and the sockets that follow its events."""

    def __init__(self, worker: Worker, dependencies: MonitorDependencies) -> None:
        self.worker = worker
        self._dependencies = dependencies
        self.restored, self.tried = asyncio.Event(), asyncio.Event()
        self._logged_state = worker.state
        self._checks_since_probe = 0
        self._gauges_read_at = time.monotonic()
        self._checkup = Checkup(
            worker,
            dependencies.fleet,
            dependencies.limits,
            dependencies.fallbacks,
            dependencies.options.stall_seconds,
        )
        self._rank_check = RankCheck(worker)
        self._salt_check = SaltCheck(worker)
        self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        self._task.cancel()
        self.restored.set()
        self.tried.set()
        for follower in self.worker.followers:
            follower.close()
        self.worker.followers = []
        self._rank_check.close()
        self._salt_check.close()
        self._checkup.close()
        if self.worker.client and self.worker.health.progress.open:
            self._task = asyncio.create_task(self._monitor_until_drained(self.worker.client))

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

    async def _monitor_until_drained(self, client: WorkerClient) -> None:
        """A removed worker may finish its requests, but must not freeze with them unnoticed."""
        while self.worker.health.progress.open:
            finding = await self._checkup.examine(client, is_thorough=False)
            if finding.metrics is not None:
                self.worker.gauges = read_gauges(finding.metrics.decode(errors="replace"))
            self._checkup.judge(client, finding, time.monotonic())
            await asyncio.sleep(self._interval())
        self._checkup.close()

    def _interval(self) -> float:
        crowd = len(self._dependencies.fleet.workers) / _CHECKS_PER_SECOND
        return max(self._dependencies.options.probe_seconds, crowd)

    async def _check(self) -> None:
        self._follow()
        if self.worker.client:
            await self._check_engine(self.worker.client)
            self._log_change()
        self.tried.set()

    def _log_change(self) -> None:
        """Requests eject a worker between checks, so the state is compared with the last logged."""
        worker = self.worker
        before = self._logged_state
        self._logged_state = worker.state
        if worker.state == "unhealthy" and before != "unhealthy":
            log.warning("Worker %s takes no traffic: %s", worker.id, worker.health.error)
        elif worker.state != before:
            log.info("Worker %s (%s) is %s", worker.id, worker.model, worker.state)

    async def _check_engine(self, client: WorkerClient) -> None:
        health = self.worker.health
        asked_at = time.monotonic()
        finding = await self._examine(client)
        if finding.metrics is not None:
            self._note_gauges(read_gauges(finding.metrics.decode(errors="replace")), asked_at)
        if not finding.error:
            await self._rank_check.review(client, is_joining=not health.up)
            if self._dependencies.tenants.has_isolated:
                await self._salt_check.review(client, is_joining=not health.up)
        was_up = health.up
        self._checkup.judge(client, finding, time.monotonic())
        if not health.up:
            if finding.error:
                self._salt_check.forget()
            self._dependencies.on_down(self.worker)
        elif not was_up:
            self._dependencies.on_join(self.worker)

    async def _examine(self, client: WorkerClient) -> CheckResult:
        worker = self.worker
        if worker.facts is None:  # How to check a worker depends on its engine.
            if error := await self._probe(client):
                return CheckResult(error)
            return await self._checkup.examine(client, is_thorough=True)
        self._checks_since_probe += 1
        # A restarted engine may publish on other ports.
        in_doubt = not (worker.health.up and worker.health.passed_last_check) or not all(
            follower.subscriber.connected for follower in worker.followers
        )
        probes = in_doubt or worker.wants_probe or self._checks_since_probe >= _CHECKS_PER_PROBE
        finding = await self._checkup.examine(client, is_thorough=probes)
        if probes and not finding.error:
            error = await self._probe(client)
            # SGLang answers a probe only between steps, so a slow one says nothing of health.
            is_known = worker.health.up or worker.health.is_stalled
            if error and not (error.is_silence and is_known):
                return finding._replace(error=error)
        return finding

    async def _probe(self, client: WorkerClient) -> CallFailed | None:
        self._checks_since_probe = 0
        self.worker.wants_probe = False
        try:
            spec = self.worker.spec
            self.worker.facts = await probe(client, spec.host, spec.model, spec.engine)
        except CallFailed as error:
            return error
        self._follow()
        return None

    def _note_gauges(self, gauges: Gauges, asked_at: float) -> None:
        worker, now = self.worker, time.monotonic()
        before, worker.gauges = worker.gauges, gauges
        started = (before.started_at, gauges.started_at)
        if None not in started and started[0] != started[1]:
            self._note_new_process(now)
        self._gauges_read_at = now
        # SGLang's decoder counts the hits of its prefill workers.
        has_own_hits = not worker.needs_prefiller
        if has_own_hits and gauges.hit_tokens is not None and gauges.queried_tokens is not None:
            has_queue = any(gauges.waiting.values())
            hits, queries = int(gauges.hit_tokens), int(gauges.queried_tokens)
            worker.accuracy.note_counters(hits, queries, has_queue)
        for target in worker.targets if gauges.asleep and not before.asleep else ():
            target.index.clear()
        note_reading(self._dependencies.fleet, worker, before, asked_at)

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
            worker.unfollowed_ranks.add(follower.source.rank or 0)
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
