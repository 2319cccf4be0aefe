import pytest

from router.engines.apis import COMPLETIONS
from router.engines.profile import Facts
from router.errors import NotFound, Overloaded
from router.fleet.health import Check
from router.requests.parsed import ParsedRequest
from router.requests.request import Request
from router.requests.states import State
from router.scheduling.memory import MemoryBudget, RequestMemory
from router.scheduling.scheduler import Scheduler
from router.scheduling.tenant import DEFAULT_TENANT, Tenant
from tests.support.bench import Bench


class Proxy(Bench):
    def __init__(self, workers="a", **options):
        super().__init__(workers, **options)
        self.sent, self.refused = {}, {}

    def arrive(self, name, prompt, streams=True, **options):
        """`prompt` is tokens, or a count of fresh ones."""
        tokens = self.fresh(prompt) if isinstance(prompt, int) else prompt
        options = {"wait": self.options.max_wait_seconds} | options
        request = self.request(tokens, streams=streams, **options)

        def on_released(refusal):
            if refusal:
                self.refused[name] = refusal
            else:
                assert name not in self.sent
                self.sent[name] = request.reservation
                self.owners[request.reservation] = request

        request.on_released = on_released
        request.submit(self.now)
        if request.state is State.SENT:
            on_released(None)
        self.settle()
        return request

    @property
    def queue(self):
        return self.scheduler.queue

    def settle(self):
        while self.scheduler.next_wake <= self.now:
            self.scheduler.tick(self.now)

    def finish_all(self):
        for reservation in list(self.owners):
            self.release(reservation)
        self.settle()


def test_requests_are_not_held_while_a_worker_is_free():
    proxy = Proxy("ab")
    for name in "xyz":
        proxy.arrive(name, 20_000)
    assert (list(proxy.sent), proxy.queue.size) == (["x", "y"], 1)


def test_holding_can_be_switched_off():
    proxy = Proxy(hold=False)
    for name in "xyz":
        proxy.arrive(name, 20_000)
    assert list(proxy.sent) == list("xyz")


def test_the_shortest_prefill_goes_first():
    proxy = Proxy()
    for length in (50_000, 40_000, 20_000, 30_000):
        proxy.arrive(length, length)
    for _ in range(3):
        proxy.finish_all()
    assert list(proxy.sent) == [50_000, 20_000, 30_000, 40_000]


def test_a_stream_of_short_requests_does_not_starve_a_long_one():
    proxy = Proxy()
    proxy.arrive("first", 10_000)
    proxy.arrive("long", 50_000)
    for number in range(40):
        proxy.arrive(number, 8000)
        proxy.now += 0.3
        proxy.finish_all()
    assert 5 < list(proxy.sent).index("long") < 38
    assert not proxy.refused


def test_a_request_for_a_free_worker_passes_one_that_waits_for_another():
    proxy = Proxy("ab")
    proxy.arrive("first", 50_000, bound_to="a")
    proxy.arrive("waits", 100, bound_to="a")
    proxy.arrive("passes", 10_000)
    assert list(proxy.sent) == ["first", "passes"]


def test_a_request_waits_for_room_only_behind_another_that_has_not_started():
    proxy = Proxy("")
    proxy.add("a", capacity_tokens=2500)
    for name in "xyz":
        proxy.arrive(name, 1000)
    assert list(proxy.sent) == ["x", "y"]
    for name in "xy":
        proxy.first_token(proxy.sent[name])
    proxy.wait(0.05)
    assert list(proxy.sent) == list("xyz")


def test_a_full_queue_refuses():
    proxy = Proxy(max_held=2)
    for name in "xyz":
        proxy.arrive(name, 20_000)
    with pytest.raises(Overloaded) as refusal:
        proxy.arrive("one more", 20_000)
    assert (refusal.value.code, refusal.value.status) == ("queue_full", 429)
    assert (proxy.queue.size, proxy.queue.totals["refused"]) == (2, 1)


def test_a_wait_is_bounded():
    proxy = Proxy()
    proxy.arrive("stuck", 100_000)
    proxy.arrive("held", 100)
    proxy.wait(599)
    assert not proxy.refused
    proxy.wait(2)
    assert (proxy.refused["held"].code, proxy.queue.size) == ("queue_timeout", 0)


