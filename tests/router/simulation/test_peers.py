from router.simulation.engine import HARDWARE
from router.simulation.run import Simulation
from router.simulation.sessions import ClosedLoop, sessions_of
from tests.router.simulation.traces import agents

TIERED = HARDWARE["8b"]._replace(cpu_tokens=1_500_000)


def play(users, hardware=(TIERED, TIERED), **options):
    loop = ClosedLoop(sessions_of(agents()), users, 240)
    return Simulation("balanced", hardware, **options).play(loop)


def test_peers_take_the_cold_turns_out_of_a_rollout():
    calm = play(20)
    alone, with_peers = (play(20, replace_seconds=40, network_gbits=g) for g in (None, 200))
    assert len(with_peers.served) == 2 + 5
    assert with_peers.hit_rate > calm.hit_rate - 0.01 > alone.hit_rate + 0.03
    assert with_peers.turns_a_second > 0.97 * calm.turns_a_second


def test_admission_leaves_a_cpu_tier_its_gain():
    ruled, plain = (play(24, [TIERED], admission=admission) for admission in (True, False))
    assert ruled.turns_a_second > 0.97 * plain.turns_a_second
