"""A Redis that fills up, evicts some keys or fails over heals by itself, or the loss is named."""

import asyncio
import re
from contextlib import suppress

import pytest
import redis

from router.state.replicas import replica, retention
from tests.support.events import batch, cleared, removed_prompt, stored_prompt
from tests.support.redis_server import RedisServer
from tests.support.router import eventually, free_port

A = {"id": "a", "model": "m"}
PROMPT = list(range(70_000, 70_100))
OTHER = list(range(500, 600))


@pytest.fixture
def start_replica(start_router, redis_server, monkeypatch):
    monkeypatch.setattr(replica, "_BEAT_SECONDS", 0.1)
    monkeypatch.setattr(replica, "_AUDIT_SECONDS", 0.1)
    monkeypatch.setattr(retention, "_AFTER_SAVE_SECONDS", 0)
    defaults = {"redis_url": redis_server.url, "snapshot_seconds": 600}
    return lambda *workers, **settings: start_router(*workers, **defaults | settings)


class Relay:
    """An address in front of a Redis."""

    def __init__(self, server):
        self.server, self.url = server, None
        self.garbles = None
        """A word that is spoilt the next time that it passes."""
        self.slows_clock = False
        """Whether the next answer to TIME is late."""

    async def forward(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                if self.garbles and self.garbles in data:
                    data, self.garbles = data.replace(self.garbles, self.garbles[::-1], 1), None
                if self.slows_clock and re.match(rb"\*2\r\n\$10\r\n\d{10}\r\n", data):
                    await asyncio.sleep(0.2)
                    self.slows_clock = False
                writer.write(data)
        writer.close()


@pytest.fixture
def start_relay(redis_server, cleanup):
    async def start():
        relay = Relay(redis_server)
        address = await asyncio.start_server(relay.forward, "127.0.0.1", 0)
        cleanup.callback(address.close)
        relay.url = f"redis://127.0.0.1:{address.sockets[0].getsockname()[1]}"
        return relay

    return start


def logged(server):
    return sum(map(server.client.xlen, server.client.keys("*:events:*")))


def evict(server, *patterns):
    server.client.delete(*(key for pattern in patterns for key in server.client.keys(pattern)))


def leave_room(server, size):
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] + size)


async def until_overlap(router, tokens, expected):
    await router.until(lambda: router.overlap(tokens), {"a": expected})


async def test_what_a_snapshot_covers_is_trimmed_and_still_restored(start_replica, redis_server):
    first = await start_replica(A, snapshot_seconds=0.05)
    for rank, prompt in enumerate([PROMPT, OTHER]):
        await first.push("a", stored_prompt(prompt), rank=rank)
    await eventually(lambda: not logged(redis_server))
    await first.stop()
    second = await start_replica(A)
    assert [await second.overlap(prompt) for prompt in (PROMPT, OTHER)] == [{"a": 96}] * 2
    assert await second.problems("a") == {}


@pytest.mark.parametrize("pushed_to", ["the leader", "another"])
async def test_pushes_that_fill_redis_make_room_and_none_is_lost(
    start_replica, redis_server, pushed_to
):
    leader = await start_replica(A)
    await eventually(lambda: redis_server.client.exists("kvrouter:leader"))
    router = leader if pushed_to == "the leader" else await start_replica(A)
    await router.push("a", stored_prompt(PROMPT))
    leave_room(redis_server, 1 << 20)
    large = batch(stored_prompt(range(64_000)), cleared(), rank=1)
    while (reply := await router.post("/v1/workers/a/events", large)).status == 200:
        pass
    assert (reply.status, "Redis is full" in reply.message) == (503, True)

    async def push_large():
        return (await router.post("/v1/workers/a/events", large)).status == 200

    await eventually(push_large)
    await eventually(lambda: redis_server.client.hlen("kvrouter:snapshots") == 2)
    await until_overlap(await start_replica(A), PROMPT, 96)


