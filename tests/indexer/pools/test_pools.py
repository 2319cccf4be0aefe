"""Shared pools, against a master that answers as the recorded one did."""

import asyncio
import json
import time
from collections import Counter

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from pydantic import ValidationError

from indexer.pools import master as master_module
from indexer.pools import pool as pool_module
from indexer.pools.layout import PoolLayout, Shard, grouped_hash, pool_key
from indexer.pools.master import PoolMaster
from indexer.pools.pool import PRESENT_SECONDS, Pool
from tests.indexer.rig import Rig, prompt_of, text, until
from tests.support.captures import read_lines
from tests.support.events import removed, stored

VECTORS = [line for line in read_lines("other/pool_key_vectors.jsonl") if "version" in line]
RECORDED = next(
    json.loads(line["body"])
    for line in read_lines("other/mooncake.jsonl")
    if line.get("path", "").startswith("/batch_query_keys")
)
(ABSENT_KEY, ABSENT), (PRESENT_KEY, PRESENT) = RECORDED["data"].items()
A = text(1, 64)
HASHES = [bytes([number]) * 32 for number in range(1, 5)]
PROMPT = prompt_of([*A, 0])


def layout_of(master="http://127.0.0.1:1", **fields):
    return PoolLayout(master=master, model="llama", **fields)


def naming_of(vector):
    return "grouped" if vector["version"] == "v0.23.0" else "last-hash"


def vectors(*kinds):
    return pytest.mark.parametrize("vector", [v for v in VECTORS if v["kind"] in kinds])


def learnt(layout, hashes=HASHES, http=None):
    """A pool that has seen A on a GPU, which has since evicted it."""
    pool = PoolMaster(layout, http, Counter())
    Rig(pool=pool).send(stored(hashes, A[: 16 * len(hashes)]), removed(hashes))
    return pool


def test_every_kind_of_vector_is_covered():
    kinds = {"pool_key", "layer_key", "grouped_hash", "chunk_keys"}
    assert ({vector["kind"] for vector in VECTORS}, len(VECTORS)) == (kinds, 20)


@vectors("pool_key", "layer_key")
def test_keys_equal_ascend_stores(vector):
    given = vector["input"]
    shard = Shard(*(given[name] for name in Shard._fields[:-1]), given.get("layer_id"))
    assert pool_key(given["model"], shard, 0, "default", given["chunk_hash"]) == vector["key"]


@vectors("grouped_hash")
def test_chunk_names_equal_ascend_stores(vector):
    layout = layout_of(chunk_naming=naming_of(vector))
    if len(vector["input"][0]) == 64:
        assert layout.chunk_name([bytes.fromhex(x) for x in vector["input"]]) == vector["output"]
    elif layout.chunk_naming == "last-hash":
        name = layout.chunk_name([x.encode() for x in vector["input"]])
        assert bytes.fromhex(name).decode() == vector["output"]
    if layout.chunk_naming == "grouped":
        hashes = [bytes.fromhex(x) if len(x) == 64 else x.encode() for x in vector["input"]]
        assert grouped_hash(hashes).hex() == vector["output"]


@vectors("chunk_keys")
def test_a_prompts_chunks_equal_ascend_stores(vector):
    given = vector["input"]
    group = {"block_size": given["block_size"], "family": given["cache_family"]}
    layout = layout_of(chunk_naming=naming_of(vector), groups=[group])
    pool = learnt(layout, [bytes.fromhex(x) for x in given["block_hashes"]])
    (chunks,) = pool.chunks_of(PROMPT)
    assert [layout.keys_of(*chunk) for chunk in chunks] == [[key] for *_, key in vector["output"]]


def test_our_keys_are_those_that_the_real_master_was_asked_for():
    assert layout_of(tp_size=2).keys_of(0, PRESENT_KEY[-64:])[1] == PRESENT_KEY


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        ({"tp_size": 4, "pp_size": 2}, 8),
        ({"tp_size": 4, "kv_heads": 1}, 1),
        ({"tp_size": 4, "kv_heads": 1, "groups": [{"kind": "mamba"}]}, 4),
        ({"tp_size": 2, "pp_size": 2, "layers": 3}, 6),
    ],
)
def test_a_chunk_has_a_key_for_each_rank_and_layer(fields, keys):
    assert len(set(layout_of(**fields).keys_of(0, "ab"))) == keys


def test_a_layout_with_too_many_keys_to_check_is_refused():
    with pytest.raises(ValidationError, match="keys a chunk"):
        layout_of(tp_size=256, layers=256)


def test_short_hashes_name_no_chunk_and_are_reported():
    pool = learnt(layout_of(), [1, 2, 3, 4])
    assert (pool.chunks_of(PROMPT), pool.saw_short_hashes) == ([[]], True)


