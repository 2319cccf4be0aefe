"""A simulated vLLM's insides: made-up tokens, a finite cache, and its events on real sockets."""

import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
import zmq
import zmq.asyncio

from router.engines.text import Json
from router.simulation.cache import PrefixCache
from router.simulation.offload import CpuTier

_REPLAYED_BATCHES = 10_000
_END_OF_REPLAY = b"\xff" * 8


def tokens_of(body: Json) -> list[int]:
    """One token a word."""
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        raise ValueError("The demo's workers take one prompt at a time.")
    if isinstance(prompt, list):
        return msgspec.convert(prompt, list[int])
    if prompt is None:
        turns = (f"<{message['role']}> {message.get('content')}" for message in body["messages"])
        prompt = " ".join([*turns, "<assistant>"])
    return [zlib.crc32(word.encode(errors="replace")) % 50_000 for word in prompt.split()]


class Publisher:
    def __init__(self, context: zmq.asyncio.Context) -> None:
        self._live: zmq.Socket[bytes] = zmq.Socket(context, zmq.PUB)
        self._replays = context.socket(zmq.ROUTER)
        self._sent: deque[tuple[int, bytes]] = deque(maxlen=_REPLAYED_BATCHES)
        self._replays.sndhwm = _REPLAYED_BATCHES + 1
        self.endpoint, self.replay_endpoint = (
            f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
            for socket in (self._live, self._replays)
        )

    @property
    def last_seq(self) -> int | None:
        return self._sent[-1][0] if self._sent else None

    def publish(self, events: list[Json]) -> None:
        seq = 0 if self.last_seq is None else self.last_seq + 1
        payload = msgspec.msgpack.encode([time.time(), events, 0])
        self._sent.append((seq, payload))
        self._live.send_multipart([b"", seq.to_bytes(8, "big"), payload])

    async def answer_replays(self) -> None:
        while True:
            asker, _, start = await self._replays.recv_multipart()
            wanted = [batch for batch in self._sent if batch[0] >= int.from_bytes(start, "big")]
            for seq, payload in wanted:
                await self._replays.send_multipart(
                    [asker, b"", b"", seq.to_bytes(8, "big"), payload]
                )
            await self._replays.send_multipart([asker, b"", b"", _END_OF_REPLAY, b""])

    def close(self) -> None:
        self._live.close(0)
        self._replays.close(0)


class DemoEngine:
    def __init__(
        self, publisher: Publisher, capacity_blocks: int, block_size: int, cpu_blocks: int = 0
    ) -> None:
        self.publisher, self.block_size = publisher, block_size
        self.cache = PrefixCache(capacity_blocks)
        self.cpu = CpuTier(cpu_blocks)
        self.running = self.queried_tokens = self.hit_tokens = 0

    @contextmanager
    def serving(
        self, tokens: Sequence[int], salt: str | None, source: "DemoEngine | None" = None
    ) -> Iterator[int]:
        """Cache a prompt, and keep its blocks pinned meanwhile. Gives its cached tokens."""
        size, cache = self.block_size, self.cache
        blocks, name = [], zlib.crc32((salt or "").encode())
        for start in range(0, len(tokens) - size + 1, size):
            name = hash((name, *tokens[start : start + size])) % 2**64
            blocks.append(name)
        held = cache.hit_blocks(blocks)
        evicted = cache.admit(blocks[:held], len(blocks) - held)
        cache.name(blocks[held:])
        events = [{"type": "BlockRemoved", "block_hashes": [x], "medium": "GPU"} for x in evicted]
        if held < len(blocks):
            events.append(self._stored(blocks, held, tokens, salt))
        found = self.cpu.reach(blocks, held)
        found = source.cpu.reach(blocks, found) if source else found
        if events := events + self._offload(blocks):
            self.publisher.publish(events)
        # Only a hit on the GPU stops before the prompt's last token.
        cached = (found if found > held else min(held, max(0, len(tokens) - 1) // size)) * size
        self.queried_tokens += len(tokens)
        self.hit_tokens += cached
        self.running += 1
        try:
            yield cached
        finally:
            self.running -= 1
            cache.release(blocks, 0)

    def _offload(self, blocks: list[int]) -> list[Json]:
        """As vLLM's do, these events leave out the tokens that the GPU's events gave."""
        new, evicted = self.cpu.keep(blocks)
        stored: Json = {"type": "BlockStored", "parent_block_hash": None, "token_ids": []}
        events: list[Json] = [
            stored | {"block_hashes": new, "block_size": 0, "medium": "CPU"},
            {"type": "BlockRemoved", "block_hashes": evicted, "medium": "CPU"},
        ]
        return [event for event in events if event["block_hashes"]]

    def _stored(
        self, blocks: list[int], held: int, tokens: Sequence[int], salt: str | None
    ) -> Json:
        salted = [[salt]] + [None] * (len(blocks) - 1) if salt else [None] * len(blocks)
        return {
            "type": "BlockStored",
            "block_hashes": blocks[held:],
            "parent_block_hash": blocks[held - 1] if held else None,
            "token_ids": tokens[held * self.block_size : len(blocks) * self.block_size],
            "block_size": self.block_size,
            "medium": "GPU",
            "extra_keys": salted[held:],
        }
