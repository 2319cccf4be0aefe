import asyncio
import itertools
import random

import pytest

from tests.support.engines import COMPLETIONS

pytestmark = pytest.mark.slow


async def hit_rate(start_process, start_worker, replicas, *flags):
    workers = [
        await start_worker(capacity_blocks=2500, step_seconds=0.004, token_seconds=2e-5)
        for _ in range(4)
    ]
    listed = [part for worker in workers for part in ("--worker", worker.url)]
    routers = [await start_process(*listed, *flags) for _ in range(replicas)]
    in_turn = itertools.cycle(routers)

    async def user(rng):
        for _ in range(3):
            chats = [list(range(rng.randrange(3), 256)) for _ in range(4)]
            # In a fixed order, users in step would let round-robin return each chat to its worker.
            for tokens in [chat for _ in range(6) for chat in rng.sample(chats, len(chats))]:
                tokens += rng.choices(range(50_000), k=200)
                body = {"model": "demo", "prompt": tokens, "stream": True}
                assert (await next(in_turn).post(COMPLETIONS, body)).status == 200

    await asyncio.gather(*(user(random.Random(seed)) for seed in range(8)))
    for router in routers:
        await router.stop()
    engines = [worker.engine for worker in workers]
    return sum(e.hit_tokens for e in engines) / sum(e.queried_tokens for e in engines)


async def test_three_replicas_hit_as_often_as_one_router(start_process, start_worker, redis_server):
    alone = await hit_rate(start_process, start_worker, 1)
    together = await hit_rate(start_process, start_worker, 3, "--redis-url", redis_server.url)
    blind = await hit_rate(start_process, start_worker, 1, "--policy", "round-robin")
    assert together >= 0.98 * alone
    assert blind < 0.9 * alone