async def test_a_redis_filled_by_others_is_named_and_workers_can_still_be_changed(
    start_replica, redis_server
):
    first = await start_replica(A, {"id": "b", "model": "m"})
    second = await start_replica(A, {"id": "b", "model": "m"})
    redis_server.client.config_set("maxmemory", 1)
    await first.until(lambda: first.metric("router_problem", code="redis_full"), 1)
    assert await first.metric("router_problem", code="redis_down") == 0
    await first.ok("PUT", "/v1/workers/a", {"draining": True})
    await first.ok("DELETE", "/v1/workers/b")
    await second.until_state("a", "draining")
    evict(redis_server, "*:leader")
    await eventually(lambda: redis_server.client.exists("kvrouter:leader"))
    redis_server.client.config_set("maxmemory", 0)
    await first.push("a", stored_prompt(PROMPT))


@pytest.mark.parametrize(
    "lost",
    [["records"], ["records:version"], ["snapshot:*"], ["snapshots"], ["events", "ranks:*"]],
    ids=str,
)
async def test_keys_that_redis_loses_are_written_back(start_replica, redis_server, lost):
    async def stop_unsaved(router):
        redis_server.client.execute_command("ACL", "SETUSER", "default", "-eval")
        await router.stop()
        redis_server.client.execute_command("ACL", "SETUSER", "default", "+eval")

    first = await start_replica()
    await first.add("a")
    await first.push("a", stored_prompt(PROMPT))
    evict(redis_server, "*:leader")  # a new leader saves at once
    await eventually(lambda: not logged(redis_server))
    evict(redis_server, *(f"kvrouter:{name}" for name in lost))
    if lost != ["records:version"]:  # only a write needs it
        await eventually(lambda: redis_server.client.keys(f"kvrouter:{lost[0]}"))
    await stop_unsaved(first)
    second = await start_replica()
    assert (await second.overlap(PROMPT), await second.problems("a")) == ({"a": 96}, {})


async def test_a_log_is_read_although_its_head_is_lost(start_replica, redis_server):
    redis_server.client.set("kvrouter:leader", "nobody")  # so nothing is saved
    first = await start_replica(A)
    await first.push("a", stored_prompt(PROMPT))
    await first.stop()
    evict(redis_server, "*:events", "*:ranks:*")
    assert await (await start_replica(A)).overlap(PROMPT) == {"a": 96}


async def test_a_rank_whose_last_batch_is_gone_says_so_although_another_rank_is_whole(
    start_replica, redis_server
):
    first = await start_replica(A, snapshot_seconds=0.05)
    for rank, prompt in enumerate([PROMPT, OTHER]):
        await first.push("a", stored_prompt(prompt), rank=rank)
    await eventually(lambda: not logged(redis_server))
    await first.stop()
    evict(redis_server, "*:snapshot:*-0")
    second = await start_replica(A)
    assert (await second.overlap(PROMPT), await second.overlap(OTHER)) == ({"a": 0}, {"a": 96})
    assert "Rank 0" in (await second.problems("a"))["events_lost"]


@pytest.fixture
async def unaware_pair(start_replica, redis_server, start_relay):
    """Two replicas that neither poll nor hear each other until `reunite` is called."""

    def allow(*commands):
        redis_server.client.execute_command("ACL", "SETUSER", "default", *commands)

    relay = await start_relay()
    pair = [await start_replica(A), await start_replica(A, redis_url=relay.url)]
    pair[1].relay = relay
    await pair[0].push("a", stored_prompt(OTHER))
    await until_overlap(pair[1], OTHER, 96)
    allow("-publish", "-hgetall")  # A poll reads the logs' heads with HGETALL.
    return *pair, lambda: allow("+publish", "+hgetall")


async def test_a_push_whose_parent_left_redis_unread_is_reported_by_all(unaware_pair, redis_server):
    first, second, reunite = unaware_pair
    await first.push("a", stored_prompt(PROMPT[:32]))
    redis_server.client.flushall()
    await second.push("a", stored_prompt(PROMPT, start=2))
    reunite()
    for router in (first, second):
        await until_overlap(router, PROMPT, 32)
        assert "parent" in await router.until_problem("a", "events_lost")


