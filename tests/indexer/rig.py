"""One rank of an index, fed through the wire format."""

import asyncio
import time

from indexer.blocks.index import Index, Matcher
from indexer.blocks.rank import EngineTraits
from indexer.blocks.tables import EXPECTED, NO_MATCH
from indexer.events.decode import decode_batch
from indexer.ingest import snapshot
from indexer.ingest.keyed import as_keys_in_slices
from indexer.ingest.stream import Stream
from indexer.kernel.packed import pack_tokens
from indexer.keys.prompt import Media, Prompt
from tests.support.events import batch


def text(number, length):
    """Tokens that no other number's text shares."""
    return list(range(number * 100_000, number * 100_000 + length))


def prompt_of(token_ids, lora_name=None, cache_salt=None, media=()):
    media = [Media(**item) if isinstance(item, dict) else Media(*item) for item in media]
    return Prompt(pack_tokens(token_ids), lora_name, cache_salt, media)


def match(index, stream, prompt):
    return Matcher(index, index.ranks.values()).match(prompt).get(stream.rank.id, NO_MATCH)


def as_keys(events, rank):
    return [event for part in as_keys_in_slices(events, rank) for event in part]


class Rig:
    """Questions get one more token, so that every block of the given ones can be a hit."""

    def __init__(self, index=None, stream=None, **traits):
        self.index = Index() if index is None else index
        self.stream = stream or Stream(self.index, EngineTraits(**traits))
        self.rank = self.stream.rank

    def send(self, *events, seq=None, now=0.0):
        return self.send_payload(batch(*events), seq, now)

    def send_payload(self, payload, seq=None, now=0.0):
        seq = self.stream.next_seq if seq is None else seq
        applied, skipped = self.stream.apply(decode_batch(payload), seq, now)
        return applied, sum(skipped.values())

    def views(self, tokens, **identity):
        return match(self.index, self.stream, prompt_of([*tokens, 0], **identity))

    def tiers(self, tokens, **identity):
        return self.views(tokens, **identity)[:EXPECTED]

    def cached(self, tokens, **identity):
        return self.tiers(tokens, **identity)[-1]

    def expected(self, tokens, **identity):
        return self.views(tokens, **identity)[EXPECTED]

    def saved(self):
        return b"".join(snapshot.capture(self.stream, None))

    def load(self, data):
        for _ in read_snapshot(data).load_into(self.stream):
            pass
        return self


def read_snapshot(data, piece=1 << 16):
    reader = snapshot.SnapshotReader()
    for at in range(0, len(data), piece):
        reader.feed(data[at : at + piece])
    return reader.finish()


def sweep(index):
    while index.radix_tables.sweep():
        pass


async def until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.002)
