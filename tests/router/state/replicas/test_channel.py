"""The queue of messages for other replicas."""

import asyncio

from router.scheduling.policy.prediction import Prediction
from router.state.replicas.channel import RedisChannel
from router.state.replicas.link import Link
from router.state.replicas.messages import Started, UntrackedLoad
from tests.support.router import eventually


async def test_large_messages_fill_the_queue_until_it_is_published(redis_server, cleanup):
    link = Link(redis_server.url, "kvrouter", "sender")
    other_link = Link(redis_server.url, "kvrouter", "receiver")
    cleanup.push_async_callback(link.redis.aclose)
    cleanup.push_async_callback(other_link.redis.aclose)
    sender, receiver, received = RedisChannel(link), RedisChannel(other_link), []
    large = UntrackedLoad("a", 0, 1.0, Prediction(bytes(1 << 20), 1.0, False))
    for _ in range(40):
        sender.send(large)
    assert sender.dropped == 8
    await sender.flush()

    listening = asyncio.create_task(receiver.listen(lambda *heard: received.append(heard)))
    cleanup.callback(listening.cancel)
    await receiver.subscribed.wait()
    sender.send(Started("x"))
    await sender.flush()
    await eventually(lambda: received == [("sender", Started("x"))])
