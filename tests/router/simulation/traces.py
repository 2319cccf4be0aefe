"""Generated traces."""

import itertools
import random

from router.telemetry.trace import TRACE_BLOCK, TraceRequest


def _arrivals_ms(rng, count):
    return itertools.accumulate(rng.expovariate(1e-3) for _ in range(count))


def one_system_prompt(count=400, tail=7000):
    rng, ids, length = random.Random(1), itertools.count(100), 2500 + tail
    shared = list(range(2500 // TRACE_BLOCK))
    own = length // TRACE_BLOCK - len(shared)
    return [
        TraceRequest(at, length, 200, [*shared, *itertools.islice(ids, own)])
        for at in _arrivals_ms(rng, count)
    ]


def chats(count=600, open_chats=60):
    """Each turn repeats the whole chat so far. A chat lasts about eight turns."""
    rng, ids, requests = random.Random(1), itertools.count(100), []
    histories = {}
    for at in _arrivals_ms(rng, count):
        chat = rng.randrange(open_chats)
        if chat not in histories or rng.random() < 0.12:
            histories[chat] = (rng.randint(1024, 7000), [0, 1])
        length, blocks = histories[chat]
        length, output = length + rng.randint(100, 1500), rng.randint(50, 500)
        blocks = [*blocks, *itertools.islice(ids, length // TRACE_BLOCK - len(blocks))]
        requests.append(TraceRequest(at, length, output, blocks))
        histories[chat] = (length + output, blocks)
    return requests
