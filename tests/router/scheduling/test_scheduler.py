import pytest

from router.core.errors import Overloaded, RouterError
from tests.support.bench import Bench


class Proxy(Bench):
    def __init__(self, workers="a", **options):
        super().__init__(workers, **options)
        self.sent, self.refused = {}, {}

    def arrive(self, name, length, **options):
        def deliver(result):
            if isinstance(result, RouterError):
                self.refused[name] = result
            else:
                assert name not in self.sent
                self.sent[name] = self.ledger.reserve(result, self.now, watched=True, expires=False)

        question = self.question(self.fresh(length), **options)
        decision = self.chooser.decide(question, self.now)
        if self.queue.lets_through(decision, self.now):
            return deliver(decision)
        ticket = self.queue.hold(question, decision, self.now, deliver)
        self.queue.reconsider(self.now)
        return ticket

    def finish_all(self):
        for reservation in list(self.ledger.open.values()):
            self.ledger.close(reservation, self.now)
        self.queue.reconsider(self.now)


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
        proxy.wait(0.3)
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
        proxy.ledger.first_token(proxy.sent[name], proxy.now)
    proxy.queue.reconsider(proxy.now)
    assert list(proxy.sent) == list("xyz")


def test_a_full_queue_refuses():
    proxy = Proxy(max_held=2)
    for name in "xyz":
        proxy.arrive(name, 20_000)
    with pytest.raises(Overloaded) as refusal:
        proxy.arrive("one more", 20_000)
    assert (refusal.value.code, refusal.value.status) == ("queue_full", 429)
    assert (proxy.queue.size, proxy.queue.refused_total) == (2, 1)


def test_a_wait_is_bounded():
    proxy = Proxy()
    proxy.arrive("stuck", 100_000)
    proxy.arrive("held", 100)
    proxy.wait(59)
    assert not proxy.refused
    proxy.wait(2)
    assert (proxy.refused["held"].code, proxy.queue.size) == ("queue_timeout", 0)


def test_a_withdrawn_request_is_never_sent():
    proxy = Proxy()
    proxy.arrive("first", 20_000)
    ticket = proxy.arrive("left", 100)
    proxy.arrive("stays", 100)
    for _ in range(2):
        proxy.queue.withdraw(ticket)
    proxy.finish_all()
    assert (list(proxy.sent), proxy.queue.size) == (["first", "stays"], 0)


def test_held_requests_move_to_a_new_worker():
    proxy = Proxy()
    proxy.arrive("first", 50_000)
    proxy.arrive("held", 1000)
    proxy.add("b")
    proxy.queue.reconsider(proxy.now)
    assert proxy.sent["held"].target.worker.id == "b"


def test_held_requests_are_refused_at_once_when_the_last_worker_goes():
    proxy = Proxy()
    for name in "xyz":
        proxy.arrive(name, 20_000)
    proxy.fleet.remove(proxy.fleet.worker("a"))
    proxy.queue.reconsider(proxy.now)
    assert (set(proxy.refused), proxy.queue.size) == ({"y", "z"}, 0)


def test_a_pass_started_by_a_delivery_sends_nothing_twice():
    proxy, delivered = Proxy(), []
    proxy.arrive("first", 20_000)
    for name in "xyz":
        question = proxy.question(proxy.fresh(100))

        def deliver(result, name=name):
            delivered.append(name)
            proxy.queue.reconsider(proxy.now)

        proxy.queue.hold(question, proxy.chooser.decide(question, proxy.now), proxy.now, deliver)
    proxy.finish_all()
    assert delivered == list("xyz")
