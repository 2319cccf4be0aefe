import asyncio

import pytest

from tests.support.events import stored_prompt
from tests.support.router import eventually


@pytest.mark.slow
async def test_heartbeats_end_a_link_that_has_gone_silent(router, start_publisher, cleanup):
    publisher, pumps = start_publisher(replay=False), []

    async def pump(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async def relay(reader, writer):
        far = await asyncio.open_connection("127.0.0.1", publisher.endpoint.rpartition(":")[2])
        for source, sink in [(reader, far[1]), (far[0], writer)]:
            pumps.append(asyncio.create_task(pump(source, sink)))
            cleanup.callback(pumps[-1].cancel)
            cleanup.callback(sink.close)

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    cleanup.callback(server.close)
    await router.add("a", events=f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    await eventually(publisher.subscribed.is_set)
    await router.until_applied("a", publisher.publish(stored_prompt(range(32))))

    for task in pumps:  # both sockets stay open, and nothing passes any more
        task.cancel()
    publisher.subscribed.clear()
    await eventually(publisher.subscribed.is_set)
    await router.until_problem("a", "events_lost")
    await router.until_applied("a", publisher.publish(stored_prompt(range(100, 132))))
    assert (await router.overlap(range(33)), await router.overlap(range(100, 133))) == (
        {"a": 0},
        {"a": 32},
    )
