import random

import pytest

from tests.support.bench import Bench


def serve(bench, id, tokens, prefill_seconds, step_seconds, *, watched=True, streams=True, out=101):
    reservation = bench.reserve(tokens, on=id, watched=watched)
    bench.now += prefill_seconds
    if streams:
        bench.scheduler.first_token(reservation, bench.now)
    bench.now += (out - 1) * step_seconds
    bench.scheduler.release(reservation, bench.now, output_tokens=out)


def prefill_ratio(bench):
    costs = bench.costs(bench.fresh(4000))
    return costs["b"]["prefill"] / costs["a"]["prefill"]


@pytest.mark.parametrize(
    "how",
    [{}, {"watched": False}, {"watched": False, "streams": False, "out": 2}],
    ids=["stream", "reservation", "whole reply"],
)
def test_a_slow_prefill_is_learnt(how):
    bench = Bench("ab")
    assert prefill_ratio(bench) == 1
    for _ in range(30):
        serve(bench, "a", bench.fresh(4000), 0.2, 0.01, **how)
        serve(bench, "b", bench.fresh(4000), 0.8, 0.01, **how)
    assert 3 < prefill_ratio(bench) < 5
    assert [bench.send(bench.fresh(4000)) for _ in range(20)].count("a") >= 14


@pytest.mark.parametrize("streams", [True, False])
def test_a_slow_decode_is_learnt(streams):
    bench = Bench("ab")
    for _ in range(30):
        serve(bench, "a", bench.fresh(100), 0.02, 0.04, watched=streams, streams=streams)
        serve(bench, "b", bench.fresh(100), 0.02, 0.01, watched=streams, streams=streams)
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
        serve(bench, "a", bench.fresh(4000), rng.uniform(0.0002, 0.001), 0, watched=False)
        serve(bench, "b", bench.fresh(4000), rng.uniform(0.001, 0.003), 0, watched=False)
    assert prefill_ratio(bench) == 1


def test_a_worker_that_was_slow_is_tried_again():
    bench = Bench("ab")
    for _ in range(30):
        serve(bench, "a", bench.fresh(4000), 0.2, 0.01)
        serve(bench, "b", bench.fresh(4000), 2.0, 0.01)
    assert bench.ask(bench.fresh(4000)) == "a"
    for _ in range(900):
        bench.wait(1)
    assert bench.ask(bench.fresh(4000)) == "b"
