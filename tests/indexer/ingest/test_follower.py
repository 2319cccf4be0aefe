"""A follower against a publisher on real ZeroMQ."""

import asyncio
import socket
import time
from contextlib import ExitStack

import pytest

from indexer.blocks.index import Index
from indexer.blocks.rank import EngineTraits
from indexer.ingest import follower as follower_module
from indexer.ingest import replay
from indexer.ingest.follower import Follower, Source
from indexer.ingest.stream import WorkerStreams
from indexer.ingest.subscriber import BadEndpoint, new_context
from tests.indexer.rig import Rig, text, until
from tests.support.events import batch, removed, removed_prompt, stored_prompt
from tests.support.publisher import Publisher
from tests.support.router import free_port

A, B, C = text(1, 64), text(2, 64), text(3, 64)
MAX_BYTES = 1 << 20


class Followed(Rig):
    def __init__(self, follower, index):
        super().__init__(index, follower.stream)
        self.follower, self.faults = follower, follower.stream.faults

    def holds(self):
        return [tokens for tokens in (A, B, C) if self.cached(tokens)]

    async def reach(self, seq):
        await until(lambda: self.stream.last_seq == seq and not self.follower.catching_up)

    async def tick_until(self, condition):
        def ticked():
            self.follower.tick(time.monotonic())
            return condition()

        await until(ticked)


class Bench(ExitStack):
    def __init__(self):
        super().__init__()
        self.context, self.index = new_context(), Index()
        self.callback(self.context.destroy, 0)

    def publisher(self, **options):
        return self.enter_context(Publisher(**options))

    def listen(self, source, snapshot=None):
        streams = WorkerStreams(self.index, EngineTraits(), 64)
        if snapshot:
            Rig(self.index, streams.get(0)).load(snapshot)
        follower = Follower(self.context, source, streams, MAX_BYTES)
        self.callback(follower.close)
        return Followed(follower, self.index)

    async def follow(self, publisher, snapshot=None):
        publisher.subscribed.clear()
        followed = self.listen(Source(publisher.endpoint, publisher.replay_endpoint, 0), snapshot)
        await until(lambda: publisher.subscribed.is_set() and not followed.follower.catching_up)
        return followed

    async def warm(self, **options):
        """A publisher whose batch 0 stored A, and its follower."""
        publisher = self.publisher(**options)
        followed = await self.follow(publisher)
        await followed.reach(publisher.publish(stored_prompt(A)))
        return publisher, followed


@pytest.fixture
async def bench(monkeypatch):
    monkeypatch.setattr(follower_module, "QUIET_SECONDS", 0.02)
    with Bench() as bench:
        yield bench


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(replay, "STALL_SECONDS", 0.7)


@pytest.mark.parametrize("topic", [b"", b"kv@10.0.0.1@model"])
async def test_it_connects_whatever_the_topic(bench, topic):
    _, followed = await bench.warm(topic=topic, replay=False)
    assert (followed.holds(), followed.faults) == ([A], {})
    assert followed.follower.subscriber.connected


async def test_it_binds_for_a_publisher_that_connects_and_ignores_port_probes(bench):
    port = free_port()
    followed = bench.listen(Source(f"bind:tcp://127.0.0.1:{port}"))
    publisher = bench.publisher(connect_to=f"tcp://127.0.0.1:{port}", replay=False)
    await until(publisher.subscribed.is_set)
    await followed.reach(publisher.publish(stored_prompt(A)))
    with socket.create_connection(("127.0.0.1", port)) as probe:
        probe.shutdown(socket.SHUT_WR)
        while probe.recv(100):
            pass
    await followed.reach(publisher.publish(stored_prompt(B)))
    assert followed.holds() == [A, B]
    assert followed.follower.subscriber.connected
    publisher.restart()
    await until(lambda: not followed.holds())


async def test_an_endpoint_that_cannot_work_is_named(bench):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for endpoint in ["nonsense", f"bind:tcp://127.0.0.1:{taken.getsockname()[1]}"]:
            with pytest.raises(BadEndpoint, match=endpoint.removeprefix("bind:")):
                bench.listen(Source(endpoint))


async def test_a_batch_names_its_rank_unless_the_source_does(bench):
    publisher = bench.publisher(rank=3)
    publisher.publish(stored_prompt(A))
    follower = bench.listen(Source(publisher.endpoint, publisher.replay_endpoint)).follower
    first = follower.stream
    await until(lambda: not follower.catching_up)
    assert (first.last_seq, Rig(bench.index, follower.stream).cached(A)) == (None, 64)
    assert (await bench.follow(publisher)).holds() == [A]


