"""The router is never worse than no router, whatever its clients and its engines' speed."""

import pytest

from router.simulation.clients import Client
from router.simulation.engine import HARDWARE, Hardware
from tests.router.simulation.mixes import Kind, Mix, drawn_mix, play

SLOW = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 120)]


@pytest.mark.parametrize("seed", [*range(12), *SLOW])
def test_a_drawn_mix_gets_round_robins_tokens_and_no_refusal(seed):
    mix = drawn_mix(seed)
    (ours, result), (round_robins, _) = (play(mix, name) for name in ("balanced", "round-robin"))
    assert result.rejected == 0
    assert ours.total() >= 0.95 * round_robins.total() > 0


@pytest.mark.parametrize("streams", [True, False])
def test_agents_past_the_cliff_gain_streamed_or_not(streams):
    agents = Kind(32, 12_000, 20, 1, 300, Client(streams))
    mix = Mix([agents], [HARDWARE["8b"]._replace(cache_tokens=140_000)] * 2, 70)
    ours, round_robins = (play(mix, name)[0].total() for name in ("balanced", "round-robin"))
    assert ours > 1.8 * round_robins


def test_long_replies_keep_moving_while_long_prompts_fill_every_worker():
    readers = Kind(6, 12_000, 4, 0.2, 0, Client(False))
    writers = Kind(12, 1500, 150, 0.2, 400, Client())
    mix = Mix([readers, writers], [Hardware(0.04, 35e-6, 0, 0, 1_000_000)] * 3, 240)
    ours, round_robins = (play(mix, name)[0] for name in ("balanced", "round-robin"))
    assert ours[readers] >= round_robins[readers]
    assert ours[writers] >= 0.92 * round_robins[writers]


@pytest.mark.parametrize("streams", [True, False])
def test_clients_that_give_up_free_their_engine_and_are_counted(streams):
    impatient = Kind(40, 12_000, 400, 0.2, 0, Client(streams, give_up_seconds=8))
    mix = Mix([impatient, Kind(2, 600, 4, 0.2, 0, Client())], [HARDWARE["8b"]], 40)
    tokens, result = play(mix, "balanced")
    assert result.abandoned > 20 and result.rejected == 0
    assert tokens[mix.kinds[1]] > 0