def test_a_withdrawn_request_is_never_sent():
    proxy = Proxy()
    proxy.arrive("first", 20_000)
    left = proxy.arrive("left", 100)
    proxy.arrive("stays", 100)
    for _ in range(2):
        left.finish(proxy.now)
    proxy.finish_all()
    assert (list(proxy.sent), proxy.queue.size) == (["first", "stays"], 0)


def test_held_requests_move_to_a_new_worker():
    proxy = Proxy()
    proxy.arrive("first", 50_000)
    proxy.arrive("held", 1000)
    proxy.add("b")
    proxy.wait(0.05)
    assert proxy.sent["held"].target.worker.id == "b"


def test_held_requests_are_refused_at_once_when_the_last_worker_goes():
    proxy = Proxy()
    for name in "xyz":
        proxy.arrive(name, 20_000)
    proxy.fleet.remove(proxy.fleet.worker("a"))
    proxy.wait(0.05)
    assert (set(proxy.refused), proxy.queue.size) == ({"y", "z"}, 0)


def test_a_pass_started_by_a_delivery_sends_nothing_twice():
    proxy, delivered = Proxy(), []
    proxy.arrive("first", 20_000)
    for name in "xyz":
        request = proxy.request(proxy.fresh(100), wait=60)

        def on_released(refusal, name=name, request=request):
            delivered.append(name)
            request.finish(proxy.now)
            proxy.settle()

        request.on_released = on_released
        request.submit(proxy.now)
        assert request.state is State.HELD
    proxy.finish_all()
    assert delivered == list("xyz")


@pytest.mark.parametrize("name", ["alias", "adapter"])
def test_a_models_aliases_and_adapters_share_its_queue(name):
    proxy = Proxy()
    proxy.fleet.worker("a").facts = Facts(names=["m", "alias"], adapters=["adapter"])
    for number in range(4):
        proxy.arrive(number, 20_000)
    proxy.arrive("short", 100, model=name)
    proxy.finish_all()
    assert list(proxy.sent)[:2] == [0, "short"]


@pytest.mark.parametrize("policy", ["round-robin", "least-loaded", "overlap", "balanced"])
def test_no_request_waits_for_a_busy_worker_beside_an_idle_one(policy):
    proxy = Proxy("abcd", policy=policy)
    proxy.arrive("long", 100_000, bound_to="a")
    for number in range(12):
        proxy.arrive(number, 100)
    assert proxy.queue.size == 0
    assert {proxy.sent[number].target.worker.id for number in range(12)} == set("bcd")


def test_the_overlap_policy_still_waits_for_the_worker_with_its_prefix():
    proxy = Proxy("ab", policy="overlap")
    proxy.store("a", prompt := proxy.fresh(1000))
    proxy.arrive("long", 100_000, bound_to="a")
    proxy.arrive("warm", prompt)
    assert list(proxy.sent) == ["long"]


@pytest.mark.parametrize("streams", [True, False])
def test_a_full_cache_with_a_queue_admits_no_more_streamed_or_not(streams):
    proxy = Proxy("")
    proxy.add("a", capacity_tokens=2500)
    for number in range(2):
        proxy.arrive(number, 1000, streams)
    proxy.read_gauges("a", running=1, waiting=1)
    for number in range(2, 5):
        proxy.arrive(number, 1000, streams)
    proxy.wait(1)
    assert list(proxy.sent) == [0, 1]
    proxy.finish_all()
    assert list(proxy.sent) == [0, 1, 2, 3]


@pytest.mark.parametrize("block_size", [16, 48, 1024])
def test_a_shared_prefix_takes_room_in_a_cache_once(block_size):
    proxy = Proxy("")
    proxy.add("a", capacity_tokens=8000, block_size=block_size)
    document = proxy.fresh(3072)
    for number in range(10):
        proxy.arrive(number, document + proxy.fresh(100), streams=False)
    assert (len(proxy.sent), proxy.target("a").load.distinct_tokens) == (10, 4072)


