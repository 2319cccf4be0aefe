import random

import pytest

from router.errors import NotFound, Overloaded
from router.scheduling.tenant import DEFAULT_TENANT
from tests.support.bench import Bench


def backlog(bench, id="a"):
    return bench.target(id).load.backlog.seconds(bench.now)


def split_bench():
    bench = Bench("")
    bench.add("p", role="prefill")
    bench.add("d", role="decode")
    return bench


def active(bench):
    return {id: worker.active_requests for id, worker in bench.fleet.workers.items()}


def test_a_plain_question_adds_only_its_uncached_prefill_which_drains():
    bench = Bench("a")
    prompt = bench.fresh(8000)
    whole = bench.decide(prompt).seconds
    bench.store("a", prompt[:4000])
    bench.ask(prompt)
    assert 0.4 * whole < backlog(bench) < 0.6 * whole
    assert active(bench) == {"a": 0}
    assert bench.decide(prompt).overlap_tokens == 4000
    bench.wait(whole)
    assert bench.is_idle()


def test_a_cached_question_adds_nothing():
    bench = Bench("a")
    prompt = bench.fresh(8000)
    bench.store("a", prompt)
    for _ in range(2000):
        bench.scheduler.note_question(DEFAULT_TENANT, bench.decide(prompt), bench.now)
    assert bench.is_idle()


@pytest.mark.parametrize("has_reported", [True, False])
def test_a_first_token_ends_the_prefill_but_not_the_request(has_reported):
    bench = Bench("a")
    if has_reported:
        bench.first_token(earlier := bench.reserve(bench.fresh(10), expires=True))
        bench.release(earlier)
    first, second = (bench.reserve(bench.fresh(8000), expires=True) for _ in range(2))
    for _ in range(2):
        bench.ledger.report(first.id, DEFAULT_TENANT, bench.now, finished=False)
    assert backlog(bench) == pytest.approx(second.seconds)
    assert active(bench) == {"a": 2}
    bench.ledger.report(first.id, DEFAULT_TENANT, bench.now, finished=True)
    assert backlog(bench) == pytest.approx(second.seconds)
    assert active(bench) == {"a": 1}


def test_a_reservation_expires_and_is_then_unknown():
    bench = Bench("a", reservation_seconds=10)
    reservation = bench.reserve(bench.fresh(100), expires=True)
    bench.wait(9)
    assert active(bench) == {"a": 1}
    bench.wait(2)
    assert bench.is_idle()
    assert bench.history.fallbacks["reservation_expired"] == 1
    with pytest.raises(NotFound):
        bench.ledger.report(reservation.id, DEFAULT_TENANT, bench.now, finished=True)


def test_reservations_are_bounded():
    bench = Bench("a", max_requests=2)
    first, _ = (bench.reserve(bench.fresh(100)) for _ in range(2))
    with pytest.raises(Overloaded, match="max_requests"):
        bench.reserve(bench.fresh(100))
    bench.release(first)
    bench.reserve(bench.fresh(100))
    assert active(bench) == {"a": 2}


def test_a_prediction_that_no_event_confirms_lapses():
    bench = Bench("a")
    prompt = bench.fresh(1000)
    bench.release(bench.reserve(prompt))
    assert bench.decide(prompt).overlap_tokens == 992
    bench.wait(10)
    assert bench.decide(prompt).overlap_tokens == 0


def test_a_failed_request_predicts_nothing():
    bench = Bench("a")
    prompt = bench.fresh(1000)
    bench.release(bench.reserve(prompt), failed=True)
    assert bench.decide(prompt).overlap_tokens == 0


@pytest.mark.parametrize("make", [Bench, split_bench])
def test_load_returns_to_zero_however_requests_end(make):
    bench, rng, reservations = make(), random.Random(1), []
    for _ in range(1000):
        tokens = bench.fresh(rng.choice([5, 200, 2000]))
        flags = {"streams": rng.random() < 0.5, "expires": rng.random() < 0.5}
        reservations.append(bench.reserve(tokens, **flags))
        bench.wait(rng.choice([0, 0, 0.01, 2]))
        one = rng.choice(reservations)
        if rng.random() < 0.5:
            bench.first_token(rng.choice([one, one.lease or one]))
        else:
            tokens = rng.choice([None, 1, 300])
            bench.release(one, output_tokens=tokens, failed=rng.random() < 0.3)
    for reservation in reservations:
        bench.release(reservation)
    assert bench.is_idle()


def test_a_plain_split_question_loads_only_the_prefill_worker():
    bench = split_bench()
    bench.ask(bench.fresh(8000))
    assert backlog(bench, "p") > 0.2
    assert backlog(bench, "d") == 0


def test_a_lease_lasts_until_the_decoder_has_pulled():
    bench = split_bench()
    reservation = bench.reserve(bench.fresh(8000))
    bench.first_token(reservation.lease)
    assert active(bench) == {"p": 1, "d": 1}
    assert backlog(bench, "p") == 0
    bench.first_token(reservation)
    assert active(bench) == {"p": 0, "d": 1}
    bench.release(reservation)
    assert bench.is_idle()


def test_a_lease_that_is_never_pulled_times_out_from_the_end_of_its_prefill():
    bench = split_bench()
    reservation = bench.reserve(bench.fresh(8000))
    bench.wait(100)
    bench.first_token(reservation.lease)
    bench.wait(29)
    assert active(bench) == {"p": 1, "d": 1}
    bench.wait(2)
    assert active(bench) == {"p": 0, "d": 1}
    bench.release(reservation)
    assert bench.is_idle()


def test_the_lease_of_a_caller_that_reports_nothing_times_out():
    bench = split_bench()
    bench.reserve(bench.fresh(8000), expires=True)
    bench.wait(35)
    assert active(bench) == {"p": 0, "d": 1}


def test_a_decoder_failure_keeps_what_the_prefill_worker_computed():
    bench = split_bench()
    prompt = bench.fresh(1000)
    reservation = bench.reserve(prompt)
    bench.first_token(reservation.lease)
    bench.release(reservation, failed=True)
    decision = bench.decide(prompt)
    assert (decision.prefill.overlap_tokens, decision.overlap_tokens) == (992, 0)