async def test_garbage_is_counted_and_passed_over(bench):
    publisher, followed = await bench.warm()
    publisher.send_frames([b"one frame"])
    publisher.send_frames([b"", b"short", batch()])
    await followed.reach(publisher.publish(stored_prompt(B)))
    assert (followed.holds(), followed.rank.skipped) == ([A, B], {"malformed_batch": 2})


@pytest.mark.parametrize("replayed", [False, True])
async def test_a_numbered_batch_that_cannot_be_read_is_a_gap(bench, replayed):
    publisher, followed = await bench.warm()
    publisher.publish_payload(batch(*removed_prompt(A))[:-4], drop=replayed)
    await followed.reach(publisher.publish(stored_prompt(B)))
    assert (followed.holds(), followed.rank.skipped) == ([B], {"malformed_batch": 1})
    assert followed.stream.lost[1] == "batch 1 could not be read"


@pytest.mark.parametrize("replay_topic", [True, False])
async def test_a_gap_is_replayed_in_order_while_live_batches_wait(bench, replay_topic):
    publisher, followed = await bench.warm(replay_topic=replay_topic)
    publisher.replay_delay = 0.02
    publisher.publish(stored_prompt(B), drop=True)
    publisher.publish(*removed_prompt(B))
    await until(lambda: len(publisher.replay_requests) == 2)
    await followed.reach(publisher.publish(stored_prompt(C)))
    assert (followed.holds(), followed.stream.lost) == ([A, C], None)
    await followed.reach(publisher.publish(*removed_prompt(C)))
    assert followed.holds() == [A]


async def test_a_late_joiner_replays_from_the_start(bench):
    publisher = bench.publisher()
    publisher.publish(stored_prompt(A[:16]))
    followed = await bench.follow(publisher)
    await followed.reach(publisher.publish(stored_prompt(A, start=1)))
    assert followed.cached(A) == 64


async def test_a_first_batch_lost_to_a_slow_join_is_fetched(bench):
    publisher = bench.publisher()
    followed = await bench.follow(publisher)
    publisher.publish(stored_prompt(A[:16]), drop=True)
    await followed.reach(publisher.publish(stored_prompt(A, start=1)))
    assert followed.cached(A) == 64


async def test_a_live_batch_that_a_replay_has_brought_is_applied_once(bench):
    publisher, followed = await bench.warm()
    seq = publisher.publish(stored_prompt(B), drop=True)
    await followed.tick_until(lambda: followed.stream.last_seq == seq)
    publisher.send_late(seq)
    await followed.reach(publisher.publish(*removed_prompt(B)))
    assert (followed.holds(), followed.faults["restart"]) == ([A], 0)


@pytest.mark.parametrize("fault", ["no replay", "starts late", "silent"])
async def test_a_gap_that_cannot_be_filled_drops_what_may_be_gone(bench, impatient, fault):
    publisher, followed = await bench.warm(replay=fault != "no replay")
    publisher.publish(*removed_prompt(A), drop=True)
    if fault == "starts late":
        publisher.forget()
    publisher.stall_after = 0 if fault == "silent" else None
    await followed.reach(publisher.publish(stored_prompt(B)))
    assert followed.holds() == [B]
    assert followed.stream.lost[1] == "batches 1 to 1 never arrived"
    assert bool(followed.follower.replay_error) == (fault == "silent")


@pytest.mark.parametrize(
    "fault", [("stall_after", 3), ("replay_skips", {2}), ("replay_skips", {1})]
)
async def test_a_replay_that_stalls_or_drops_is_taken_up_again(bench, impatient, fault):
    publisher, followed = await bench.warm()
    setattr(publisher, *fault)
    publisher.publish(stored_prompt(B), drop=True)
    publisher.publish(stored_prompt(C), drop=True)
    await followed.reach(publisher.publish(*removed_prompt(B)))
    assert (followed.holds(), followed.stream.lost) == ([A, C], None)


async def test_a_lost_last_batch_is_noticed(bench):
    publisher, followed = await bench.warm()
    publisher.publish(stored_prompt(B), *removed_prompt(A), drop=True)
    await followed.tick_until(lambda: followed.holds() == [B])
    assert followed.stream.lost is None


async def test_asking_a_quiet_engine_changes_nothing(bench):
    publisher, followed = await bench.warm()
    await followed.tick_until(lambda: len(publisher.replay_requests) > 4)
    assert (followed.holds(), followed.stream.batches, followed.faults["restart"]) == ([A], 1, 0)


