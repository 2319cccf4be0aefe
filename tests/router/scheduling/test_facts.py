"""Only what has been seen makes a request wait."""

import pytest

from router.engines.profile import Facts
from router.errors import Overloaded
from router.requests.faults import Fault
from router.scheduling.reservation import Reservation
from router.scheduling.tenant import Tenant
from tests.router.scheduling.test_admission import COLD, Agents
from tests.router.scheduling.test_scheduler import Proxy

LONG = 20_000  # The router guesses 0.9 s for its prefill.


def queued(streams=True):
    """A worker that has one long prefill running, and has shown that another waits."""
    proxy = Proxy()
    proxy.read_gauges("a")
    proxy.prompts = [proxy.fresh(LONG) for _ in range(2)]
    for name, prompt in zip("xy", proxy.prompts, strict=True):
        proxy.arrive(name, prompt, streams)
    proxy.read_gauges("a", running=1, waiting=1)
    return proxy


@pytest.mark.parametrize("has_gauges", [True, False])
def test_prefills_whose_end_cannot_be_seen_hold_nobody(has_gauges):
    proxy = Proxy()
    for number in range(30):
        proxy.arrive(number, LONG, streams=False)
        if has_gauges:
            proxy.read_gauges("a", running=number + 1)
    assert proxy.queue.totals["held"] == 0


@pytest.mark.parametrize("streams", [True, False])
def test_a_request_waits_once_the_engine_shows_a_queue(streams):
    proxy = queued(streams)
    proxy.arrive("z", 100)
    assert list(proxy.sent) == ["x", "y"]


def test_a_prompts_last_block_event_ends_its_unstreamed_prefill():
    proxy = queued(streams=False)
    proxy.arrive("z", 100)
    proxy.store("a", proxy.prompts[0])
    proxy.store("a", proxy.prompts[1][: LONG // 2])
    proxy.settle()
    assert "z" not in proxy.sent
    proxy.store("a", proxy.prompts[1])
    proxy.settle()
    assert "z" in proxy.sent


def test_an_engine_that_begins_all_it_gets_is_soon_sent_everything():
    proxy = Proxy()
    proxy.read_gauges("a")
    for number in range(40):
        proxy.arrive(number, LONG)
    for _ in range(4):
        proxy.read_gauges("a", running=len(proxy.sent))
        proxy.wait(1)
    assert len(proxy.sent) == 40


def test_a_burst_on_an_idle_worker_leaves_room_for_an_urgent_request():
    proxy, batch = Proxy(), Tenant("batch", priority=1)
    proxy.read_gauges("a")
    for number in range(40):
        proxy.arrive(number, LONG, tenant=batch)
    proxy.arrive("urgent", LONG)
    proxy.finish_all()
    assert list(proxy.sent).index("urgent") == 5


def test_nothing_waits_for_a_worker_that_is_seen_to_be_idle():
    proxy = queued()
    proxy.arrive("z", 100)
    proxy.read_gauges("a")
    proxy.wait(0.05)
    assert "z" in proxy.sent


def test_nothing_waits_behind_a_queue_of_other_callers():
    proxy = queued()
    proxy.read_gauges("a", running=1, waiting=9)
    proxy.arrive("z", 100)
    assert "z" in proxy.sent


def test_plain_questions_hold_nobody_and_are_charged_up_to_the_context_length():
    proxy, asker = queued(), Tenant("asker")
    proxy.fleet.worker("a").facts = Facts(max_model_len=LONG)
    proxy.finish_all()
    fitting = proxy.decide(proxy.fresh(LONG)).seconds
    for _ in range(12):
        proxy.ask(proxy.fresh(5 * LONG), tenant=asker)
    proxy.arrive("z", 100)
    assert "z" in proxy.sent
    assert proxy.scheduler.accounts.usage(asker).prefill_seconds == pytest.approx(12 * fitting)


def test_an_idle_engine_clears_the_backlog_that_questions_guessed():
    proxy = Proxy()
    for _ in range(12):
        proxy.ask(proxy.fresh(LONG))
    proxy.read_gauges("a")
    assert proxy.is_idle()


@pytest.mark.parametrize("running", [0, 1, None], ids=["idle", "busy", "no gauges"])
def test_a_reservation_that_is_never_sent_stops_holding_others(running):
    proxy = Proxy()
    proxy.first_token(earlier := proxy.reserve(proxy.fresh(10), expires=True))
    proxy.release(earlier)
    proxy.arrive("real", 100)
    proxy.first_token(proxy.sent["real"])
    proxy.reserve(proxy.fresh(60_000), expires=True)
    proxy.arrive("z", 100)
    assert "z" not in proxy.sent
    for _ in range(2 if running is not None else 10):
        proxy.now += 1
        if running is not None:
            proxy.read_gauges("a", running=running)
        proxy.wait(0)
    assert "z" in proxy.sent


def test_reservations_that_the_engine_lacks_take_no_room_in_its_cache():
    fleet = Agents()
    fleet.store("a", cached := fleet.fresh(90_000))
    fleet.reserve(cached, expires=True)
    fleet.arrive("cold", 3 * COLD)
    fleet.run(1)
    assert not fleet.sent
    fleet.read_gauges("a")
    fleet.run(0.1)
    assert list(fleet.sent) == ["cold"]


def test_sessions_that_keep_their_blocks_do_not_switch_the_admission_rule_on():
    proxy = Proxy("")
    proxy.add("a", capacity_tokens=100_000)
    proxy.store("a", session := proxy.fresh(60_000))
    for turn in range(20):
        proxy.arrive(turn, session)
        proxy.first_token(proxy.sent[turn])
    proxy.arrive("cold", COLD)
    assert "cold" in proxy.sent


def test_a_request_whose_client_left_keeps_its_place_when_it_is_sent_again():
    proxy = queued()
    left = proxy.arrive("left", prompt := proxy.fresh(LONG))
    proxy.now += 0.1
    proxy.arrive("later", LONG)
    left.finish(proxy.now)
    proxy.now += 0.1
    proxy.arrive("again", prompt)
    proxy.finish_all()
    assert list(proxy.sent) == ["x", "y", "again"]
    assert (proxy.queue.totals["abandoned"], proxy.queue.totals["resumed"]) == (1, 1)


def test_a_request_keeps_its_tenants_slot_between_attempts():
    proxy, tenant = Proxy(), Tenant("one", max_requests=1)
    first = proxy.arrive("first", 100, tenant=tenant)
    first.on_failure(first.decision.target.worker, "it answered 503", Fault.BUSY, proxy.now)
    with pytest.raises(Overloaded, match="'one' may have 1"):
        proxy.arrive("second", 100, tenant=tenant)
    first.submit(proxy.now)
    first.finish(proxy.now)
    proxy.arrive("third", 100, tenant=tenant)
    assert "third" in proxy.sent


def test_max_requests_leaves_out_other_replicas_requests():
    proxy = Proxy(max_requests=1)
    theirs = Reservation(
        id="other-1", target=proxy.target("a"), tokens=9, seconds=0, sent_at=0, is_watched=False
    )
    proxy.ledger.enter(theirs, proxy.now)
    proxy.arrive("ours", 100)
    with pytest.raises(Overloaded, match="1 requests are in flight"):
        proxy.arrive("one too many", 100)
