import random

import pytest

from tests.support.bench import Bench


def serve(bench, id, tokens, prefill_seconds, step_seconds, *, sign="token", out=101):
    """`sign` is how the prefill's end shows: a first token, a report, an event, or none."""
    reservation = bench.reserve(tokens, on=id, streams=sign == "token", expires=sign == "report")
    bench.now += prefill_seconds
    if sign == "event":
        bench.store(id, tokens)
    elif sign:
        bench.first_token(reservation)
    bench.now += (out - 1) * step_seconds
    bench.release(reservation, output_tokens=out)


def prefill_ratio(bench):
    costs = bench.costs(bench.fresh(4000))
    return costs["b"]["prefill"] / costs["a"]["prefill"]


@pytest.mark.parametrize(
    "how",
    [{}, {"sign": "report"}, {"sign": "event"}, {"sign": None, "out": 1}],
    ids=["stream", "reservation", "block event", "reply of one token"],
)
def test_a_slow_prefill_is_learnt(how):
    bench = Bench("ab")
    assert prefill_ratio(bench) == 1
    for _ in range(30):
        serve(bench, "a", bench.fresh(4000), 0.2, 0.01, **how)
        serve(bench, "b", bench.fresh(4000), 0.8, 0.01, **how)
    assert 3 < prefill_ratio(bench) < 5
    assert [bench.send(bench.fresh(4000)) for _ in range(20)].count("a") >= 14


@pytest.mark.parametrize("sign", ["token", "event"])
def test_a_slow_decode_is_learnt(sign):
    bench = Bench("ab")
    for _ in range(30):
        serve(bench, "a", bench.fresh(100), 0.02, 0.04, sign=sign)
        serve(bench, "b", bench.fresh(100), 0.02, 0.01, sign=sign)
    assert {bench.ask(bench.fresh(100)) for _ in range(10)} == {"b"}


def test_a_worker_that_serves_only_short_tails_is_not_taken_for_slow():
    bench = Bench("ab")
    for _ in range(100):
        serve(bench, "a", bench.fresh(4000), 0.03 + 4000 * 30e-6, 0.01)
        for _ in range(3):
            serve(bench, "b", bench.fresh(100), 0.03 + 100 * 30e-6, 0.01)
    assert prefill_ratio(bench) == 1


def test_instant_reports_do_not_make_equal_workers_differ():
    bench, rng = Bench("ab"), random.Random(1)
    for _ in range(50):
        serve(bench, "a", bench.fresh(4000), rng.uniform(0.0002, 0.001), 0, sign="report")
        serve(bench, "b", bench.fresh(4000), rng.uniform(0.001, 0.003), 0, sign="report")
    assert prefill_ratio(bench) == 1


def test_a_worker_that_was_slow_is_tried_again_within_a_minute():
    bench = Bench("ab")
    for _ in range(30):
        serve(bench, "a", bench.fresh(4000), 0.2, 0.01)
        serve(bench, "b", bench.fresh(4000), 2.0, 0.01)
    assert bench.ask(bench.fresh(4000)) == "a"
    for _ in range(60):
        bench.wait(1)
    assert bench.ask(bench.fresh(4000)) == "b"


def expected_prefill(bench):
    return bench.costs(bench.fresh(4000))["a"]["prefill"]


@pytest.mark.parametrize("out", [4, 12, 150])
def test_a_replys_total_time_teaches_no_prefill_speed(out):
    bench = Bench("a")
    guess = expected_prefill(bench)
    for _ in range(30):
        serve(bench, "a", bench.fresh(100), 0.004, 0.05, sign=None, out=out)
    assert expected_prefill(bench) == guess


@pytest.mark.parametrize("has_traffic", [True, False])
def test_one_slow_first_reply_is_forgotten_within_a_minute(has_traffic):
    bench = Bench("a")
    guess, began = expected_prefill(bench), bench.now + 15
    serve(bench, "a", bench.fresh(4000), 15, 0)
    assert expected_prefill(bench) > 50 * guess
    while bench.now < began + 60:
        if has_traffic:
            serve(bench, "a", bench.fresh(4000), guess, 0)
        bench.wait(1)
    assert expected_prefill(bench) < 1.5 * guess


def test_the_engines_own_figures_teach_where_the_router_times_nothing():
    bench = Bench("a")
    for second in range(20):
        totals = {"prefill_seconds": 0.6 * second, "prefill_tokens": 4000 * second}
        bench.read_gauges("a", requests=second, **totals)
        bench.wait(1)
    assert expected_prefill(bench) == pytest.approx(0.6, rel=0.1)
