"""Starts, changes and stops the live side of each worker."""

from collections.abc import Callable

import aiohttp

from indexer.pools.layout import PoolLayout
from indexer.pools.master import PoolMaster
from indexer.pools.pool import Pool
from router.fleet.client import WorkerClient
from router.fleet.session import Session, Surroundings
from router.fleet.spec import WorkerSpec
from router.fleet.worker import Worker, identity_of


class Crew:
    def __init__(
        self, around: Surroundings, http: aiohttp.ClientSession, on_leave: Callable[[Worker], None]
    ) -> None:
        self._around, self._http, self._on_leave = around, http, on_leave
        self.fleet = around.fleet
        self.sessions: dict[str, Session] = {}
        self.pools: dict[PoolLayout, PoolMaster] = {}

    def session(self, worker: Worker) -> Session:
        return self.sessions[worker.id]

    def is_restored(self, worker: Worker) -> bool:
        return not worker.removed and self.session(worker).restored.is_set()

    def put(self, spec: WorkerSpec, incarnation: str) -> None:
        """The index survives every change but one that makes it another engine."""
        worker = self.fleet.workers.get(spec.name)
        if worker and worker.identity == identity_of(spec, incarnation):
            if worker.spec != spec:
                worker.spec = spec
                self._equip(worker)
                self.session(worker).spec_changed()
        else:
            self.dismiss(spec.name)
            worker = self.fleet.add(spec, incarnation)
            self._equip(worker)
            self.sessions[worker.id] = Session(worker, self._around)
        self.fleet.changed()

    def dismiss(self, id: str) -> None:
        if id not in self.sessions:
            return
        session = self.sessions.pop(id)
        session.close()
        self.fleet.remove(session.worker)
        self._on_leave(session.worker)
        pool = session.worker.pool
        if pool and all(worker.pool is not pool for worker in self.fleet.workers.values()):
            self.pools.pop(pool.pool.layout).close()

    def close(self) -> None:
        for session in self.sessions.values():
            session.close()
        for pool in self.pools.values():
            pool.close()

    def _equip(self, worker: Worker) -> None:
        spec, shared_key = worker.spec, self._around.options.worker_key
        if spec.url:
            key = spec.api_key or (shared_key.get_secret_value() if shared_key else None)
            worker.client = WorkerClient(self._http, spec.url, key)
        if spec.pool:
            if spec.pool not in self.pools:
                self.pools[spec.pool] = PoolMaster(Pool(spec.pool), self._http)
            worker.pool = self.pools[spec.pool]
            worker.streams.traits.on_stored = worker.pool.pool.learn
