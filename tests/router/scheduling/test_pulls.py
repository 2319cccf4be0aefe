"""Who pulls from whom, what a pull may cost, and when a draining worker can be stopped."""

import pytest

from indexer import Batch, Removed, Stored
from indexer.kernel import pack_hashes, pack_tokens
from router.engines.usage import Usage
from router.fleet.load.sessions import RECENT_SECONDS
from router.scheduling.gate import session_tokens
from router.scheduling.handover import handover_of
from router.scheduling.policy.sources import MOST_PULLS_A_SOURCE
from router.scheduling.pressure import tier_tokens_needed
from router.telemetry.problems import problems_of
from tests.support.bench import Bench


class PeerBench(Bench):
    def __init__(self, **groups):
        super().__init__("")
        for id, group in (groups or {"a": "g", "b": "g"}).items():
            self.add(id, peer=group and {"group": group, "host": id, "port": 6000})

    def publish(self, id, *events):
        stream = self.target(id).stream
        stream.apply(Batch(list(events)), stream.next_seq, self.now)

    def drain(self, id):
        worker = self.fleet.worker(id)
        worker.spec = worker.spec.model_copy(update={"draining": True})

    def session_on(self, id, length=1600):
        """The next turn of a session that the worker has served and offloaded."""
        tokens = self.fresh(length)
        self.release(self.reserve(tokens, on=id))
        self.store(id, tokens)
        self.store(id, tokens, "CPU")
        return tokens + self.fresh(10)

    def decide(self, tokens, **options):
        return super().decide(tokens, may_pull=True, **options)

    def begin(self, tokens):
        return self.owners[self.reserve(tokens, may_pull=True)]

    def turn(self, tokens, cached=None, seconds=0.0):
        request = self.begin(tokens)
        self.now += seconds
        request.on_reply()
        request.on_first_token(self.now)
        cached = request.decision.overlap_tokens if cached is None else cached
        request.on_end(self.now, Usage(len(tokens), cached, 2))
        return request.decision

    def handover(self, id):
        return handover_of(self.fleet, self.fleet.worker(id), self.now)

    def failures(self, id):
        return self.fleet.worker(id).peering.failures


@pytest.fixture
def bench():
    return PeerBench()


def drained_sessions(bench, count, length=1600):
    sessions = [bench.session_on("a", length) for _ in range(count)]
    bench.drain("a")
    return sessions


def test_a_session_stays_on_an_idle_worker_and_leaves_a_busy_one(bench):
    turn = bench.session_on("a", 32_000)
    assert (bench.decide(turn).target.worker.id, bench.decide(turn).pull) == ("a", None)
    bench.reserve(bench.fresh(30_000), on="a")
    moved = bench.decide(turn)
    assert (moved.target.worker.id, moved.reason, moved.overlap_tokens) == ("b", "peer_hit", 32_000)
    assert Bench.decide(bench, turn).target.worker.id == "a"  # Recomputing would not be worth it.


@pytest.mark.parametrize("groups", [("old", "new"), ("g", None), (None, "g")])
def test_workers_pull_only_within_their_group(groups):
    bench = PeerBench(a=groups[0], b=groups[1])
    (turn,) = drained_sessions(bench, 1)
    assert (bench.decide(turn).pull, bench.decide(turn).overlap_tokens) == (None, 0)
    assert bench.handover("a").can_stop


def test_only_what_is_in_the_sources_cpu_tier_is_predicted(bench):
    tokens = bench.fresh(1601)
    bench.store("a", tokens)
    bench.drain("a")
    assert bench.decide(tokens).pull is None
    bench.store("a", tokens[:800], "CPU")
    bench.store("b", tokens[:160])
    decision = bench.decide(tokens)
    assert (decision.overlap_tokens, decision.pull.tokens) == (800, 640)


def test_each_transfer_has_a_name_of_its_own(bench):
    decision = bench.decide(drained_sessions(bench, 1)[0])
    first, second = (decision.transfer_params()["remote_kv_source"] for _ in range(2))
    assert first.pop("kv_request_id") != second.pop("kv_request_id")
    assert first == {"remote_host": "a", "remote_port": 6000}


def test_a_source_serves_only_so_many_pulls_at_once(bench):
    *turns, last = drained_sessions(bench, MOST_PULLS_A_SOURCE + 1)
    requests = [bench.begin(turn) for turn in turns]
    assert all(request.decision.pull for request in requests)
    assert bench.decide(last).pull is None
    requests[0].finish(bench.now)
    assert bench.decide(last).pull


def test_questions_that_are_never_sent_hold_a_source_only_briefly(bench):
    *turns, last = drained_sessions(bench, MOST_PULLS_A_SOURCE + 1)
    for turn in turns:
        bench.ask(turn)
    assert bench.decide(last).pull is None
    bench.wait(2)
    assert bench.decide(last).pull
    bench.wait(70)
    assert not (bench.failures("b") or bench.fleet.worker("a").peering.serving)


