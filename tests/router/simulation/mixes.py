"""Drawn mixes of clients, played in a closed loop on drawn fleets."""

import heapq
import itertools
import math
import random
from collections import Counter
from typing import NamedTuple

from indexer.kernel import chain_keys
from indexer.kernel.packed import pack_hashes
from router.simulation.clients import Client
from router.simulation.engine import HARDWARE
from router.simulation.run import Simulation
from router.simulation.workload import Arrival
from router.telemetry.trace import TRACE_BLOCK


class Kind(NamedTuple):
    users: int
    prompt: int
    output: int
    pause: float
    growth: int
    """Above 0, each prompt extends the one before, until it has doubled."""
    client: Client


class Mix(NamedTuple):
    kinds: list
    hardware: list
    seconds: float


def drawn_mix(seed):
    pick = random.Random(seed).choice
    speed = pick([0.1, 0.3, 1, 3, 10])
    machine = HARDWARE["8b"].at_speed(speed)._replace(cache_tokens=pick([430_000, 1_000_000]))
    kinds = [
        Kind(
            pick([4, 12, 24]),
            pick([200, 1500, 4000, 12_000]),
            pick([4, 12, 60, 150]),
            pick([0.2, 1, 3]) / min(1, speed),
            pick([0, 0, 400]),
            Client(pick([True, False]), pick([False] * 3 + [True]), pick([math.inf, 40 / speed])),
        )
        for _ in range(pick([2, 3]))
    ]
    return Mix(kinds, [machine] * pick([1, 2, 3]), 80 / min(speed, 2))


class Users:
    """A workload of users who each wait for a reply, pause, and ask again."""

    progress = turns_a_second = 0.0

    def __init__(self, mix):
        self._mix = mix
        self.kinds = [kind for kind in mix.kinds for _ in range(kind.users)]
        self._chance = [random.Random(user) for user in range(len(self.kinds))]
        self._prompts = [(0, [])] * len(self.kinds)
        self._upcoming, self._numbers, self._now = [], itertools.count(), 0.0
        self.tokens = Counter()
        """Completed after the first quarter of the run, by kind."""
        for user, chance in enumerate(self._chance):
            self._ask(user, chance.uniform(0, mix.seconds / 16))

    @property
    def next_at(self):
        return self._upcoming[0][0] if self._upcoming else math.inf

    @property
    def is_over(self):
        return self._now >= self._mix.seconds

    def take(self):
        self._now, _, arrival = heapq.heappop(self._upcoming)
        return arrival

    def counts(self, arrival):
        return True

    def client_of(self, arrival):
        return self.kinds[arrival.user].client

    def on_refused(self, arrival, now):
        heapq.heappush(self._upcoming, (now + 1, next(self._numbers), arrival))

    def on_finished(self, arrival, now):
        kind = self.kinds[arrival.user]
        if self._mix.seconds / 4 <= now < self._mix.seconds:
            self.tokens[kind] += arrival.length + arrival.output
        self._ask(arrival.user, now + self._chance[arrival.user].uniform(0, 2 * kind.pause))

    def _ask(self, user, at):
        kind, chance = self.kinds[user], self._chance[user]
        length, blocks = self._prompts[user]
        if kind.growth and 0 < length < 2 * kind.prompt:
            length += kind.growth
        else:
            length, blocks = round(kind.prompt * chance.uniform(0.8, 1.2)), []
        blocks += (chance.getrandbits(64) for _ in range(length // TRACE_BLOCK - len(blocks)))
        self._prompts[user] = (length, blocks)
        arrival = Arrival(at, length, kind.output, chain_keys(pack_hashes(blocks)), user=user)
        heapq.heappush(self._upcoming, (at, next(self._numbers), arrival))


def play(mix, policy, **options):
    """Return the tokens that each kind completed, and the run's figures."""
    users = Users(mix)
    result = Simulation(policy, mix.hardware, client_of=users.client_of, **options).play(users)
    return users.tokens, result