def test_remembered_hashes_are_bounded_and_a_prefix_in_use_stays(monkeypatch):
    monkeypatch.setattr(pool_module, "MAX_REMEMBERED_HASHES", 6)
    pool = Pool(layout_of())
    rig = Rig(pool=pool)
    rig.send(stored(HASHES, A))
    for number in range(10, 20):
        rig.send(stored([bytes([number]) * 32], text(number, 16)))
        assert len(pool.chunks_of(PROMPT)[0]) == 4
    assert pool.chunks_of(prompt_of(text(10, 16))) == [[]]


def test_the_pools_own_store_events_claim_nothing_for_the_worker():
    rig = Rig(pool=Pool(layout_of()))
    rig.send(stored(HASHES, A), stored(HASHES, A, medium="cpu"), removed(HASHES))
    assert rig.cached(A) == 0


class Mooncake:
    def __init__(self, http):
        self.keys, self.queries, self.failure, self.http = set(), 0, None, http
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def answer(self, request):
        self.queries += 1
        await self.may_answer.wait()
        if self.failure:
            return web.Response(**self.failure)
        asked = request.query["keys"].split(",")
        data = {key: PRESENT if key in self.keys else ABSENT for key in asked}
        return web.json_response(RECORDED | {"data": data})

    def filled(self, **fields):
        pool = learnt(layout_of(self.url, **fields), http=self.http)
        for chunks in pool.chunks_of(PROMPT):
            self.keys.update(key for chunk in chunks for key in pool.layout.keys_of(*chunk))
        return pool

    def evict(self, master, group, block):
        self.keys.remove(master.layout.keys_of(group, HASHES[block].hex())[-1])


@pytest.fixture
async def mooncake(monkeypatch):
    monkeypatch.setattr(master_module, "WAIT_SECONDS", 10.0)
    async with aiohttp.ClientSession() as http:
        mock, app = Mooncake(http), web.Application(handler_args={"max_line_size": 1 << 16})
        app.router.add_get("/batch_query_keys", mock.answer)
        async with TestServer(app, host="127.0.0.1") as server:
            mock.url = str(server.make_url("/"))
            yield mock


async def confirmed(master, prompt=PROMPT):
    await master.confirm(prompt)
    return master.tokens(prompt, time.monotonic())


async def test_a_prefix_counts_once_confirmed_and_until_the_claim_expires(mooncake):
    master = mooncake.filled(tp_size=2)
    assert master.tokens(PROMPT, time.monotonic()) == 0
    assert await confirmed(master) == 64
    assert (await confirmed(master, prompt_of(A)), mooncake.queries) == (63, 1)
    assert await confirmed(master, prompt_of(A, cache_salt="s")) == 0
    assert master.tokens(PROMPT, time.monotonic() + PRESENT_SECONDS) == 0


@pytest.mark.parametrize("fields", [{"tp_size": 2}, {"pp_size": 2}, {"tp_size": 8, "layers": 20}])
async def test_one_missing_rank_or_layer_ends_the_prefix(mooncake, fields):
    master = mooncake.filled(**fields)
    mooncake.evict(master, 0, 2)
    assert await confirmed(master) == 32


@pytest.mark.parametrize(("evicted", "tokens"), [((1, 1), 64), ((1, 3), 32), ((0, 3), 32)])
async def test_groups_agree_on_a_boundary_and_a_state_is_needed_only_there(
    mooncake, evicted, tokens
):
    master = mooncake.filled(groups=[{}, {"kind": "mamba", "block_size": 32}])
    mooncake.evict(master, *evicted)
    assert await confirmed(master) == tokens


async def test_a_slow_master_holds_no_request_and_serves_the_next(mooncake, monkeypatch):
    monkeypatch.setattr(master_module, "WAIT_SECONDS", 0.001)
    master = mooncake.filled()
    mooncake.may_answer.clear()
    assert [await confirmed(master), await confirmed(master)] == [0, 0]
    mooncake.may_answer.set()
    await until(lambda: master.tokens(PROMPT, time.monotonic()) == 64)
    assert (master.outcomes["late"], mooncake.queries) == (2, 1)


@pytest.mark.parametrize(
    "failure",
    [{"status": 500}, {"text": "<html>"}, {"text": "{}"}, {"body": b'{"data":{"\xff":1}}'}],
)
async def test_a_failing_master_is_reported_and_left_alone_for_a_while(mooncake, failure):
    master, mooncake.failure = mooncake.filled(), failure
    assert [await confirmed(master), await confirmed(master)] == [0, 0]
    assert (master.outcomes["failed"], master.outcomes["skipped"], mooncake.queries) == (1, 1, 1)
    assert master.error
