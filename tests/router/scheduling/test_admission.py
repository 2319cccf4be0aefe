from types import SimpleNamespace

import pytest

from indexer.kernel.packed import pack_tokens
from indexer.keys.prompt import Prompt
from router.engines.apis import COMPLETIONS
from router.engines.profile import Facts
from router.fleet.spec import WorkerSpec
from router.requests.parsed import ParsedRequest
from router.requests.request import Request
from router.requests.states import State
from router.scheduling.decision import Question
from router.scheduling.policy.context import ExtraPrompts
from router.scheduling.pressure import pressures
from tests.router.scheduling.test_scheduler import Proxy

CAPACITY = 100_000
COLD = 10_000  # Its prefill takes 0.4 s.


class Agents(Proxy):
    """A fleet that has seen a session return and lose its blocks, so the rule is on."""

    def __init__(self, workers="a", capacity_tokens=CAPACITY, **options):
        super().__init__("", **options)
        for id in workers:
            self.add(id, capacity_tokens=capacity_tokens)
        self.session = self.fresh(50_000)
        for turn in range(20):
            self.arrive(turn, self.session)
            self.finish_all()
        self.wait(10)  # No event confirms the session's blocks, so its next turn finds them gone.
        self.arrive("lost", self.session)
        self.finish_all()
        self.sent.clear()

    def decode(self, tokens, on="a"):
        """Put a request in flight that is past its prefill, and teaches no speed."""
        reservation = self.reserve(self.fresh(tokens), on=on)
        reservation.guessed_seconds = 0.0
        self.first_token(reservation)
        return reservation

    def run(self, seconds):
        for _ in range(round(seconds / 0.1)):
            self.wait(0.1)

    @property
    def pressure(self):
        return pressures(self.fleet, self.scheduler, self.now)[0]


@pytest.mark.parametrize("streams", [True, False])
def test_a_cold_request_waits_for_room_in_half_of_the_cache(streams):
    fleet = Agents()
    running = fleet.decode(45_000)
    fleet.arrive("cold", COLD, streams)
    assert not fleet.sent
    fleet.release(running)
    fleet.settle()
    assert list(fleet.sent) == ["cold"]


def test_warm_and_short_requests_pass_a_backed_up_worker_and_the_queue():
    fleet = Agents()
    fleet.store("a", fleet.session)
    for name in ("first", "cold"):
        fleet.arrive(name, 30_000)
    fleet.arrive("warm", fleet.session + fleet.fresh(COLD))
    fleet.arrive("short", 1000)
    assert list(fleet.sent) == ["first", "warm", "short"]


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_batch_is_cold_whatever_its_first_prompt(is_cached):
    fleet = Agents()
    fleet.store("a", fleet.session)
    fleet.decode(60_000)
    fleet.arrive("batch", fleet.session if is_cached else 100, batch=ExtraPrompts(40, 40_000))
    fleet.run(1)
    assert not fleet.sent


def test_a_request_in_the_cpu_tier_is_warm():
    fleet = Agents()
    fleet.decode(60_000)
    fleet.store("a", prompt := fleet.fresh(COLD), medium="CPU")
    fleet.arrive("offloaded", prompt)
    assert list(fleet.sent) == ["offloaded"]


def test_a_session_known_only_by_its_text_is_warm():
    fleet = Agents()
    text = fleet.fresh(30_000)
    states = []
    for turn in (text, text + fleet.fresh(500)):
        question = Question("m", Prompt(pack_tokens(turn), exact=False))
        parsed = ParsedRequest(COMPLETIONS, question, streams=True)
        request = Request(fleet.parts, parsed, fleet.now, max_wait_seconds=60)
        request.submit(fleet.now)
        states.append(request.state)
        fleet.decode(60_000)
        fleet.wait(20)
    assert states == [State.SENT] * 2


@pytest.mark.parametrize(("replicas", "sent"), [(1, 9), (3, 3)])
def test_a_full_worker_gives_cold_requests_a_third_of_its_time(replicas, sent):
    fleet = Agents()
    fleet.decode(55_000)
    fleet.ledger.peers = SimpleNamespace(
        count=replicas - 1, opened=lambda _: None, closed=lambda *_: None
    )
    for number in range(20):
        fleet.arrive(number, COLD, streams=False)
    fleet.run(11.9)
    assert len(fleet.sent) == sent


def test_the_head_goes_to_the_worker_with_room():
    fleet = Agents("ab")
    fleet.store("a", start := fleet.fresh(4000))
    fleet.decode(48_000, on="a")
    fleet.arrive("cold", start + fleet.fresh(COLD))
    assert fleet.sent["cold"].target.worker.id == "b"


def test_each_data_parallel_rank_has_a_cache_of_its_own():
    fleet = Agents()
    fleet.decode(60_000)
    fleet.fleet.worker("a").target(1)
    fleet.arrive("cold", COLD)
    assert fleet.sent["cold"].target.rank == 1


def test_a_request_bound_to_a_full_worker_does_not_block_the_others():
    fleet = Agents("ab")
    fleet.decode(60_000, on="a")
    fleet.arrive("bound", COLD, bound_to="a")
    fleet.arrive("free", 2 * COLD)
    assert list(fleet.sent) == ["free"]


def test_a_request_that_fits_only_a_full_worker_does_not_block_shorter_ones():
    fleet = Agents("ab")
    for id, length in (("a", 128_000), ("b", 32_000)):
        fleet.fleet.worker(id).facts = Facts(max_model_len=length)
    fleet.decode(60_000, on="a")
    fleet.arrive("long", COLD, output_tokens=64_000)
    fleet.arrive("short", 2 * COLD)
    assert list(fleet.sent) == ["short"]