async def test_a_replica_learns_of_a_missed_removal_although_the_first_warning_is_lost(
    unaware_pair, redis_server
):
    first, second, reunite = unaware_pair
    second.relay.garbles = b"Overlooked"
    await first.push("a", *removed_prompt(OTHER))
    redis_server.client.flushall()
    await second.push("a", stored_prompt(PROMPT))
    reunite()
    await until_overlap(second, OTHER, 0)
    await until_overlap(second, PROMPT, 96)
    assert second.relay.garbles is None


@pytest.mark.parametrize(
    ("lost_message", "slows_clock"), [(None, False), (b"Overlooked", False), (None, True)]
)
async def test_replicas_that_each_missed_the_others_push_claim_nothing_removed(
    unaware_pair, redis_server, lost_message, slows_clock
):
    first, second, reunite = unaware_pair
    second.relay.garbles, second.relay.slows_clock = lost_message, slows_clock
    await eventually(lambda: not second.relay.slows_clock)
    await first.push("a", *removed_prompt(OTHER))
    redis_server.client.flushall()
    await second.push("a", stored_prompt(PROMPT))
    redis_server.client.flushall()
    await first.push("a")
    reunite()
    for router in (first, second):
        await router.until_problem("a", "events_lost")
        await until_overlap(router, OTHER, 0)


async def test_after_a_failover_the_new_primary_is_dialled(
    start_replica, start_relay, redis_server, tmp_path, cleanup
):
    relay, successor = await start_relay(), RedisServer(tmp_path)
    cleanup.callback(successor.kill)
    first, second = [await start_replica(redis_url=relay.url) for _ in range(2)]
    await first.add("a")
    await first.push("a", stored_prompt(PROMPT[:32]))
    await until_overlap(second, PROMPT, 32)

    redis_server.client.replicaof("127.0.0.1", free_port())
    with pytest.raises(redis.ReadOnlyError):
        redis_server.client.set("key", "")
    await first.until(lambda: first.metric("router_problem", code="redis_down"), 1)
    relay.server = successor
    await eventually(lambda: second.push("a", stored_prompt(PROMPT, start=2)))
    await until_overlap(first, PROMPT, 96)
    await first.route(PROMPT, reserve=True)
    await second.until(second.active, 1)
    await first.until(lambda: first.metric("router_problem", code="redis_down"), 0)
    await eventually(lambda: successor.client.exists("kvrouter:leader", "kvrouter:records") == 2)


@pytest.mark.parametrize("configured", [False, True])
async def test_a_model_changed_and_changed_back_starts_empty(start_replica, configured):
    workers = [A] if configured else []
    first, second = [await start_replica(*workers, snapshot_seconds=0.05) for _ in range(2)]
    if not configured:
        await first.add("a")
    await first.push("a", stored_prompt(PROMPT))
    await until_overlap(second, PROMPT, 96)
    for change in ({"model": "other"}, {"model": "m"}, {"draining": False}):
        await first.ok("PUT", "/v1/workers/a", change)
    await first.push("a", stored_prompt(OTHER))
    await first.ok("PUT", "/v1/workers/a", {"model": "m"})
    for router in (first, second, await start_replica(*workers)):
        await until_overlap(router, OTHER, 96)
        assert await router.overlap(PROMPT) == {"a": 0}


async def test_a_replica_that_has_not_read_the_registry_knows_no_model_to_be_unknown(
    start_replica, redis_server
):
    question = {"model": "other", "token_ids": PROMPT}
    redis_server.kill()
    router = await start_replica(A)
    reply = await router.post("/v1/route", question)
    assert (reply.status, "registered workers" in reply.message) == (503, True)
    redis_server.start()

    async def status():
        return (await router.post("/v1/route", question)).status

    await router.until(status, 404)
