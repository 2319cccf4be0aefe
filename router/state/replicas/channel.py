"""Carries messages between replicas, off the path of any request."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

import msgspec

from indexer import DECODE_ERRORS
from router.state.records import StoreDown
from router.state.replicas.link import REDIS_ERRORS, Link
from router.state.replicas.messages import Envelope, Message, encode_envelope

_MAX_UNSENT = 10_000
_MAX_UNSENT_BYTES = 32 << 20  # A message may hold a key for each block of a prompt.
_MESSAGES_PER_PUBLISH = 256
_GATHER_SECONDS = 0.002
_SILENCE_SECONDS = 5.0  # we hear our own heartbeat, so silence means a dead connection
_envelopes = msgspec.msgpack.Decoder(Envelope)


class RedisChannel:
    """Owns the subscription, and the bounded queue of messages still to be published."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # Channels ignore the database number, which users expect to keep fleets apart.
        database = link.redis.connection_pool.connection_kwargs.get("db", 0)
        self._name = link.key(f"replicas:{database}")
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._has_unsent = asyncio.Event()
        self.subscribed = asyncio.Event()
        """Set once the first subscription has begun, or has failed."""
        self.dropped = 0

    def send(self, message: Message) -> None:
        if len(self._unsent) >= _MAX_UNSENT or self._unsent_bytes >= _MAX_UNSENT_BYTES:
            self.dropped += 1
            return
        encoded = msgspec.msgpack.encode(message)
        self._unsent.append(encoded)
        self._unsent_bytes += len(encoded)
        self._has_unsent.set()

    async def publish_for_ever(self) -> None:
        while True:
            await self._has_unsent.wait()
            await self.flush()
            await asyncio.sleep(_GATHER_SECONDS)

    async def flush(self) -> None:
        self._has_unsent.clear()
        while self._unsent:
            count = min(len(self._unsent), _MESSAGES_PER_PUBLISH)
            messages = [self._unsent.popleft() for _ in range(count)]
            self._unsent_bytes -= sum(map(len, messages))
            envelope = encode_envelope(self._link.replica, messages)
            try:
                await self._link.run(self._link.redis.publish(self._name, envelope))
            except StoreDown:
                self.dropped += count + len(self._unsent)
                self._unsent.clear()
                self._unsent_bytes = 0

    async def listen(self, deliver: Callable[[str, Message], None]) -> None:
        """Deliver other replicas' messages until the connection breaks or must be dialled anew."""
        reconnects = self._link.reconnects
        try:
            async with self._link.redis.pubsub() as subscription:
                await subscription.subscribe(self._name)
                heard_at = time.monotonic()
                while time.monotonic() - heard_at < _SILENCE_SECONDS:
                    if reconnects != self._link.reconnects:
                        return
                    if received := await subscription.get_message(timeout=1.0):
                        heard_at = time.monotonic()
                        self.subscribed.set()
                        if received["type"] == "message":
                            self._unpack(received["data"], deliver)
                        await asyncio.sleep(0)
        except REDIS_ERRORS as error:
            self._link.failed(error)
            self.subscribed.set()

    def _unpack(self, payload: bytes, deliver: Callable[[str, Message], None]) -> None:
        try:
            envelope = _envelopes.decode(payload)
        except DECODE_ERRORS:
            self.dropped += 1
            return
        if envelope.replica != self._link.replica:
            for message in envelope.messages:
                deliver(envelope.replica, message)
