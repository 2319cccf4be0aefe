"""A real router in front of simulated workers, all in this process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import zmq.asyncio

from api.commands.demo.worker import MODEL, Build, SimulatedWorker
from api.commands.serve import Running, running
from api.server.settings import Settings
from router.fleet.spec import PeerSpec, WorkerSpec
from router.options import PolicyName


class DemoFleet:
    """Owns the simulated workers of one router, each from its start to its stop."""

    router: Running

    def __init__(self, stack: AsyncExitStack, build: Build) -> None:
        self._stack = stack
        self._build = build
        self._context = stack.enter_context(zmq.asyncio.Context())
        self._running: dict[str, AsyncExitStack] = {}
        self._peers: dict[int, SimulatedWorker] = {}
        self.workers: list[SimulatedWorker] = []

    async def start_worker(self) -> WorkerSpec:
        worker = SimulatedWorker(self._context, self._build, self._peers)
        self.workers.append(worker)
        id = f"worker-{len(self.workers)}"
        own = self._running[id] = await self._stack.enter_async_context(AsyncExitStack())
        await own.enter_async_context(worker.running())
        peer = PeerSpec(group=MODEL, port=worker.port) if self._build.cpu_blocks else None
        return WorkerSpec(id=id, url=worker.url, peer=peer)

    async def stop_worker(self, id: str) -> None:
        await self._running.pop(id).aclose()


@asynccontextmanager
async def simulated_fleet(
    count: int, build: Build, port: int, *, policy: PolicyName = "balanced", admission: bool = True
) -> AsyncIterator[DemoFleet]:
    async with AsyncExitStack() as stack:
        fleet = DemoFleet(await stack.enter_async_context(AsyncExitStack()), build)
        specs = [await fleet.start_worker() for _ in range(count)]
        settings = Settings(
            port=port, policy=policy, admission=admission, workers=specs, drain_seconds=1
        )
        fleet.router = await stack.enter_async_context(running(settings))
        while not fleet.router.service.ready:
            await asyncio.sleep(0.01)
        yield fleet
