"""Batches as large as engines make them, which are decoded and applied in slices."""

import asyncio

import msgspec
import pytest

from indexer.blocks.index import Index
from indexer.blocks.rank import EngineTraits
from indexer.events.decode import decode_batch
from indexer.events.slices import SLICE_BLOCKS, in_slices
from indexer.ingest.stream import Stream
from tests.support.events import batch, json_batch, removed, stored

PATH = "/v1/workers/a/events"
BLOCKS = 300_000


@pytest.mark.parametrize("encode", [batch, json_batch])
@pytest.mark.parametrize("has_redis", [False, True])
async def test_a_long_prompt_and_its_evictions_each_take_one_number(
    start_router, request, encode, has_redis
):
    shared = {"redis_url": request.getfixturevalue("redis_server").url} if has_redis else {}
    routers = [await start_router(**shared) for _ in range(1 + has_redis)]
    writer, reader = routers[0], routers[-1]
    await writer.add("a")
    names = range(1, BLOCKS + 1)
    store = encode(stored(names, range(BLOCKS), cache_salt="s"))
    assert await writer.ok("POST", f"{PATH}?seq=0", store) == {"applied": 1, "skipped": 0}
    assert await writer.ok("POST", f"{PATH}?seq=0", store) == {"applied": 0, "skipped": 0}
    assert await writer.overlap(range(BLOCKS + 1), cache_salt="s") == {"a": BLOCKS}
    # Removals from alternating groups cannot be merged into one event.
    evictions = [removed([name], group_idx=n) for name in names[-10_000:] for n in (0, 1)]
    answer = await writer.ok("POST", f"{PATH}?seq=1", encode(*evictions))
    assert answer == {"applied": 20_000, "skipped": 0}
    await reader.until(
        lambda: reader.overlap(range(BLOCKS + 1), cache_salt="s"), {"a": BLOCKS - 10_000}
    )
    assert "events_lost" not in await reader.problems("a")


def long_batch():
    return decode_batch(batch(stored(range(1, 3 * SLICE_BLOCKS + 1), range(3 * SLICE_BLOCKS))))


async def test_a_small_batch_waits_for_the_large_one_before_it():
    stream = Stream(Index(), EngineTraits())
    last = decode_batch(batch(removed([3 * SLICE_BLOCKS])))
    await asyncio.gather(
        stream.push_in_slices(long_batch(), 0, None), stream.push_in_slices(last, 1, None)
    )
    assert (stream.rank.main_group.blocks, stream.last_seq) == (3 * SLICE_BLOCKS - 1, 1)


async def test_a_begun_batch_is_whole_before_a_snapshot_even_if_its_push_is_cancelled():
    stream = Stream(Index(), EngineTraits())
    push = asyncio.create_task(stream.push_in_slices(long_batch(), 0, None))
    await asyncio.sleep(0)
    assert stream.rank.main_group.blocks == SLICE_BLOCKS
    push.cancel()
    await stream.between_batches()
    assert (stream.rank.main_group.blocks, push.cancelled()) == (3 * SLICE_BLOCKS, True)


def test_each_piece_of_a_long_event_keeps_its_own_digests_and_extra_keys():
    digests = [n.to_bytes(32, "big") for n in range(SLICE_BLOCKS + 2)]
    keys = [None] * SLICE_BLOCKS + [["x"], ["y"]]
    events = decode_batch(batch(stored(digests, range(len(digests)), extra_keys=keys))).events
    _, [piece] = in_slices(events)
    assert piece.extra_keys == [["x"], ["y"]]
    assert msgspec.msgpack.decode(piece.wire_hashes) == digests[-2:]
