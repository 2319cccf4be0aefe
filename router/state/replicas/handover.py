"""Gives a replica the index of pushed batches that Redis lost, from a replica that applied them."""

import asyncio
import secrets
import time
from collections.abc import Callable

from indexer import Snapshot, SnapshotReader, capture
from router.fleet.worker import Worker
from router.state.replicas.link import Link
from router.state.replicas.messages import Message, Offered

_KEPT_SECONDS = 60
_TURN_MILLISECONDS = 900


async def offer(link: Link, worker: Worker, to: str, send: Callable[[Message], None]) -> None:
    """Put the worker's index in Redis for the replica `to`, unless another replica was first."""
    turn = link.key(f"handover-turn:{worker.identity}:{to}")
    if not await link.run(link.redis.set(turn, link.replica, px=_TURN_MILLISECONDS, nx=True)):
        return
    offered = Offered(to, worker.id, worker.identity, {})
    for rank, stream in list(worker.streams.by_rank.items()):
        await stream.between_batches()
        if worker.log_positions[rank] and not worker.removed:
            name = offered.names[rank] = secrets.token_hex(8)
            if stream.lost:
                offered.gaps[rank] = (time.monotonic() - stream.lost[0], stream.lost[1])
            chunks = capture(stream, None, worker.log_positions[rank])
            await link.write_list(f"handover:{name}", chunks, _KEPT_SECONDS)
    send(offered)


async def take(link: Link, worker: Worker, offered: Offered) -> list[int]:
    """Load the offered ranks, and return their positions in the log.

    Raises `BadSnapshot` if Redis has lost any of it.
    """
    positions = []
    for rank, name in offered.names.items():
        snapshot = await _collect(link, name)
        if worker.removed or worker.followers:
            break
        stream = worker.streams.get(rank)
        for _ in snapshot.load_into(stream):
            await asyncio.sleep(0)
        if not snapshot.is_loaded:
            break
        worker.log_positions[rank] = snapshot.bookmark
        positions.append(snapshot.bookmark)
        gap = offered.gaps.get(rank)
        stream.lost = (time.monotonic() - gap[0], gap[1]) if gap else None
    return positions


async def _collect(link: Link, name: str) -> Snapshot:
    reader = SnapshotReader()
    while chunk := await link.run(link.redis.lpop(link.key(f"handover:{name}"))):
        reader.feed(chunk)
    return reader.finish()
