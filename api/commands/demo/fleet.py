"""A real router in front of simulated workers, all in this process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import zmq.asyncio

from api.commands.demo.worker import Build, SimulatedWorker
from api.config.settings import Settings
from api.server.run import Running, running
from router.config.options import PolicyName
from router.fleet.spec import WorkerSpec


@asynccontextmanager
async def simulated_fleet(
    count: int, build: Build, port: int, *, policy: PolicyName = "balanced", admission: bool = True
) -> AsyncIterator[tuple[Running, list[SimulatedWorker]]]:
    async with AsyncExitStack() as stack:
        context = stack.enter_context(zmq.asyncio.Context())
        workers = [SimulatedWorker(context, build) for _ in range(count)]
        for worker in workers:
            await stack.enter_async_context(worker.running())
        specs = [WorkerSpec(id=f"worker-{n}", url=w.url) for n, w in enumerate(workers, 1)]
        settings = Settings(
            port=port, policy=policy, admission=admission, workers=specs, drain_seconds=1
        )
        router = await stack.enter_async_context(running(settings))
        while not router.service.ready:
            await asyncio.sleep(0.01)
        yield router, workers
