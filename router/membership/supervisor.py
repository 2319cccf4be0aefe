"""Starts, changes and stops the live side of each worker."""

from collections.abc import Callable

import aiohttp

from indexer import Pools
from router.engines.client import WorkerClient
from router.fleet.spec import WorkerSpec
from router.fleet.worker import Worker, identity_of
from router.membership.monitor import MonitorDependencies, WorkerMonitor


class Supervisor:
    """Owns each worker's monitor, HTTP client and pool, from when it is added until it goes."""

    def __init__(
        self,
        dependencies: MonitorDependencies,
        http: aiohttp.ClientSession,
        on_leave: Callable[[Worker], None],
    ) -> None:
        self._dependencies = dependencies
        self._http = http
        self._on_leave = on_leave
        self.fleet = dependencies.fleet
        self.monitors: dict[str, WorkerMonitor] = {}
        self.pools = Pools(self.fleet.index, http)

    def monitor(self, worker: Worker) -> WorkerMonitor:
        return self.monitors[worker.id]

    def is_restored(self, worker: Worker) -> bool:
        return not worker.removed and self.monitor(worker).restored.is_set()

    def put(self, spec: WorkerSpec, incarnation: str) -> None:
        """Add or update a worker. Its index is kept unless it has become another engine."""
        worker = self.fleet.workers.get(spec.name)
        if worker and worker.identity == identity_of(spec, incarnation):
            if worker.spec != spec:
                worker.spec = spec
                self._connect(worker)
                self.monitor(worker).spec_changed()
        else:
            self.remove(spec.name)
            worker = self.fleet.add(spec, incarnation)
            self._connect(worker)
            self.monitors[worker.id] = WorkerMonitor(worker, self._dependencies)

    def remove(self, id: str) -> None:
        if id not in self.monitors:
            return
        monitor = self.monitors.pop(id)
        monitor.close()
        self.fleet.remove(monitor.worker)
        self._on_leave(monitor.worker)
        self.pools.drop_unused()

    def close(self) -> None:
        for monitor in self.monitors.values():
            monitor.close()
        self.pools.close()

    def _connect(self, worker: Worker) -> None:
        spec, shared_key = worker.spec, self._dependencies.options.worker_key
        if spec.url:
            key = spec.api_key or (shared_key.get_secret_value() if shared_key else None)
            worker.client = WorkerClient(self._http, spec.url, key)
        traits, tenants = worker.streams.traits, self._dependencies.tenants
        traits.has_private_salts = lambda: tenants.has_isolated
        if spec.pool:
            self.pools.attach(traits, spec.pool)
