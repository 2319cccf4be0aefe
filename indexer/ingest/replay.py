"""Fetches missed batches from an engine's replay socket."""

import asyncio
from collections.abc import AsyncGenerator

import zmq
import zmq.asyncio

STALL_SECONDS = 3.0
_END = b"\xff" * 8
_QUEUED_BATCHES = 10_000  # an engine's whole buffer: older ones drop what a reader cannot take


class ReplayFailed(Exception):
    pass


async def replay(
    context: zmq.asyncio.Context, endpoint: str, start: int, max_bytes: int
) -> AsyncGenerator[tuple[int, bytes]]:
    """Each call has a new socket, so a late answer to an earlier one cannot be taken for ours."""
    try:
        with context.socket(zmq.DEALER) as socket:
            socket.linger, socket.rcvhwm, socket.maxmsgsize = 0, _QUEUED_BATCHES, max_bytes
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
