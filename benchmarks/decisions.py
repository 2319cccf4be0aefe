"""Ingest, memory and decisions, beside NVIDIA Dynamo's selector and indexer."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import msgspec
import zmq

from benchmarks.processes import serving, wait_until
from benchmarks.workload import BLOCK, PAGE, Publishers, Workload, tokens_of

PROMPT_LENGTHS = (256, 8192, 32768)
KVROUTER = [sys.executable, "-m", "api", "serve"]
_PORT = 8090
_BURST = 100
_FLOOD_BLOCKS_PER_SECOND = 1_000_000


class Kvrouter:
    name, path, model_field, command = "kvrouter", "/v1/route", "model", KVROUTER

    def register(self, server, worker, endpoint):
        server.call("/v1/workers", {"id": str(worker), "model": "m", "events": endpoint})

    def overlaps(self, server, tokens):
        workers = server.call("/v1/overlap", {"model": "m", "token_ids": tokens})["workers"]
        return {int(id): found["tokens"] for id, found in workers.items()}


class DynamoIndexer:
    name, path, model_field = "Dynamo indexer", "/query", "model_name"

    def __init__(self, python):
        self.command = [python, "-m", "dynamo.indexer"]

    def register(self, server, worker, endpoint):
        body = {"instance_id": worker, "endpoint": endpoint, "model_name": "m", "block_size": BLOCK}
        server.call("/register", body)

    def overlaps(self, server, tokens):
        scores = server.call("/query", {"model_name": "m", "token_ids": tokens})["scores"]
        return {int(id): ranks["0"] for id, ranks in scores.items()}


class DynamoSelector:
    name, path, model_field = "Dynamo selector", "/select", "model_name"

    def __init__(self, python):
        self.command = [python, "-m", "dynamo.select_service"]

    def register(self, server, worker, endpoint):
        body = {"worker_id": worker, "model_name": "m", "block_size": BLOCK}
        body |= {"endpoint": f"http://127.0.0.1:{20000 + worker}", "max_num_batched_tokens": 8192}
        body |= {"data_parallel_start_rank": 0, "data_parallel_size": 1}
        server.call("/workers", body | {"kv_events_endpoints": {"0": endpoint}})

    def overlaps(self, server, tokens):
        rows = server.call("/overlap_scores", {"model_name": "m", "token_ids": tokens})["workers"]
        return {row["worker_id"]: BLOCK * row["device_blocks"] for row in rows}


@contextmanager
def _following(contender, workers):
    with zmq.Context() as context, serving(contender.command, _PORT, DYN_LOG="error") as server:
        context.set(zmq.MAX_SOCKETS, 4 * workers + 16)
        with closing(Publishers(context, workers)) as publishers:
            for worker, endpoint in enumerate(publishers.endpoints):
                contender.register(server, worker, endpoint)
            publishers.await_subscribers()
            yield server, publishers


def _settle(contender, server, publishers, number):
    """A block that every worker stores last shows when all before it has been applied."""
    tokens = [150_000 + number] * BLOCK
    event = {"type": "BlockStored", "block_hashes": [number], "parent_block_hash": None}
    event |= {"token_ids": tokens, "block_size": BLOCK, "lora_id": None, "medium": "GPU"}
    for worker in range(workers := len(publishers.endpoints)):
        publishers.send(worker, msgspec.msgpack.encode([0.0, [event], 0]))
    wait_until(
        lambda: sum(contender.overlaps(server, [*tokens, 0]).values()) == BLOCK * workers, "events"
    )


def _ingest(contender, server, publishers, workload):
    for start in range(0, len(workload.batches), _BURST):
        for worker, payload in workload.batches[start : start + _BURST]:
            publishers.send(worker, payload)
        _settle(contender, server, publishers, 1 + start)


def _check(contender, server, workload):
    for prompt in workload.prompts[:: len(workload.prompts) // 50]:
        found, truth = contender.overlaps(server, [*tokens_of(prompt), 0]), workload.truth(prompt)
        if [found.get(worker, 0) for worker in range(len(truth))] != truth:
            raise SystemExit(f"{contender.name} answered {found}; the truth is {truth}.")


def _ask(contender, server, workload, length):
    bodies = [{contender.model_field: "m", "token_ids": x} for x in workload.questions(length)]
    return server.load(contender.path, bodies)


def costs(contender, workload):
    with _following(contender, len(workload.caches)) as (server, publishers):
        cpu, rss = server.cpu_seconds, server.rss_bytes
        _ingest(contender, server, publishers, workload)
        figures = {
            "ingest_ns": 1e9 * (server.cpu_seconds - cpu) / workload.block_events,
            "bytes_per_block": (server.rss_bytes - rss) / workload.resident_blocks,
            "start_mb": rss / 1e6,
        }
        _check(contender, server, workload)
        for length in PROMPT_LENGTHS:
            figures[f"decision_{length}_us"] = _ask(contender, server, workload, length).cpu_us
        return figures


def large_fleet_cost(contender, workload):
    with _following(contender, len(workload.caches)) as (server, publishers):
        _ingest(contender, server, publishers, workload)
        _check(contender, server, workload)
        return {"decision_512_workers_us": _ask(contender, server, workload, 8192).cpu_us}


def latency_under_flood(contender, workload):
    """One caller asks about the workload's prompts while its batches arrive at a fixed pace."""
    seconds_per_batch = workload.block_events / len(workload.batches) / _FLOOD_BLOCKS_PER_SECOND
    prompts = [prompt for prompt in workload.prompts[::20] if len(prompt) * PAGE >= 8192]
    bodies = [{contender.model_field: "m", "token_ids": tokens_of(p)[:8192]} for p in prompts]

    def flood():
        for number, (worker, payload) in enumerate(workload.batches):
            time.sleep(max(0.0, started + number * seconds_per_batch - time.monotonic()))
            publishers.send(worker, payload)
        _settle(contender, server, publishers, 1)
        return workload.block_events / (time.monotonic() - started)

    with (
        _following(contender, len(workload.caches)) as (server, publishers),
        ThreadPoolExecutor() as pool,
    ):
        started, seconds = time.monotonic(), int(seconds_per_batch * len(workload.batches)) - 1
        rate = pool.submit(flood)
        load = server.load(contender.path, bodies, seconds, connections=1)
        return {
            "flood_p50_ms": load.p50_ms,
            "flood_p99_ms": load.p99_ms,
            "flood_blocks_per_second": rate.result(),
        }


def measure(peer_python):
    contenders = [Kvrouter()]
    contenders += [DynamoSelector(peer_python), DynamoIndexer(peer_python)] if peer_python else []
    usual, large = Workload(8, 2500, 2000), Workload(512, 1500, 2000, longest_opening=24)
    long = Workload(8, 7500, 2000)
    results = {contender.name: costs(contender, usual) for contender in contenders}
    for contender in contenders[:2]:
        results[contender.name] |= large_fleet_cost(contender, large)
        results[contender.name] |= latency_under_flood(contender, long)
    return results
