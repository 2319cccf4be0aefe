import asyncio

import pytest

from tests.support.envoy import EnvoyConfig, running_envoy
from tests.support.ext_proc import Exchange, channel
from tests.support.router import Client, free_port


@pytest.fixture
def start_envoy(cleanup, tmp_path):
    """Returns a client of a real Envoy. `change` amends the manual's configuration."""

    async def start(picker_port, change=lambda config: None):
        config = EnvoyConfig(free_port(), picker_port)
        change(config)
        envoy = running_envoy(config, tmp_path / "envoy.log")
        await asyncio.to_thread(cleanup.enter_context, envoy)
        gateway = Client(f"http://127.0.0.1:{config.port}")
        await cleanup.enter_async_context(gateway.http)
        return gateway

    return start


@pytest.fixture
def start_gateway(start_router, start_envoy):
    """Returns the clients of an Envoy, and of the router that picks for it."""

    async def start(*workers, envoy=lambda config: None, **settings):
        router = await start_router(*workers, picker_port=0, **settings)
        return await start_envoy(router.picker_port, envoy), router

    return start


@pytest.fixture
def start_picker(start_router, cleanup):
    """Returns a router whose `exchange()` opens an ext_proc stream, with no Envoy between."""

    async def start(*workers, **settings):
        router = await start_router(*workers, picker_port=0, picker_tls=False, **settings)
        open_channel = await cleanup.enter_async_context(channel(router.picker_port))
        router.exchange = lambda: Exchange(open_channel)
        return router

    return start
