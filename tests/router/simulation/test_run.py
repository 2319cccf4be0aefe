import pytest

from router.simulation.engine import HARDWARE
from router.simulation.run import POLICY_NAMES, Simulation
from router.simulation.workload import OpenLoop, arrivals_of, pooled_hit_rate
from router.telemetry.trace import TraceRequest
from tests.router.simulation.traces import chats, one_system_prompt

H100 = HARDWARE["8b"]


def run(policy, requests, rate, hardware=(H100,) * 4, **options):
    return Simulation(policy, hardware, **options).play(OpenLoop(arrivals_of(requests, rate)))


def test_a_lone_request_takes_what_the_step_formula_says():
    result = run("balanced", [TraceRequest(0, 10_000, 3, [])], None)
    prefill = 2 * 6e-3 + 27e-6 * 10_000 + 1.2e-9 * 10_000**2 / 2  # in two chunks
    assert result.ttft_mean_s == pytest.approx(prefill)
    assert result.tpot_mean_s == pytest.approx(6e-3 + 27e-6 + 47e-9 * 10_001.5)


def test_a_prefill_stalls_the_requests_that_are_decoding():
    decoder, intruder = TraceRequest(0, 100, 101, []), TraceRequest(100, 8000, 1, [])
    alone = run("balanced", [decoder], None, [H100])
    beside = run("balanced", [decoder, intruder], None, [H100])
    assert 100 * (beside.tpot_mean_s - alone.tpot_mean_s) == pytest.approx(0.254, abs=0.002)


@pytest.mark.parametrize(("cache_blocks", "hit_blocks"), [(100, 4), (8, 3), (5, 0)])
def test_a_cache_evicts_its_oldest_leaves_first(cache_blocks, hit_blocks):
    prompts = [[1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 3, 4]]
    requests = [TraceRequest(5000 * at, 2100, 1, ids) for at, ids in enumerate(prompts)]
    result = run("balanced", requests, None, [H100._replace(cache_tokens=512 * cache_blocks)])
    assert result.hit_rate == 512 * hit_blocks / 6300


def test_equal_ids_after_different_ones_are_no_hit():
    requests = [TraceRequest(0, 1100, 1, [1, 2]), TraceRequest(5000, 1100, 1, [3, 2])]
    assert pooled_hit_rate(arrivals_of(requests, None), 10**6) == 0


def test_a_request_larger_than_the_cache_is_still_served():
    small = H100._replace(cache_tokens=1024)
    assert sum(run("balanced", chats(20), 5, [small]).served) == 20


def test_the_rate_rescales_the_trace():
    assert arrivals_of(chats(200), 10)[-1].at == pytest.approx(20)
    at_once = [TraceRequest(7, 100, 1, [])] * 3
    assert [arrival.at for arrival in arrivals_of(at_once, 2)] == [0, 0.5, 1]


@pytest.mark.parametrize("policy", POLICY_NAMES)
def test_every_policy_serves_every_request(policy):
    result = run(policy, chats(100), 10)
    assert (sum(result.served), len(result.sorted_ttfts), result.rejected) == (100, 100, 0)


def test_time_held_counts_and_overload_is_rejected():
    flood = [TraceRequest(0, 30_000, 1, [])] * 500
    held, passed_on = (run("balanced", flood, None, [H100], hold=hold) for hold in (True, False))
    assert 0 < held.rejected == 500 - len(held.sorted_ttfts)
    assert 598 < held.sorted_ttfts[-1] < 610
    assert passed_on.rejected == 0


# With short tails the first requests look like siblings, and stay together for a second.
@pytest.mark.parametrize(("tail", "most"), [(7000, 1.001), (500, 1.02)])
@pytest.mark.parametrize("rate", [2, 10])
def test_one_system_prompt_is_served_as_fast_as_by_round_robin(tail, most, rate):
    requests = one_system_prompt(tail=tail)
    ours, round_robin = (run(policy, requests, rate) for policy in ("balanced", "round-robin"))
    assert ours.ttft_mean_s <= most * round_robin.ttft_mean_s
    assert ours.tpot_mean_s <= 1.05 * round_robin.tpot_mean_s
    assert min(ours.served) > 50


def test_chats_hit_nearly_as_often_as_in_one_pooled_cache():
    ours, round_robin = (run(policy, chats(), 10) for policy in ("balanced", "round-robin"))
    assert ours.hit_rate > 0.95 * pooled_hit_rate(arrivals_of(chats(), 10), 4 * H100.cache_tokens)
    assert ours.ttft_mean_s < 0.6 * round_robin.ttft_mean_s


def test_a_mixed_fleet_needs_no_weights():
    slow = H100._replace(step=3 * H100.step, token=3 * H100.token, read=3 * H100.read)
    ours, blind = (
        run(policy, one_system_prompt(), 6, [H100, H100, slow, slow])
        for policy in ("balanced", "least-loaded")
    )
    assert sum(ours.served[:2]) > 3 * sum(ours.served[2:])
    assert ours.ttft_mean_s < 0.9 * blind.ttft_mean_s
