import itertools
import os
from contextlib import AsyncExitStack

import pytest
import zmq.asyncio

from api.commands.serve import running
from api.server.settings import Settings
from router.machine import allow_many_files
from tests.support.engines import Worker
from tests.support.publisher import Publisher
from tests.support.redis_server import RedisServer
from tests.support.router import PATIENCE_SECONDS, Client, Process

allow_many_files()
for variable in [name for name in os.environ if name.startswith("KVROUTER_")]:
    del os.environ[variable]


@pytest.fixture
async def cleanup():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start_router(cleanup):
    """A router on this test's event loop. It checks its workers often, so that tests are quick."""

    async def start(*workers, **settings):
        settings = {"port": 0, "probe_seconds": 0.05, "drain_seconds": 1} | settings
        # A busy machine can miss the usual deadline, and the prompt is then routed by its text.
        settings.setdefault("tokenize_seconds", PATIENCE_SECONDS)
        specs = [getattr(worker, "url", worker) for worker in workers]
        own = await cleanup.enter_async_context(AsyncExitStack())
        router = await own.enter_async_context(running(Settings(workers=specs, **settings)))
        client = Client(router.url.replace("0.0.0.0", "127.0.0.1"), settings.get("admin_key"))
        client.stop = own.aclose
        client.picker_port = router.server.picker and router.server.picker.port
        await own.enter_async_context(client.http)
        return await client.ready()

    return start


@pytest.fixture
async def router(start_router):
    return await start_router()


@pytest.fixture
def start_process(cleanup, tmp_path):
    numbers = itertools.count()

    async def start(*flags, **options):
        process = Process(tmp_path / f"router-{next(numbers)}.log", *flags, **options)
        await cleanup.enter_async_context(process.http)
        cleanup.push_async_callback(process.kill)
        return await process.start()

    return start


@pytest.fixture
def start_worker(cleanup):
    context = cleanup.enter_context(zmq.asyncio.Context())

    async def start(port=0, **options):
        worker = Worker(context, **options)
        cleanup.push_async_callback(worker.stop)
        return await worker.start(port)

    return start


@pytest.fixture
def start_publisher(cleanup):
    return lambda **options: cleanup.enter_context(Publisher(**options))


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.kill()
