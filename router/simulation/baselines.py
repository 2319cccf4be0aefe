"""Other routers' default rules, for comparison. They exist only in the simulator.

Each reads the same index as ours, with prompts in flight included, and exact counts of load.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from router.fleet.worker import Target
from router.scheduling.policy.context import Costs, Policy, RoutingContext
from router.simulation.engine import Hardware, SimulatedEngine
from router.telemetry.trace import TRACE_BLOCK


@dataclass(slots=True)
class WorkerState:
    """A simulated worker, with the counts of load that other routers keep for it."""

    engine: SimulatedEngine
    hardware: Hardware
    pending_tokens: int = 0
    requests: int = 0
    active_blocks: Counter[int] = field(default_factory=Counter)


@dataclass(slots=True)
class _Option:
    target: Target
    cached: int
    worker: WorkerState


_Rule = Callable[[list[_Option], int, Sequence[int]], _Option]


def _sglang(options: list[_Option], length: int, blocks: Sequence[int]) -> _Option:
    loads = [option.worker.requests for option in options]
    is_unbalanced = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
    if is_unbalanced or max(option.cached for option in options) / length <= 0.3:
        return min(options, key=lambda option: option.worker.requests)
    return min(options, key=lambda option: (-option.cached, option.worker.requests))


def _llm_d(options: list[_Option], length: int, blocks: Sequence[int]) -> _Option:
    queues = [len(option.worker.engine.waiting) for option in options]
    longest, spread = max(queues), max(queues) - min(queues)

    def score(option: _Option) -> float:
        engine = option.worker.engine
        queue = (longest - len(engine.waiting)) / spread if spread else 1.0
        free = 1 - engine.cache.used_blocks / engine.cache.capacity
        return 3 * option.cached / length + 2 * queue + 2 * free

    return max(options, key=score)


def _llm_d_sticky(options: list[_Option], length: int, blocks: Sequence[int]) -> _Option:
    def behind(group: list[_Option]) -> float:
        return min(o.worker.pending_tokens * o.worker.hardware.token for o in group)

    warm = [option for option in options if option.cached / length >= 0.8]
    if warm and behind(warm) - behind(options) <= 18:
        options = warm
    return min(options, key=lambda option: option.worker.pending_tokens + length - option.cached)


def _dynamo(weight: float, options: list[_Option], length: int, blocks: Sequence[int]) -> _Option:
    def cost(option: _Option) -> float:
        active = option.worker.active_blocks
        prefill = option.worker.pending_tokens + length - weight * option.cached
        return weight * prefill / TRACE_BLOCK + len(active) + sum(b not in active for b in blocks)

    return min(options, key=cost)


def _lmetric(options: list[_Option], length: int, blocks: Sequence[int]) -> _Option:
    return min(
        options,
        key=lambda o: (o.worker.pending_tokens + length - o.cached) * (o.worker.requests + 1),
    )


RULES: dict[str, _Rule] = {
    "sglang": _sglang,
    "llm-d": _llm_d,
    "llm-d-sticky": _llm_d_sticky,
    "dynamo": partial(_dynamo, 1.0),
    "dynamo-tuned": partial(_dynamo, 4.0),
    "lmetric": _lmetric,
}

READ_ACTIVE_BLOCKS = ("dynamo", "dynamo-tuned")  # Counting them is slow, and only these need it.


def as_policy(rule: _Rule, states: dict[Target, WorkerState]) -> Policy:
    def policy(context: RoutingContext, targets: Sequence[Target], costs: Costs | None) -> Target:
        options = [_Option(t, context.reach(t)[0], states[t]) for t in targets]
        blocks = memoryview(context.prompt.keys(targets[0].index.shape)).cast("Q").tolist()
        return rule(options, context.prompt.length, blocks).target

    return policy
