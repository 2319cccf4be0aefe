"""Looks for traffic on which the admission rule loses: python -m benchmarks.agent_mixes

Each mix is generated, and simulated in a closed loop on two 8b workers, with the rule and without.
"""

import itertools
import random
from collections import Counter
from dataclasses import replace

from indexer.kernel import xxh3
from indexer.kernel.packed import pack_hashes
from router.simulation.engine import HARDWARE
from router.simulation.run import Simulation
from router.simulation.sessions import ClosedLoop, sessions_of
from router.telemetry.trace import TRACE_BLOCK, TraceRequest

_SECONDS = 600
_FAN_OUT = "Subagents that fan out"
_ids = itertools.count(10_000)
_names = itertools.count()


def sessions(rng, count=40, *, turns=25, first=20_000, output=100, pause=5.0, shared=2):
    """Prompts grow by 1,500 tokens a turn, and begin with `shared` blocks that all have."""
    for name in itertools.islice(_names, count):
        length = shared * TRACE_BLOCK + round(first * rng.uniform(0.7, 1.3))
        blocks = list(range(shared))
        for _ in range(turns):
            blocks = [*blocks, *itertools.islice(_ids, length // TRACE_BLOCK - len(blocks))]
            delay = 1000 * pause * rng.lognormvariate(-0.3, 0.8)
            yield TraceRequest(None, length, output, blocks, name, delay)
            length += rng.randint(0, 3000)


class FanOut(ClosedLoop):
    """At every fifth turn, three subagents also take the prompt, each with 4,096 tokens more."""

    def __init__(self, *arguments):
        self._turns = itertools.count()
        self._awaited = Counter()
        super().__init__(*arguments)

    def plan(self, arrival, at):
        super().plan(arrival, at)
        if at != arrival.at:  # It is the retry of a refused request.
            return
        subagents = 0 if next(self._turns) % 5 else 3
        self._awaited[arrival.user] = 1 + subagents
        for _ in range(subagents):
            keys = arrival.keys + pack_hashes(xxh3(b"%d" % id) for id in itertools.islice(_ids, 8))
            super().plan(replace(arrival, length=arrival.length + 4096, keys=keys), at)

    def next_turn(self, user, now):
        self._awaited[user] -= 1
        if not self._awaited[user]:
            super().next_turn(user, now)


# Each mix has its sessions, and counts of users below the cliff, near it and beyond it.
MIXES = {
    "Agents": (sessions, (12, 20, 48)),
    "Long outputs": (lambda rng: sessions(rng, output=2000), (12, 20, 48)),
    "Single turns": (lambda rng: sessions(rng, turns=1), (12, 48)),
    "One big shared document": (
        lambda rng: sessions(rng, turns=2, first=2000, shared=460),
        (12, 48),
    ),
    "Short pauses": (lambda rng: sessions(rng, pause=0.3), (12, 20, 48)),
    "Short sessions": (lambda rng: sessions(rng, turns=3), (12, 20, 48)),
    _FAN_OUT: (sessions, (12, 20, 48)),
    "Chat beside agents": (
        lambda rng: [*sessions(rng, 20), *sessions(rng, 60, turns=6, first=800, output=300)],
        (24, 40, 96),
    ),
}


def main():
    for name, (generate, counts) in MIXES.items():
        played = sessions_of(list(generate(random.Random(1))))
        for users in counts:
            on, off = (
                Simulation("balanced", [HARDWARE["8b"]] * 2, admission=admission).play(
                    (FanOut if name == _FAN_OUT else ClosedLoop)(played, users, _SECONDS)
                )
                for admission in (True, False)
            )
            print(
                f"{name:24}{users:3} users: {on.turns_a_second / off.turns_a_second:.2f} times "
                f"the turns, mean TTFT {on.ttft_mean_s:.1f} s against {off.ttft_mean_s:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