def test_a_pair_whose_pulls_miss_is_avoided_for_longer_each_time(bench):
    turns = drained_sessions(bench, 5)
    for turn, seconds in zip(turns, (30, 60), strict=False):
        assert bench.turn(turn, cached=0).pull
        bench.wait(seconds - 1)
        assert bench.decide(turns[-1]).pull is None
        assert "pulls_failing" in dict(problems_of(bench.fleet.worker("b"), bench.now))
        bench.wait(2)
    assert bench.turn(turns[2]).pull
    bench.turn(turns[3], cached=0)
    bench.wait(31)
    assert bench.decide(turns[-1]).pull
    assert bench.failures("b") == {"missed": 3}


def test_another_source_stands_in_for_an_avoided_one():
    bench = PeerBench(a="g", b="g", c="g")
    first, second = drained_sessions(bench, 2)
    bench.drain("c")
    bench.turn(first, cached=0)
    bench.store("c", second[:800], "CPU")
    assert bench.decide(second).pull.source.worker.id == "c"


def test_a_stuck_pull_is_noticed_before_it_ends_and_counted_once(bench):
    stuck, other = drained_sessions(bench, 2)
    request = bench.begin(stuck)
    bench.read_gauges("b", waiting=1)
    bench.wait(6)
    assert bench.decide(other).pull is None
    request.on_reply()
    request.on_end(bench.now, Usage(len(stuck), 0, 1))
    assert bench.failures("b") == {"slow": 1}


def test_a_wait_in_the_pullers_own_queue_is_no_slow_pull(bench):
    request = bench.begin(drained_sessions(bench, 1)[0])
    bench.read_gauges("b", running=8, waiting=5)
    bench.wait(10)
    request.on_reply()
    request.on_first_token(bench.now)
    assert not bench.failures("b")


def test_a_long_step_of_the_puller_is_no_slow_pull(bench):
    bench.begin(drained_sessions(bench, 1)[0])
    other = bench.reserve(bench.fresh(100), on="b")
    bench.read_gauges("b", running=1, waiting=1)
    bench.wait(10)
    bench.first_token(other)
    bench.read_gauges("b", running=2)
    bench.wait(10)
    assert not bench.failures("b")


def test_a_pulled_session_can_be_pulled_again_though_its_offload_came_first():
    bench = PeerBench(a="g", b="g")
    tokens, names = bench.fresh(65), pack_hashes(range(9000, 9004))
    bench.store("a", bench.fresh(16))
    bench.publish("a", Stored(names, medium="CPU"), Removed(names[-8:], medium="CPU"))
    bench.publish("a", Stored(names, None, pack_tokens(tokens[:64]), 16, dense=True))
    bench.drain("a")
    assert bench.decide(tokens).pull.tokens == 48


def test_a_network_slower_than_the_gpu_is_learnt_and_tried_again_within_a_minute(bench):
    first, second = drained_sessions(bench, 2, 32_000)
    assert bench.turn(first, seconds=4).pull
    assert bench.decide(second).pull is None
    assert not bench.failures("b")
    bench.wait(60)
    assert bench.decide(second).pull


def test_short_pulls_on_a_slow_engine_do_not_end_pulling(bench):
    *turns, last = drained_sessions(bench, 6, 160)
    assert all(bench.turn(turn, seconds=2).pull for turn in turns)
    assert bench.decide(last).pull


def test_a_drained_worker_can_stop_once_its_sessions_have_moved_or_ended(bench):
    again = bench.session_on("a")
    bench.release(bench.reserve(again, on="a"))  # A second turn is no second session.
    moving, _ = drained_sessions(bench, 2)
    assert bench.handover("a") == (4810, 3, RECENT_SECONDS, False)
    for turn in (again, moving):
        bench.turn(turn)
        bench.store("b", turn)
    bench.wait(100)
    assert bench.handover("a") == (1600, 1, RECENT_SECONDS - 100, False)
    bench.wait(RECENT_SECONDS - 100)
    assert bench.handover("a") == (0, 0, 0, True)


def test_a_worker_cannot_stop_under_a_request_or_a_pull(bench):
    (turn,) = drained_sessions(bench, 1)
    bench.wait(RECENT_SECONDS)
    request = bench.begin(turn)
    assert not bench.handover("a").can_stop
    request.finish(bench.now)
    assert bench.handover("a").can_stop
    bench.reserve(turn, on="b")
    bench.drain("b")
    assert not bench.handover("b").can_stop


def test_admission_budgets_a_cpu_tier_that_announces_its_evictions():
    bench = Bench("")
    for id, medium in (("a", "CPU"), ("b", "cpu")):
        bench.add(id, capacity_tokens=1600)
        bench.store(id, bench.fresh(16))
        bench.store(id, bench.fresh(4800), medium)
    assert [session_tokens(bench.target(id)) for id in "ab"] == [4800, 1600]


def test_the_tier_that_is_advised_holds_each_recent_session_once():
    bench = Bench("ab")
    sessions = [bench.fresh(1024) for _ in range(4)]
    for tokens in [*sessions, *(tokens + bench.fresh(1024) for tokens in sessions)]:
        request = bench.request(tokens, wait=60)
        request.submit(bench.now)
        request.finish(bench.now)
    model = bench.fleet.model("m")
    assert tier_tokens_needed(model, bench.now) == 1.25 * 4 * 2048 / 2
    assert tier_tokens_needed(model, bench.now + RECENT_SECONDS) == 0
