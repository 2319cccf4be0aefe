"""Seeded conversations on workers with LRU caches, as vLLM's events. The truth is kept beside."""

import random

import msgspec
import zmq

from router.simulation.cache import PrefixCache

BLOCK, PAGE = 16, 512  # prompts are made of pages, to keep the bookkeeping cheap
_BLOCKS_PER_PAGE = PAGE // BLOCK
# Small ids are the most common, as in real text.
_VOCABULARY = [int(150_000 * (n / 65_536) ** 3) for n in range(65_536)]


def _page_tokens(page):
    return random.Random(page).choices(_VOCABULARY, k=PAGE)


def tokens_of(pages):
    return [token for page in pages for token in _page_tokens(page)]


def _hashes(pages):
    numbers = (page * _BLOCKS_PER_PAGE + n for page in pages for n in range(_BLOCKS_PER_PAGE))
    return [hash((number,)) % 2**64 for number in numbers]


class Workload:
    def __init__(self, workers, requests, pages_per_worker, longest_opening=60):
        rng, fresh = random.Random(0), iter(range(1, 10**9))
        self.caches = [PrefixCache(pages_per_worker) for _ in range(workers)]
        self.prompts, self.batches, self.block_events = [], [], 0
        homes = []
        for number in range(requests):
            if number >= workers and rng.random() < 0.4:
                earlier = rng.randrange(max(0, number - 300), number)
                worker, prompt, new = homes[earlier], self.prompts[earlier][:70], rng.randint(1, 4)
            else:
                worker, prompt, new = number % workers, [0], rng.randint(2, longest_opening)
            homes.append(worker)
            self.prompts.append([*prompt, *(next(fresh) for _ in range(new))])
            self._serve(worker, self.prompts[-1])

    @property
    def resident_blocks(self):
        pages = {page for prompt in self.prompts for page in prompt}
        return _BLOCKS_PER_PAGE * sum(page in cache for cache in self.caches for page in pages)

    def truth(self, prompt):
        return [PAGE * cache.hit_blocks(prompt) for cache in self.caches]

    def questions(self, length, most=200):
        """Recent prompts, cut to a length."""
        pages = -(-length // PAGE)
        recent = [prompt for prompt in self.prompts if len(prompt) >= pages][-most:]
        return [tokens_of(prompt[:pages])[:length] for prompt in recent]

    def _serve(self, worker, prompt):
        cache = self.caches[worker]
        held = cache.hit_blocks(prompt)
        evicted = cache.admit(prompt[:held], len(prompt) - held)
        cache.name(prompt[held:])
        cache.release(prompt, 0)
        events = [
            {"type": "BlockRemoved", "block_hashes": [name], "medium": "GPU", "group_idx": 0}
            for page in evicted
            for name in reversed(_hashes([page]))
        ]
        names = _hashes(prompt[held:])
        self.block_events += len(events) + len(names)
        stored = {
            "type": "BlockStored",
            "block_hashes": names,
            "parent_block_hash": _hashes([prompt[held - 1]])[-1] if held else None,
            "token_ids": tokens_of(prompt[held:]),
            "block_size": BLOCK,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": None,
            "extra_keys": [None] * len(names),
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }
        self.batches.append((worker, msgspec.msgpack.encode([0.0, [*events, stored], 0])))


class Publishers:
    def __init__(self, context, workers):
        self._sockets, self.next_seq = (
            [context.socket(zmq.XPUB) for _ in range(workers)],
            [0] * workers,
        )
        for socket in self._sockets:
            socket.sndhwm, socket.linger, socket.rcvtimeo = 0, 0, 30_000
            socket.bind("tcp://127.0.0.1:*")
        self.endpoints = [socket.last_endpoint.decode() for socket in self._sockets]

    def await_subscribers(self):
        for socket in self._sockets:
            socket.recv()

    def send(self, worker, payload):
        self._sockets[worker].send_multipart(
            [b"", self.next_seq[worker].to_bytes(8, "big"), payload]
        )
        self.next_seq[worker] += 1

    def close(self):
        for socket in self._sockets:
            socket.close()
