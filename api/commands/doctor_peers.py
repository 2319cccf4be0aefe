"""`kvrouter doctor --peer-port`: has each engine pull a prompt from another."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from itertools import cycle

from msgspec import Struct

from api.commands.doctor import REPLY_SECONDS, WAIT_SECONDS, Finding, report, serving, until
from indexer import Prompt
from indexer.kernel import pack_tokens
from router.engines.client import CallFailed, describe
from router.engines.peer_pull import FIXED_IN, PEER_FIX
from router.engines.text import Json
from router.fleet.worker import Target, Worker
from router.scheduling.decision import Decision, Question
from router.service.service import Service

_BLOCKS, _LEAST_TOKENS = 4, 256
_PLAIN_TOKENS = range(1000, 5000)  # Vocabularies keep their special tokens at the ends.


class _PulledDetails(Struct):
    cached_tokens: int = 0


class _PulledUsage(Struct):
    prompt_tokens_details: _PulledDetails | None = None


class _PulledChoice(Struct):
    text: str


class _Completion(Struct):
    choices: list[_PulledChoice]
    usage: _PulledUsage


async def examine_pulls(urls: list[str], ports: list[int], key: str | None) -> bool:
    specs = [
        {"url": url, "peer": {"group": "doctor", "port": port}}
        for url, port in zip(urls, cycle(ports))
    ]
    async with serving({"workers": specs, "worker_key": key}) as service:
        workers = list(service.fleet.workers.values())
        await until(lambda: service.ready and all(w.can_serve_pulls for w in workers), WAIT_SECONDS)
        passed = True
        for source, puller in zip(workers, [*workers[1:], workers[0]], strict=True):
            title = f"{puller.id} pulls from {source.id}"
            passed &= await report(title, _findings(service, source, puller))
        return passed


async def _findings(service: Service, source: Worker, puller: Worker) -> AsyncIterator[Finding]:
    if obstacle := _why_no_pair(source, puller) or await _why_closed(source):
        yield Finding("FAIL", "pull", obstacle)
        return
    try:
        async for finding in _pull(service, source, puller):
            yield finding
        assert puller.client is not None
        build = await puller.engine.read_build(puller.client, WAIT_SECONDS)
    except CallFailed as error:
        yield Finding("FAIL", "pull", f"{error}. Check the engines' logs.")
        return
    if build.is_before(FIXED_IN):
        hazard = "one pull from a peer that has just stopped blocks its later pulls"
        yield Finding("note", "release", f"in {build.version}, {hazard}. Run {FIXED_IN} or later.")


def _why_no_pair(source: Worker, puller: Worker) -> str | None:
    for worker in (source, puller):
        if not (worker.can_serve_pulls and worker.followers):
            return f"{worker.id} must be up and send events. Mend its own checks first."
        if not worker.peer_group:
            return f"only vLLM can pull, and {worker.id} is {worker.engine.name}."
    if source.model != puller.model:
        return f"they serve {source.model} and {puller.model}. Give workers of one model."
    if source.targets[0].index.shape != puller.targets[0].index.shape:
        return "their blocks differ in size. Start both with the same --block-size."
    return None


async def _why_closed(source: Worker) -> str | None:
    """A pull from a closed port takes 30 s, and can block the puller, so it is never tried."""
    assert source.spec.peer is not None
    host = source.spec.host
    for target in source.targets:
        port = source.spec.peer.port + target.rank
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                _, writer = await asyncio.open_connection(host, port)
        except (OSError, OverflowError) as error:
            return f"port {port} of {host} is not open: {describe(error)}. {PEER_FIX}"
        writer.close()
    return None


async def _pull(service: Service, source: Worker, puller: Worker) -> AsyncIterator[Finding]:
    length = max(_LEAST_TOKENS, _BLOCKS * source.targets[0].index.shape.block_size) + 1
    tokens = random.choices(_PLAIN_TOKENS, k=length)
    body = {"model": source.model, "prompt": tokens, "max_tokens": 4, "temperature": 0}
    others = service.fleet.workers.keys() - {puller.id}
    prompt = Prompt(pack_tokens(tokens))
    question = Question(puller.model or "", prompt, exclude=others, may_pull=True)

    def decide() -> Decision:
        return service.scheduler.decide(question, time.monotonic())

    own = await _complete(source.targets[0], body)
    await until(lambda: decide().context.is_cached, WAIT_SECONDS)
    decision = decide()
    if not decision.pull:
        fix = "Give it a CPU tier with self_describing_kv_events, as docs/rolling-engines.md shows."
        yield Finding("FAIL", "tier", f"{source.id} announced no blocks in a CPU tier. {fix}")
        return
    hint = {"kv_transfer_params": decision.transfer_params()}
    pulled = await _complete(decision.target, body | hint)
    cached = (pulled.usage.prompt_tokens_details or _PulledDetails()).cached_tokens
    counts = f"predicted {decision.overlap_tokens} cached tokens, and the engine had {cached}"
    if cached < decision.overlap_tokens:
        alike = "Both need the same model name, KV layout and prefix hashing."
        yield Finding("FAIL", "pull", f"{counts}. {PEER_FIX} {alike}")
    elif pulled.choices != own.choices:
        advice = "Rounding can do that, but so do other weights, which need another `group`."
        yield Finding("note", "pull", f"{counts}, but its text differs. {advice}")
    else:
        yield Finding("ok", "pull", f"{counts}, with the same text")


async def _complete(target: Target, body: Json) -> _Completion:
    assert target.worker.client is not None
    client = target.worker.client
    return await client.json("/v1/completions", _Completion, body, REPLY_SECONDS, **target.pin)
