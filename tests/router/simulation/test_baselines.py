"""Each rule at its thresholds. `a` holds a prefix of the prompt, and `b` is idle."""

import pytest

from router.scheduling.chooser import Chooser
from router.simulation.baselines import RULES, WorkerState, as_policy
from router.simulation.engine import HARDWARE, Job, SimulatedEngine
from tests.support.bench import Bench

LENGTH = 16_000


@pytest.mark.parametrize(
    ("rule", "cached", "load", "expected"),
    [
        ("sglang", 4816, {"requests": 64}, "a"),
        ("sglang", 4800, {"requests": 1}, "b"),
        ("sglang", 15_000, {"requests": 65}, "b"),
        ("llm-d", 11_200, {"waiting": 1}, "a"),
        ("llm-d", 10_400, {"waiting": 1}, "b"),
        ("llm-d", 6400, {"used_blocks": 420}, "a"),
        ("llm-d", 4800, {"used_blocks": 420}, "b"),
        ("llm-d-sticky", 12_800, {"pending_tokens": 660_000}, "a"),
        ("llm-d-sticky", 12_800, {"pending_tokens": 670_000}, "b"),
        ("llm-d-sticky", 12_784, {"pending_tokens": 12_700}, "a"),
        ("llm-d-sticky", 12_784, {"pending_tokens": 12_800}, "b"),
        ("dynamo", 5120, {"pending_tokens": 2048, "active_blocks": 5}, "a"),
        ("dynamo", 5120, {"pending_tokens": 2048, "active_blocks": 7}, "b"),
        ("dynamo-tuned", 5120, {"pending_tokens": 2048, "active_blocks": 143}, "a"),
        ("dynamo-tuned", 5120, {"pending_tokens": 2048, "active_blocks": 145}, "b"),
        ("lmetric", 12_000, {"pending_tokens": 1000, "requests": 2}, "a"),
        ("lmetric", 12_000, {"pending_tokens": 1000, "requests": 3}, "b"),
    ],
)
def test_a_rule_leaves_the_warm_worker_at_its_threshold(rule, cached, load, expected):
    bench, hardware = Bench("ab"), HARDWARE["8b"]
    states = {bench.target(id): WorkerState(SimulatedEngine(hardware), hardware) for id in "ab"}
    warm = states[bench.target("a")]
    warm.requests, warm.pending_tokens = load.get("requests", 0), load.get("pending_tokens", 0)
    warm.active_blocks.update(range(load.get("active_blocks", 0)))
    warm.engine.waiting.extend([Job(0, 1, 1, [])] * load.get("waiting", 0))
    warm.engine.cache.admit([], load.get("used_blocks", 0))
    bench.use(Chooser(bench.fleet, rule, {rule: as_policy(RULES[rule], states)}))
    prompt = bench.fresh(LENGTH)
    bench.store("a", prompt[:cached])
    assert bench.ask(prompt) == expected
