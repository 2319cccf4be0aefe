"""Gives a replica the index of pushed batches that Redis lost, from a replica that applied them."""

import secrets
from collections.abc import Callable

from indexer.ingest.snapshot import Reader, Snapshot, capture
from router.fleet.worker import Worker
from router.replicas.link import Link
from router.replicas.messages import Message, Offered

_KEPT_SECONDS = 60
_TURN_MILLISECONDS = 900


async def offer(link: Link, worker: Worker, to: str, send: Callable[[Message], None]) -> None:
    """Of the replicas that could, the first to ask does it."""
    turn = link.key(f"handover-turn:{worker.identity}:{to}")
    if not await link.run(link.redis.set(turn, link.replica, px=_TURN_MILLISECONDS, nx=True)):
        return
    names = {}
    for rank, stream in list(worker.streams.by_rank.items()):
        if stream.position[0] and not worker.removed:
            names[rank] = secrets.token_hex(8)
            key = link.key(f"handover:{names[rank]}")
            for chunk in capture(stream, None):
                await link.together(("RPUSH", key, chunk), ("EXPIRE", key, _KEPT_SECONDS))
    send(Offered(to, worker.id, worker.identity, names))


async def collect(link: Link, name: str) -> Snapshot:
    """Raises `BadSnapshot` if Redis has lost any of it."""
    reader, key = Reader(), link.key(f"handover:{name}")
    while chunk := await link.run(link.redis.lpop(key)):
        reader.feed(chunk)
    return reader.finish()
