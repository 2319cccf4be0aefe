"""Workers whose true contents are known, to hold a router's answers against."""

import random

from router.simulation.cache import PrefixCache
from tests.support.events import batch, chain_hashes, removed, stored_prompt
from tests.support.router import until_passes

BLOCK = 16


def conversations(rng, count):
    """Prompts that share system prompts and earlier turns, each ending inside a block."""
    systems = [[rng.randrange(50_000) for _ in range(4 * BLOCK)] for _ in range(3)]
    prompts = []
    for _ in range(count):
        tokens = list(rng.choice(systems))
        for _ in range(3):
            tokens += [rng.randrange(50_000) for _ in range(rng.randint(1, 3) * BLOCK)]
            prompts.append([*tokens, 0])
    return prompts


class Truth:
    """One worker's cache. Each process of it hashes with another seed, as old engines do."""

    def __init__(self, id, capacity_blocks=60):
        self.id, self._capacity, self.life = id, capacity_blocks, 0
        self._cache = PrefixCache(capacity_blocks)

    def restart(self):
        self.life += 1
        self._cache = PrefixCache(self._capacity)

    def holds(self, prompt):
        return BLOCK * self._cache.hit_blocks(self._hashes(prompt[:-1]))

    def serve(self, prompt):
        """Return the events."""
        hashes = self._hashes(prompt)
        held = self._cache.hit_blocks(hashes)
        events = [removed([name]) for name in self._cache.admit(hashes[:held], len(hashes) - held)]
        self._cache.name(hashes[held:])
        self._cache.release(hashes, 0)
        if held < len(hashes):
            events.append(stored_prompt(prompt, BLOCK, held, seed=(self.id, self.life)))
        return events

    def _hashes(self, prompt):
        return chain_hashes(prompt, BLOCK, (self.id, self.life))


class Publishing(Truth):
    def __init__(self, id, publisher):
        super().__init__(id)
        self.publisher = publisher
        self.fields = {"events": publisher.endpoint, "replay": publisher.replay_endpoint}

    def restart(self):
        super().restart()
        self.publisher.restart()

    async def work(self, prompt, rng: random.Random, routers):
        self.publisher.replay_delay = rng.choice([0, 0, 0.005])
        self.publisher.publish(*self.serve(prompt), drop=rng.random() < 0.25)


class Pushing(Truth):
    """Keeps what it could not deliver, and sends some batches twice."""

    def __init__(self, id):
        super().__init__(id)
        self.fields, self._unsent, self._seq = {}, [], 0

    def restart(self):
        super().restart()
        self._queue(0, [])

    async def work(self, prompt, rng, routers):
        self._queue(self._seq, self.serve(prompt))
        if rng.random() < 0.3:
            self._unsent.append(self._unsent[-1])
        if rng.random() < 0.7:
            await self.deliver(rng, routers)

    async def deliver(self, rng, routers):
        while self._unsent and routers:
            if (await rng.choice(routers).post(*self._unsent[0])).status != 200:
                return False
            self._unsent.pop(0)
        return not self._unsent

    def _queue(self, seq, events):
        path = f"/v1/workers/{self.id}/events?seq={seq}&epoch={self.life}"
        self._unsent.append((path, batch(*events)))
        self._seq = seq + 1


async def until_exact(router, workers, prompts):
    async def check():
        for prompt in prompts:
            assert await router.overlap(prompt) == {w.id: w.holds(prompt) for w in workers}

    await until_passes(check)
