"""`kvrouter doctor`: puts one engine behind a real router, and checks each link in the chain."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Literal, NamedTuple

from pydantic import ValidationError
from rich.console import Console

from api.commands.remote import plain
from indexer import NO_MATCH, Prompt
from router.engines.apis import QUESTION_APIS
from router.engines.client import CallFailed, WorkerClient
from router.engines.text import Json, PromptText
from router.engines.usage import Usage, UsageReader
from router.errors import CannotStart, explained
from router.fleet.worker import Worker
from router.membership.salt_check import SaltCheck, complaint_about
from router.options import RouterOptions
from router.prompts.request import CacheIdentity
from router.service.service import Service
from router.telemetry.problems import problems_of, why_unconnected

WAIT_SECONDS = 5.0
_LOAD_SECONDS = 30.0
REPLY_SECONDS = 120.0
_LEAST_WORDS = 150
_STYLES = {"ok": "green", "note": "yellow", "FAIL": "bold red"}


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    check: str
    detail: str


async def examine_all(
    urls: list[str], key: str | None, tokenizer: str | None, events: str | None, replay: str | None
) -> bool:
    passed = True
    for url in urls:
        worker = {"url": url, "events": events, "replay": replay}
        given = {"workers": [worker], "worker_key": key, "tokenizer": tokenizer}
        async with serving(given) as service:
            title = service.options.workers[0].url or url
            passed &= await report(title, _Examination(service).findings())
    return passed


@asynccontextmanager
async def serving(given: Json) -> AsyncIterator[Service]:
    try:
        options = RouterOptions.model_validate(given | {"tokenize_seconds": WAIT_SECONDS})
    except ValidationError as error:
        raise CannotStart(explained(error.errors()).replace("workers.0.", "")) from None
    service = Service(options)
    try:
        await service.start()
        yield service
    finally:
        await service.close()


async def report(title: str, findings: AsyncIterator[Finding]) -> bool:
    """Print each finding as it comes, and return whether none has failed."""
    console, passed = Console(highlight=False), True
    console.print(plain(title, "bold"))
    async for verdict, check, detail in findings:
        line = plain(f"  {verdict:5}", _STYLES[verdict]) + plain(f"{check}: {detail}")
        console.print(line, soft_wrap=True)
        passed &= verdict != "FAIL"
    return passed


async def until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return bool(condition())


def _test_request(model: str, block_size: int, *, is_chat: bool) -> Json:
    """Its opening is fresh, so that it is cold whatever ran before."""
    repeats = max(_LEAST_WORDS, 3 * block_size) // 5
    words = f"{secrets.token_hex(8)} " + "the tide is high and " * repeats
    text = {"messages": [{"role": "user", "content": words}]} if is_chat else {"prompt": words}
    return {"model": model, "max_tokens": 1, **text}


class _Examination:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._worker: Worker = next(iter(service.fleet.workers.values()))

    async def findings(self) -> AsyncIterator[Finding]:
        worker = self._worker
        await until(lambda: self._service.ready, _LOAD_SECONDS)
        if not (worker.health.up and worker.model and worker.client):
            cause = (
                self._problem("key_refused") or f"{worker.health.error}. Check the URL and port."
            )
            yield Finding("FAIL", "probe", cause)
            return
        size = worker.targets[0].index.shape.block_size
        yield Finding("ok", "probe", f"{worker.engine.name} serves {', '.join(worker.names)}")
        if fix := self._problem("prefix_caching_off"):
            yield Finding("FAIL", "prefix caching", f"it is off. {fix}")
        body = _test_request(worker.model, size, is_chat=True)
        if await self._takes_only_completions(worker.client, worker.model):
            yield Finding("note", "chat", "it refuses chats, as base models do; using completions")
            body = _test_request(worker.model, size, is_chat=False)
        prompt, finding = await self._tokens(worker.model, body)
        yield finding
        await until(lambda: all(f.subscriber.connected for f in worker.followers), WAIT_SECONDS)
        for finding in self._ranks():
            yield finding
        for finding in self._limits():
            yield finding
        try:
            first = await self._send(worker.client, body)
            if prompt.exact and first.prompt_tokens not in (None, prompt.length):
                counts = f"the engine counted {first.prompt_tokens}, and we {prompt.length}"
                yield Finding("FAIL", "tokens", f"{counts}. Set --tokenizer to the engine's own.")
            if worker.caches_prefixes:
                yield await self._events(prompt)
            predicted = self._predicted(prompt)
            yield self._hit(predicted, await self._send(worker.client, body))
            yield await self._salt(worker.client)
        except CallFailed as error:
            advice = "Give --worker-key." if error.is_refusal else "Check the engine's log."
            yield Finding("FAIL", "request", f"{error}. {advice}")

    def _problem(self, code: str) -> str | None:
        return dict(problems_of(self._worker, time.monotonic())).get(code)

    def _ranks(self) -> Iterator[Finding]:
        worker = self._worker
        targets = worker.targets
        if len(targets) == 1 and not targets[0].rank:
            return
        if refused := self._problem("rank_refused"):
            yield Finding("FAIL", "ranks", refused)
        elif unconnected := why_unconnected(worker):
            yield Finding("FAIL", "ranks", unconnected)
        else:
            events = ", ".join(str(target.rank) for target in targets)
            headers = ", ".join(str(target.header_rank) for target in targets)
            yield Finding("ok", "ranks", f"{events} in events are {headers} in requests")
        if len(targets) > 1 and (apis := worker.engine.ignores_rank_on):
            what = f"it picks the rank itself for {' and '.join(apis)}, so those can miss the cache"
            yield Finding("note", "ranks", f"{what}. A server for each rank avoids that.")

    def _limits(self) -> Iterator[Finding]:
        worker = self._worker
        hides_restarts = worker.gauges.running and worker.gauges.started_at is None
        has_replay = any(follower.source.replay for follower in worker.followers)
        if worker.engine.tells_start_time and hides_restarts and not has_replay:
            yield Finding(
                "note",
                "restarts",
                "its metrics have no process_start_time_seconds, as with several API servers, so "
                "only its event sockets show a restart. Give it a replay_endpoint.",
            )
        if worker.engine.prefixes_adapters and worker.adapters:
            yield Finding(
                "note",
                "adapters",
                f"ask for one as {next(iter(worker.adapter_names))}. "
                "SGLang 1.0.1's Responses API runs the base model whatever the name.",
            )

    async def _tokens(self, name: str, body: Json) -> tuple[Prompt, Finding]:
        service, worker = self._service, self._worker
        model, reader = service.fleet.model(name), service.prompts.reader
        await until(lambda: reader.has_settled(model), _LOAD_SECONDS)
        prompt, reading = await service.prompts.of_text(
            "doctor", model, PromptText(body, 0), CacheIdentity()
        )
        reader.refresh_notices(time.monotonic())
        if differs := worker.notices.get("tokens_differ"):
            return prompt, Finding("FAIL", "tokens", differs)
        if (slot := reader.given_slot) and slot.error:
            return prompt, Finding("FAIL", "tokens", f"--tokenizer cannot be loaded: {slot.error}")
        if reading.source == "local":
            return prompt, Finding("ok", "tokens", f"{prompt.length} found locally")
        if reading.source == "worker":
            why = reader.load_error(model) or "it names no tokenizer that can render chats here"
            return prompt, Finding(
                "ok",
                "tokens",
                f"from the engine, since {why}; --tokenizer saves that call",
            )
        if not worker.engine.events_fix:
            return prompt, Finding("note", "tokens", "none; requests are routed by their text")
        advice = "Set --tokenizer to the model's hub name or folder."
        return prompt, Finding("FAIL", "tokens", f"none locally, nor from /tokenize. {advice}")

    async def _send(self, client: WorkerClient, body: Json) -> Usage:
        pin, reader = self._worker.targets[0].pin, UsageReader()
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        reader.feed(await client.call(path, body, REPLY_SECONDS, **pin))
        return reader.usage

    async def _takes_only_completions(self, client: WorkerClient, model: str) -> bool:
        """A model with no chat template answers a chat with 400."""
        opening = {"model": model, "max_tokens": 1}
        chat = opening | {"messages": [{"role": "user", "content": "Hi"}]}
        return (
            await self._status_of(client, chat) == 400
            and await self._status_of(client, opening | {"prompt": "Hi"}) == 200
        )

    async def _status_of(self, client: WorkerClient, body: Json) -> int | None:
        try:
            await self._send(client, body)
        except CallFailed as error:
            return error.status
        return 200

    def _predicted(self, prompt: Prompt) -> int:
        matches = self._service.fleet.model(self._worker.model or "").matcher.match(prompt)
        return max(matches.get(self._worker.targets[0].index.id, NO_MATCH))

    async def _events(self, prompt: Prompt) -> Finding:
        worker, fix = self._worker, self._worker.engine.events_fix
        if not worker.followers:
            if fix is None:
                return Finding("note", "events", "this engine has none; hits come from affinity")
            return Finding("FAIL", "events", f"it names no event socket: KV events are off. {fix}")
        follower, target = worker.followers[0], worker.targets[0]
        if target.index.healer:
            target.index.healer.note_routed(prompt, time.monotonic())
        if await until(lambda: self._predicted(prompt), WAIT_SECONDS):
            size = target.index.shape.block_size
            detail = f"they arrive from {follower.source.events}, in blocks of {size}"
            if failure := self._problem("replay_failed"):
                return Finding("FAIL", "events", f"{detail}. {failure}")
            if not follower.source.replay:
                return Finding(
                    "note",
                    "events",
                    f"{detail}; no replay_endpoint fills gaps",
                )
            return Finding("ok", "events", detail)
        if not follower.subscriber.connected:
            return Finding("FAIL", "events", f"none arrive. {why_unconnected(worker)} {fix}")
        if not target.stream.batches:
            return Finding("FAIL", "events", f"none came from {follower.source.events}. {fix}")
        return Finding(
            "FAIL",
            "events",
            "they arrive, but not with our prompt's tokens. Set --tokenizer to the engine's own.",
        )

    async def _salt(self, client: WorkerClient) -> Finding:
        """Only a leak in an engine that offers salts fails. Without tenants, none is needed."""
        await SaltCheck(self._worker).prove(client, retries=False)
        proof = self._worker.salt_proof
        assert proof is not None
        if complaint := complaint_about(proof):
            should_honour = bool(proof.engine.salted_since)
            leaks = proof.build.unsalted_tier or False in proof.trials.values()
            return Finding("FAIL" if leaks and should_honour else "note", "salt", complaint)
        tried = [api for api in QUESTION_APIS if api in proof.trials]
        others = [api for api in QUESTION_APIS if api not in proof.trials]
        parts = [f"another salt misses on {', '.join(tried)}"] if tried else []
        if others:
            parts.append(f"release {proof.build.version!r} honours it on {', '.join(others)}")
        return Finding("ok", "salt", "; ".join(parts))

    def _hit(self, predicted: int, usage: Usage) -> Finding:
        actual, engine = usage.cached_tokens, self._worker.engine
        if actual is None:
            return Finding(
                "FAIL", "hit", f"replies do not report cached tokens. {engine.cached_tokens_fix}"
            )
        if not actual:
            return Finding(
                "FAIL",
                "hit",
                "a repeated prompt was not cached. Start vLLM with --enable-prefix-caching, "
                "or SGLang without --disable-radix-cache.",
            )
        if not predicted:
            return Finding(
                "note", "hit", f"the engine reused {actual} tokens, with no events to predict it"
            )
        if predicted != actual:
            return Finding(
                "FAIL",
                "hit",
                f"predicted {predicted} cached tokens, but the engine had {actual}. "
                "Check its release against docs/engines.md.",
            )
        return Finding(
            "ok", "hit", f"predicted {predicted} cached tokens, and the engine had {actual}"
        )
