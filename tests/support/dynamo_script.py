"""One script of calls to a Dynamo-style indexer. Run it on Dynamo to record the answers again:

python -m tests.support.dynamo_script URL > tests/captures/other/dynamo_indexer.json
"""

import asyncio
import json
import re
import sys

from indexer.kernel import xxh3
from indexer.kernel.packed import pack_tokens
from tests.support.events import cleared, removed, stored
from tests.support.publisher import Publisher
from tests.support.router import Client, eventually

TOKENS = list(range(1, 14))
_HASHES = [(xxh3(pack_tokens(TOKENS[n : n + 4]), 1337) + 2**63) % 2**64 - 2**63 for n in (0, 4)]
_MARKER = [900, 901, 902]


class _Script:
    def __init__(self, client):
        self._client, self.answers = client, {}

    async def call(self, note, path, body=None, type="application/json"):
        """Errors are compared by status and form, not by their words."""
        reply = await self._client.call(
            "GET" if body is None else "POST", path, body, {"content-type": type}
        )
        text = re.sub(r"tcp://127.0.0.1:\d+", "ENDPOINT", reply.body.decode())
        answer = json.loads(text) if "json" in reply.headers.get("content-type", "") else bool(text)
        if isinstance(answer, list):
            answer.sort(key=lambda worker: worker["instance_id"])
        elif reply.status >= 400 and isinstance(answer, dict):
            answer = {name: kind.__class__.__name__ for name, kind in answer.items()}
        self.answers[note] = [reply.status, answer]

    async def register(self, note, id, endpoint, **fields):
        body = {"instance_id": id, "endpoint": endpoint, "model_name": "m", "block_size": 4}
        await self.call(note, "/register", body | fields)

    async def query(self, note, tokens=TOKENS, **fields):
        await self.call(note, "/query", {"model_name": "m", "token_ids": tokens, **fields})

    async def publish(self, publisher, *events, group="default"):
        """A marker block in a later batch shows when these have been applied."""
        await eventually(publisher.subscribed.is_set)
        name = (
            1000 * publisher.publish(*events) + int(publisher.endpoint.rpartition(":")[2]) * 10**6
        )
        publisher.publish(stored([name], marker := [*_MARKER, name % 2**31]))
        body = {"model_name": "m", "token_ids": marker, "routing_group": group}

        async def is_applied():
            return bool((await self._client.ok("POST", "/query", body))["scores"])

        await eventually(is_applied)
        await asyncio.sleep(0.05)  # Dynamo applies slower tiers on other threads

    async def run(self, one, one_more, two, grouped):
        await self.call("health", "/health")
        await self.call("no workers", "/workers")
        await self.query("no model yet")
        await self.register("second rank first", 1, one_more.endpoint, dp_rank=1)
        await self.register("first rank", 1, one.endpoint)
        await self.register("another instance", 2, two.endpoint)
        await self.register("another group", 3, grouped.endpoint, routing_group="g")
        await self.register("repeated", 1, one.endpoint)
        await self.register("same id, other model", 1, one.endpoint, model_name="n")
        await self.register("other block size", 4, one.endpoint, block_size=8)
        await self.register("bad endpoint", 4, "nowhere")
        await self.publish(
            one, stored([1, 2], TOKENS[:8]), stored([3], TOKENS[8:12], 2, medium="CPU_PINNED")
        )
        await self.publish(one_more, stored([1], TOKENS[:4]))
        tagged = stored([8], TOKENS[:4], extra_keys=[["dynamo-cache-salt:t"]])
        await self.publish(
            two, stored([1, 2, 3], TOKENS[:12]), stored([7], TOKENS[:4], lora_name="a"), tagged
        )
        await self.publish(grouped, stored([1], TOKENS[:4]), group="g")
        await self.call("workers", "/workers")
        await self.call("workers of a group", "/workers?model_name=m&routing_group=g")
        await self._queries()
        await self.publish(two, removed([3]))
        await self.query("after a removal")
        await self.publish(two, cleared())
        await self.query("after a clear")
        await self._where_dynamo_is_wrong(two)
        for note, fields in [
            ("an unknown rank", {"routing_group": "default", "dp_rank": 5}),
            ("one rank", {"routing_group": "default", "dp_rank": 1}),
            ("a rank without its group", {"dp_rank": 5}),
            ("nothing", {}),
        ]:
            body = {"instance_id": 1, "model_name": "m", **fields}
            await self.call(f"unregister {note}", "/unregister", body)
            await asyncio.sleep(0.05)
            await self.query(f"after unregistering {note}")
        await self.call("workers in the end", "/workers")

    async def _queries(self):
        await self.query("query")
        await self.query("whole blocks", TOKENS[:8])
        await self.query("empty", [])
        await self.query("no match", [5, 5, 5, 5])
        await self.query("adapter", lora_name="a")
        await self.query("tagged salt", cache_salt="t")
        await self.query("group", routing_group="g")
        await self.query("unknown group", routing_group="h")
        await self.query("negative token", [-1])
        await self.call("broken JSON", "/query", b"{")
        await self.call("missing field", "/query", {})
        await self.call("other content type", "/query", b"{}", "text/plain")
        by_hash = {"model_name": "m", "block_hashes": _HASHES}
        await self.call("by hash", "/query_by_hash", by_hash)
        await self.call("by hash, salted", "/query_by_hash", by_hash | {"cache_salt": "t"})

    async def _where_dynamo_is_wrong(self, publisher):
        await self.publish(publisher, stored([20], [20] * 4, extra_keys=[["stock"]]))
        await self.query("wrong: a stock salt, asked without it", [20] * 4)
        await self.query("wrong: a stock salt, asked with it", [20] * 4, cache_salt="stock")
        await self.publish(publisher, stored([21], [21] * 4), stored([21], [21] * 4), removed([21]))
        await self.query("wrong: one of two copies removed", [21] * 4)
        await self.publish(publisher, stored([bytes(32)], [22] * 4))
        await self.query("wrong: a 32-byte hash", [22] * 4)
        await self.publish(publisher, {"type": "Novel"}, stored([23], [23] * 4))
        await self.query("wrong: beside an unknown event", [23] * 4)


async def answers_of(client):
    publishers = [Publisher(replay=False, rank=rank) for rank in (0, 1, 0, 0)]
    try:
        script = _Script(client)
        await script.run(*publishers)
        return script.answers
    finally:
        for publisher in publishers:
            publisher.close()


async def _main(url):
    client = Client(url)
    async with client.http:
        await eventually(lambda: client.get("/health"))
        lines = (
            f"{json.dumps(n)}: {json.dumps(a, sort_keys=True)}"
            for n, a in (await answers_of(client)).items()
        )
        print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
