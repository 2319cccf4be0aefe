"""Fetches missed batches from an engine's replay socket."""

import asyncio
from collections.abc import AsyncGenerator

import zmq
import zmq.asyncio

STALL_SECONDS = 3.0
_END = b"\xff" * 8
# We queue an engine's whole buffer, because older engines drop what a reader cannot take.
_QUEUED_BATCHES = 10_000


class ReplayFailed(Exception):
    pass


async def replay(
    context: zmq.asyncio.Context, endpoint: str, start: int, max_bytes: int
) -> AsyncGenerator[tuple[int, bytes]]:
    """Yield the batches from `start` on. A new socket keeps out late answers to earlier calls."""
    try:
        with context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            socket.rcvhwm = _QUEUED_BATCHES
            socket.maxmsgsize = max_bytes
            socket.ipv6 = "[" in endpoint
            socket.connect(endpoint)
            async with asyncio.timeout(STALL_SECONDS):
                await socket.send_multipart([b"", start.to_bytes(8, "big")])
            while True:
                async with asyncio.timeout(STALL_SECONDS):
                    frames = await socket.recv_multipart()
                # Newer engines put a topic first; the last two frames are the same in both.
                if len(frames) < 2 or len(frames[-2]) != 8:
                    raise ReplayFailed("its reply is not a numbered batch")
                if frames[-2] == _END:
                    return
                yield int.from_bytes(frames[-2], "big"), frames[-1]
                await asyncio.sleep(0)  # a ready socket never suspends
    except TimeoutError:
        raise ReplayFailed(f"it was silent for {STALL_SECONDS:g} s") from None
    except zmq.ZMQError as error:
        raise ReplayFailed(str(error)) from None