async def test_in_a_large_fleet_a_quiet_engine_is_asked_soon_and_then_seldom(bench):
    publisher, followed = await bench.warm()
    for _ in range(4000):
        bench.index.add_rank()
    for _ in range(2):
        asked = len(publisher.replay_requests)
        seq = publisher.publish(drop=True)
        await followed.tick_until(lambda seq=seq: followed.stream.last_seq == seq)
        for _ in range(20):
            await asyncio.sleep(0.01)
            followed.follower.tick(time.monotonic() + 10)
        assert len(publisher.replay_requests) == asked + 1
        await followed.reach(publisher.publish())


@pytest.mark.parametrize("seq", [0, 1])
async def test_a_live_number_that_does_not_rise_is_a_restart(bench, seq):
    publisher, followed = await bench.warm(replay=False)
    publisher.publish()
    publisher.publish_payload(batch(stored_prompt(B)), seq)
    await until(lambda: followed.holds() == [B])
    assert followed.faults == {"restart": 1}


@pytest.mark.parametrize("has_replay", [True, False])
async def test_a_silent_restart_is_noticed(bench, has_replay):
    publisher, followed = await bench.warm(replay=has_replay)
    publisher.restart()
    await until(lambda: not followed.holds() and publisher.subscribed.is_set())
    publisher.publish(stored_prompt(B))
    await until(lambda: followed.holds() == [B])


@pytest.mark.parametrize("buffer", [10, 3, 2])
async def test_a_restart_whose_numbers_have_passed_the_old_ones_is_noticed(bench, buffer):
    publisher, followed = await bench.warm(buffer=buffer)
    publisher.restart(start=False)
    for events in ([stored_prompt(B)], [], [], [stored_prompt(C)]):
        publisher.publish(*events)
    publisher.start()
    await followed.reach(3)
    assert followed.holds() == ([B, C] if buffer == 10 else [C])


async def test_the_old_processs_queued_batches_do_not_outlive_a_restart(bench):
    publisher, followed = await bench.warm(replay=False)
    # The loop stands still, so the batch, the break and the new handshake are all found at once.
    publisher.publish(stored_prompt(B))
    time.sleep(0.05)
    publisher.restart()
    time.sleep(0.4)
    await until(lambda: followed.faults["gap"])
    assert followed.holds() == []


@pytest.mark.parametrize(("has_replay", "held"), [(True, [A, C]), (False, [C])])
async def test_a_broken_connection_costs_the_index_only_without_replay(bench, has_replay, held):
    publisher, followed = await bench.warm(replay=has_replay)
    publisher.stop()
    await until(lambda: not followed.follower.subscriber.connected)
    publisher.start()
    await until(lambda: publisher.subscribed.is_set() and followed.follower.subscriber.connected)
    await followed.reach(publisher.publish(stored_prompt(C)))
    assert followed.holds() == held


@pytest.mark.parametrize(("restarted", "held"), [(False, [A, B, C]), (True, [B, C])])
async def test_a_snapshot_is_caught_up_or_found_out(bench, restarted, held):
    publisher, first = await bench.warm()
    snapshot = first.saved()
    first.follower.close()
    if restarted:
        publisher.restart()
    publisher.publish(stored_prompt(B))
    publisher.publish(stored_prompt(C))
    assert (await bench.follow(publisher, snapshot)).holds() == held


@pytest.mark.parametrize("has_replay", [True, False])
async def test_an_oversized_message_is_a_gap_and_not_the_end(bench, impatient, has_replay):
    publisher, followed = await bench.warm(replay=has_replay)
    publisher.publish(*removed_prompt(A), "x" * MAX_BYTES)
    await until(lambda: followed.stream.lost and publisher.subscribed.is_set())
    await followed.reach(publisher.publish(stored_prompt(B)))
    assert followed.holds() == [B]


async def test_a_flood_leaves_turns_for_other_workers_and_other_tasks(bench):
    (loud, flooded), (quiet, other) = await bench.warm(), await bench.warm()
    payload = batch(*(removed([n], "GPU" if n % 2 else "CPU") for n in range(100)))
    for _ in range(500):
        last = loud.publish_payload(payload)
    seq = quiet.publish(stored_prompt(B))
    turns = 0
    while other.stream.last_seq != seq or turns < 10:
        turns += 1
        await asyncio.sleep(0)
    assert flooded.stream.last_seq < last
    await flooded.reach(last)
    assert flooded.stream.lost is None
