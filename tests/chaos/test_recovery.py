"""Real router processes and a real Redis, under seeded faults."""

import asyncio
import random
import threading
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import zmq

from tests.chaos.world import BLOCK, Publishing, Pushing, Truth, conversations, until_exact
from tests.support.events import batch
from tests.support.router import eventually, until_passes

pytestmark = pytest.mark.slow
FAULTS = ["none", "restart a worker", "kill a router", "kill redis", "empty redis"]


@pytest.mark.parametrize("seed", [1, 2])
async def test_every_answer_is_true_after_each_recovery(
    start_process, start_publisher, redis_server, seed
):
    rng = random.Random(seed)
    flags = ("--redis-url", redis_server.url, "--snapshot-seconds", 0.2)
    routers = [await start_process(*flags) for _ in range(2)]
    pushing = [Pushing("push-0"), Pushing("push-1")]
    workers = [
        *(Publishing(f"zmq-{n}", start_publisher(replay_topic=bool(n))) for n in range(2)),
        *pushing,
    ]
    for worker in workers:
        await routers[0].add(worker.id, **worker.fields)
    prompts = conversations(rng, 12)

    async def traffic(alive):
        for _ in range(25):
            await rng.choice(workers).work(rng.choice(prompts), random.Random(rng.random()), alive)

    for fault in rng.sample(FAULTS * 2, 2 * len(FAULTS)):
        victim = rng.choice(routers)
        await traffic(routers)
        if fault == "restart a worker":
            for worker in rng.sample(workers, 2):
                worker.restart()
        elif fault == "kill a router":
            await victim.kill()
        elif "redis" in fault:
            for router in routers:  # a pushed batch that only Redis has would really be lost
                await until_pushes_applied(router, pushing, routers, prompts)
            redis_server.kill() if fault == "kill redis" else redis_server.client.flushall()
        await traffic([router for router in routers if router.process.poll() is None])
        if fault == "kill a router":
            await victim.start()
        elif fault == "kill redis":
            redis_server.start()
        for worker in pushing:
            await eventually(partial(worker.deliver, random.Random(seed), routers))
        for router in routers:
            await until_exact(router, workers, prompts)
        await eventually(lambda: redis_server.client.hlen("kvrouter:snapshots") == len(workers))
    assert "Traceback" not in "".join(router.log.read_text() for router in routers)


async def until_pushes_applied(router, pushing, routers, prompts):
    for worker in pushing:
        await eventually(partial(worker.deliver, random.Random(0), routers))

    async def check():
        for prompt in prompts:
            found = await router.overlap(prompt)
            assert [found[w.id] for w in pushing] == [w.holds(prompt) for w in pushing]

    await until_passes(check)


async def test_a_lone_router_is_exact_again_after_sigkill(start_process, start_publisher, tmp_path):
    rng = random.Random(3)
    router = await start_process("--state-dir", tmp_path / "state", "--snapshot-seconds", 0.05)
    workers, prompts = (
        [Publishing(f"w{n}", start_publisher()) for n in range(3)],
        conversations(rng, 12),
    )
    for worker in workers:
        await router.add(worker.id, **worker.fields)
    for round in range(4):
        for step in range(60):
            if step == 30:
                await router.kill()
                workers[round % 3].restart()
            await rng.choice(workers).work(rng.choice(prompts), rng, [])
            await asyncio.sleep(0.005)
        await router.start()
        await until_exact(router, workers, prompts)


async def test_after_an_unfillable_gap_nothing_is_too_high_and_new_chains_are_exact(
    start_process, start_publisher
):
    rng, router = random.Random(4), await start_process()
    worker, prompts = Publishing("a", start_publisher()), conversations(rng, 12)
    await router.add("a", **worker.fields)
    publisher = worker.publisher
    for gaps in range(1, 4):
        for prompt in rng.choices(prompts, k=20):
            await router.until_applied("a", publisher.publish(*worker.serve(prompt)))
        for prompt in rng.choices(prompts, k=5):
            worker.serve(prompt)
            publisher.next_seq += 1
        await router.until_applied("a", publisher.publish())
        assert await router.metric("event_gaps_total") == gaps
        assert "events_lost" in await router.problems("a")
        fresh = conversations(rng, 1)
        for prompt in [*rng.choices(prompts, k=10), *fresh]:
            await router.route(prompt, reserve=True)
            await router.until_applied("a", publisher.publish(*worker.serve(prompt)))
            for asked in prompts:
                assert (await router.overlap(asked))["a"] <= worker.holds(asked)
        assert [(await router.overlap(p))["a"] for p in fresh] == [len(p) - 1 for p in fresh]


async def test_a_late_joiner_without_replay_routes_on_the_true_overlap_by_the_second_turn(
    start_process, start_publisher
):
    rng, publisher, worker = random.Random(5), start_publisher(replay=False), Truth("a", 10_000)

    def more(blocks):
        return [rng.randrange(50_000) for _ in range(blocks * BLOCK)]

    system = more(40)
    histories = [system + more(20) for _ in range(10)]
    for history in histories:
        publisher.publish(*worker.serve(history))
    router = await start_process("--prediction-seconds", 0)
    await router.add("a", events=publisher.endpoint)
    await eventually(publisher.subscribed.is_set)
    for history in histories:
        history += more(3)
        await router.route([*history, 0])
        await router.until_applied("a", publisher.publish(*worker.serve(history)))
    await asyncio.sleep(2)  # whatever was predicted has expired
    for history in histories:
        second_turn = [*history, *more(3), 0]
        assert (
            (await router.route(second_turn))["overlap_tokens"]
            >= 0.9 * worker.holds(second_turn)
            > 0
        )
        assert await router.overlap(second_turn) == {"a": 0}


async def test_a_dead_replicas_load_expires(start_process, redis_server):
    doomed, survivor = [await start_process("--redis-url", redis_server.url) for _ in range(2)]
    await doomed.add("a")
    await doomed.route(range(100), reserve=True)
    await survivor.until(survivor.active, 1)
    await doomed.kill()
    await survivor.until(survivor.active, 0)


async def test_a_flooding_worker_starves_neither_another_nor_requests(
    start_process, start_publisher
):
    router = await start_process()
    quiet = Publishing("quiet", start_publisher())
    await router.add("quiet", **quiet.fields)
    # Each event is of another group than the last, so none can be merged and each costs time.
    heavy = batch(
        *({"type": "BlockRemoved", "block_hashes": [n], "group_idx": n % 2} for n in range(2000))
    )
    prompt = list(range(100))
    with flooding(heavy) as endpoint:
        await router.add("flood", events=endpoint)
        await eventually(lambda: router.metric("events_applied_total", worker="flood"))
        await router.until_applied("quiet", quiet.publisher.publish(*quiet.serve(prompt)))
        assert (await router.route(prompt))["worker"] == "quiet"


@contextmanager
def flooding(payload):
    """Keeps a subscriber's queue full until the block ends, so it can never finish the flood."""
    stop = threading.Event()

    def publish():
        seq = 0
        while not stop.is_set():
            with suppress(zmq.Again):
                socket.send_multipart([b"", seq.to_bytes(8, "big"), payload])
                seq += 1

    with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
        socket.linger = 0
        socket.xpub_nodrop = True
        socket.sndtimeo = 100
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        thread = threading.Thread(target=publish)
        thread.start()
        try:
            yield f"tcp://127.0.0.1:{port}"
        finally:
            stop.set()
            thread.join()
