import pytest

from router.simulation.engine import HARDWARE
from router.simulation.run import Simulation
from router.simulation.sessions import ClosedLoop, sessions_of
from router.telemetry.trace import TraceRequest
from tests.router.simulation.traces import agents

H100 = HARDWARE["8b"]


def play(requests, users, seconds=300, hardware=H100, **options):
    loop = ClosedLoop(sessions_of(requests), users, seconds)
    return Simulation("balanced", [hardware], **options).play(loop)


def test_a_turn_follows_the_reply_before_it_by_its_delay():
    result = play([TraceRequest(None, 100, 101, [], "s", 2000)], users=1)
    assert result.turns_a_second == pytest.approx(1 / (2 + H100.seconds_alone(0, 100, 101)), 0.02)
    assert result.slowdown == pytest.approx(1, 1e-3)


def test_a_session_played_again_shares_only_what_sessions_have_in_common():
    requests = [TraceRequest(None, 2049, 1, [1, n, n, n], n, 1000) for n in (2, 3)]
    assert play(requests, users=2, seconds=40).hit_rate == 512 / 2049


def test_admission_removes_the_cliff():
    ruled, plain = (play(agents(), 24, admission=admission) for admission in (True, False))
    assert ruled.turns_a_second > 2 * plain.turns_a_second
    assert ruled.hit_rate > 0.6 > 0.3 > plain.hit_rate


def test_admission_costs_nothing_while_the_sessions_fit():
    ruled, plain = (play(agents(), 6, admission=admission) for admission in (True, False))
    assert ruled.turns_a_second > 0.98 * plain.turns_a_second


def test_a_cpu_tier_keeps_the_sessions_that_the_gpu_evicts():
    offloading = H100._replace(cpu_tokens=4 * H100.cache_tokens)
    result = play(agents(), 24, hardware=offloading)
    assert result.hit_rate > 0.9
    assert result.slowdown < play(agents(), 24).slowdown
