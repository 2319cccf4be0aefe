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


def agents(sessions=40, turns=25, first=20_000, growth=1500, output=100, pause=5.0):
    """Each session resends a growing prompt. All begin with one system prompt of two blocks."""
    rng, ids, requests = random.Random(1), itertools.count(100), []
    for session in range(sessions):
        length, blocks = round(first * rng.uniform(0.7, 1.3)), [0, 1]
        for _ in range(turns):
            blocks = [*blocks, *itertools.islice(ids, length // TRACE_BLOCK - len(blocks))]
            delay = 1000 * pause * rng.lognormvariate(-0.3, 0.8)
            requests.append(TraceRequest(None, length, output, blocks, session, delay))
            length += rng.randint(0, 2 * growth)
    return requests