@pytest.mark.parametrize("bound", [True, False])
@pytest.mark.parametrize("count", [64, 500])
def test_requests_that_wait_for_one_worker_do_not_hide_a_later_one(count, bound):
    proxy = Proxy("ab")
    proxy.arrive("first", 100_000, bound_to="a")
    for number in range(count):
        proxy.arrive(number, 20, **({"bound_to": "a"} if bound else {"exclude": {"b"}}))
    proxy.wait(1)
    proxy.arrive("passes", 1000)
    assert list(proxy.sent) == ["first", "passes"]


def test_a_prediction_stays_until_every_request_that_made_it_has_failed():
    bench = Bench("a")
    prompt = bench.fresh(1000)
    siblings = [bench.reserve(prompt), bench.reserve(prompt)]
    overlaps = []
    for sibling in siblings:
        bench.release(sibling, failed=True)
        overlaps.append(bench.decide(prompt).overlap_tokens)
    assert overlaps == [992, 0]


@pytest.mark.parametrize("finished", [True, False])
def test_a_caller_cannot_report_on_a_proxied_request(finished):
    proxy = Proxy()
    proxy.arrive("proxied", 20_000)
    with pytest.raises(NotFound):
        proxy.ledger.report(proxy.sent["proxied"].id, DEFAULT_TENANT, proxy.now, finished=finished)
    assert proxy.target("a").load.has_queue


def add_live(proxy, id, **fields):
    worker = proxy.add(id, url=f"http://{id}:8000", **fields)
    worker.health.on_check(Check.PASSED, "", proxy.now)
    return worker


@pytest.mark.parametrize("only_b", [{"exclude": {"a"}}, {"bound_to": "b"}])
def test_a_request_waits_for_a_warming_worker_if_no_other_can_serve_it(only_b):
    proxy = Proxy("a")
    warming = add_live(proxy, "b")
    warming.warming = True
    proxy.arrive("x", 100, **only_b)
    proxy.arrive("y", 100)
    assert list(proxy.sent) == ["y"]
    warming.warming = False
    proxy.wait(1)
    assert proxy.sent["x"].target.worker is warming


def test_without_holding_a_paused_engine_keeps_the_request_itself():
    proxy = Proxy("", hold=False)
    add_live(proxy, "a").health.note_paused(True)
    proxy.arrive("x", 100)
    assert list(proxy.sent) == ["x"]


def test_a_walk_that_changes_nothing_is_not_repeated_at_once():
    proxy = Proxy([], admission=False)
    for number in range(100):
        proxy.add(id := f"w{number}", capacity_tokens=1000)
        proxy.reserve(proxy.fresh(900), on=id)
    for number in range(100):
        proxy.request(proxy.fresh(500), wait=600, bound_to=f"w{number}").submit(proxy.now)
    for _ in range(10):
        proxy.scheduler.tick(proxy.now)
    assert proxy.queue.size == 100 and proxy.scheduler.next_wake > proxy.now


def test_held_requests_give_their_memory_to_a_more_urgent_reservation():
    proxy, budget = Proxy(), MemoryBudget(1 << 20)
    proxy.scheduler = proxy.parts.scheduler = Scheduler(
        proxy.chooser, proxy.history, proxy.options, budget
    )
    proxy.arrive("running", 20_000)
    question = proxy.question(proxy.fresh(20_000), tenant=Tenant("batch", priority=1))
    for _ in range(10):
        memory = RequestMemory(budget)
        memory.reserve(100_000)
        parsed = ParsedRequest(COMPLETIONS, question)
        Request(proxy.parts, parsed, proxy.now, max_wait_seconds=9, memory=memory).submit(proxy.now)
    assert proxy.reserve(proxy.fresh(10), expires=True)
    assert 0 < proxy.queue.size < 10


@pytest.mark.parametrize("is_evicted", [False, True])
def test_a_session_that_loses_its_blocks_while_it_is_held_counts_as_lost(is_evicted):
    proxy = Proxy()
    blocks = proxy.store("a", session := proxy.fresh(2000))
    proxy.arrive("running", 20_000)
    proxy.arrive("turn", session + proxy.fresh(16))
    if is_evicted:
        proxy.evict("a", blocks)
    proxy.finish_all()
    assert "turn" in proxy.sent
    assert (proxy.fleet.model("m").traffic.session_lost_at == proxy.now) == is_evicted