def add_canary(fleet, *aliases):
    canary = fleet.fleet.add(WorkerSpec(id="b", model="next", capacity_tokens=CAPACITY))
    canary.facts = Facts(names=["next", *aliases])


@pytest.mark.parametrize("admission", [True, False])
def test_a_held_request_goes_to_another_base_model_with_the_same_alias(admission):
    fleet = Agents(admission=admission)
    fleet.fleet.worker("a").facts = Facts(names=["m", "production"])
    fleet.arrive("running", 60_000, model="production")
    fleet.arrive("held", COLD, model="production")
    assert list(fleet.sent) == ["running"]
    add_canary(fleet, "production")
    fleet.run(0.2)
    assert fleet.sent["held"].target.worker.id == "b"


def test_a_request_is_still_served_when_its_model_has_become_an_alias():
    fleet = Agents()
    running = fleet.decode(60_000)
    fleet.arrive("held", COLD)
    add_canary(fleet, "m")
    renamed = fleet.fleet.model("next").traffic
    renamed.returns.are_common = True
    renamed.crowded_at = renamed.session_lost_at = fleet.now
    fleet.fleet.remove(running.target.worker)
    fleet.run(0.2)
    assert fleet.sent["held"].target.worker.id == "b"


def test_a_prefill_worker_keeps_room_for_the_sessions_that_are_decoding():
    fleet = Agents()
    running = fleet.decode(60_000)
    fleet.fleet.worker("a").spec = fleet.fleet.worker("a").spec.model_copy(
        update={"role": "decode"}
    )
    fleet.add("p", role="prefill", capacity_tokens=CAPACITY)
    fleet.arrive("cold", COLD)
    assert not fleet.sent
    fleet.release(running)
    fleet.settle()
    assert fleet.sent["cold"].lease.target.worker.id == "p"


def test_siblings_follow_the_first_of_them_at_once():
    fleet = Agents()
    fleet.decode(55_000)
    shared = fleet.fresh(COLD)
    fleet.arrive("first", shared + fleet.fresh(100))
    fleet.arrive("stranger", COLD + 150)
    fleet.arrive("sibling", shared + fleet.fresh(200))
    fleet.run(1.5)
    assert list(fleet.sent) == ["first", "sibling"]


def test_a_capacity_that_is_not_stated_is_learnt_from_evictions():
    fleet = Agents(capacity_tokens=None)
    fleet.decode(45_000)
    fleet.arrive("unlimited", COLD, streams=False)
    assert (list(fleet.sent), fleet.pressure.unsized_workers) == (["unlimited"], 1)
    fleet.store("a", fleet.fresh(CAPACITY))
    fleet.evict("a", fleet.store("a", fleet.fresh(16)))
    fleet.run(1)
    fleet.arrive("cold", COLD)
    assert ("cold" in fleet.sent, fleet.pressure.unsized_workers) == (False, 0)


def test_a_warm_request_does_not_queue_in_a_worker_that_is_evicting_its_own_requests():
    fleet = Agents()
    fleet.store("a", fleet.session)
    fleet.evict("a", fleet.store("a", fleet.fresh(16)))
    queued = fleet.reserve(fleet.fresh(90_000))
    fleet.arrive("warm", fleet.session)
    assert not fleet.sent
    fleet.release(queued)
    fleet.settle()
    assert list(fleet.sent) == ["warm"]


def test_a_refused_request_that_comes_back_keeps_its_place():
    fleet = Agents(max_wait_seconds=5)
    fleet.arrive("stuck", 100_000)
    fleet.arrive("large", large := fleet.fresh(2 * COLD))
    fleet.run(4)
    fleet.arrive("later", COLD)
    fleet.run(2)
    assert fleet.refused["large"].code == "queue_timeout"
    fleet.arrive("again", large)
    assert fleet.pressure.longest_wait_seconds == pytest.approx(6)
    fleet.finish_all()
    assert list(fleet.sent) == ["stuck", "again"]


def test_the_rule_is_off_for_traffic_that_does_not_return():
    fleet = Agents()
    for number in range(30):
        fleet.arrive(number, 50_000)
        fleet.finish_all()
    fleet.decode(60_000)
    fleet.arrive("cold", COLD)
    assert ("cold" in fleet.sent, fleet.pressure.is_admission_on) == (True, False)


def test_the_rule_sleeps_until_the_caches_are_crowded():
    fleet = Agents(capacity_tokens=10 * CAPACITY)
    fleet.arrive("quiet", COLD)
    assert not fleet.pressure.is_admission_on
    for name in "wxyz":
        fleet.arrive(name, CAPACITY)
    assert not fleet.pressure.is_admission_on
    fleet.arrive("past half", CAPACITY)
    assert fleet.pressure.is_admission_on


def test_the_rule_can_be_switched_off():
    fleet = Agents(admission=False)
    fleet.decode(60_000)
    fleet.arrive("cold", COLD)
    assert list(fleet.sent) == ["cold"]


def test_pressure_counts_what_is_in_flight_and_what_waits():
    fleet = Agents()
    fleet.decode(45_000)
    assert (fleet.pressure.is_oversubscribed, fleet.pressure.saturation) == (False, 0.9)
    for name in "xyz":
        fleet.arrive(name, COLD)
    pressure = fleet.pressure
    assert (pressure.is_oversubscribed, pressure.cold_requests) == (True, 3)
    assert pressure.saturation == 1.5
