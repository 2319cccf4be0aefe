"""Keeps each named prefix on enough workers, by one-token requests that yield to real ones."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

import msgspec

from indexer import NO_MATCH
from indexer.kernel import hashes_in
from router.engines.client import CallFailed
from router.engines.text import PromptText
from router.errors import RouterError
from router.fleet.fleet import Fleet
from router.fleet.load.backlog import QUEUE_SECONDS
from router.fleet.model import Model
from router.fleet.worker import Target, Worker
from router.membership.prefixes import Catalog, Prefix, Warming
from router.options import RouterOptions
from router.prompts.request import CacheIdentity, PromptBuilder
from router.scheduling.policy.prediction import Prediction
from router.scheduling.scheduler import Scheduler

PAUSE_SECONDS = 0.25  # One request is in flight at a time, with this pause after it.
_REQUEST_SECONDS = 30.0
_GATE_SECONDS = 30.0
_AWAIT_EVENTS_SECONDS = 1.0
_REREAD_SECONDS = 10.0
_MAX_DOUBLINGS = 6


class Warmer:
    """Owns the warming requests, and keeps a new worker from traffic until it is warm."""

    def __init__(
        self,
        fleet: Fleet,
        catalog: Catalog,
        prompts: PromptBuilder,
        scheduler: Scheduler,
        options: RouterOptions,
        may_send: Callable[[Worker], bool],
    ) -> None:
        self._fleet = fleet
        self._catalog = catalog
        self._prompts = prompts
        self._scheduler = scheduler
        self._options = options
        self._may_send = may_send
        self._gated_since: dict[Worker, float] = {}
        self.outcomes: Counter[str] = Counter()

    def worker_joined(self, worker: Worker) -> None:
        if any(prefix.spec.model in worker.names for prefix in self._catalog.prefixes.values()):
            worker.warming, self._gated_since[worker] = True, time.monotonic()
            for prefix in self._catalog.prefixes.values():
                prefix.attempts.pop(worker.id, None)

    def worker_down(self, worker: Worker) -> None:
        """Drop its predicted copies: it may be restarting, and no event would remove them."""
        for prefix in self._catalog.prefixes.values():
            for target in worker.targets:
                if prefix.prompt and (keys := prefix.prompt.keys(target.index.shape)):
                    target.index.predictions.withdraw(hashes_in(keys)[-1])

    def open_gates(self, now: float, still_needed: set[Worker] | None = None) -> None:
        for worker, since in list(self._gated_since.items()):
            is_warm = still_needed is not None and worker not in still_needed
            if is_warm or now - since > _GATE_SECONDS:
                worker.warming = False
                del self._gated_since[worker]

    def holders(self, prefix: Prefix) -> dict[Worker, Target]:
        model, prompt = self._model(prefix), prefix.prompt
        if model is None or prompt is None:
            return {}
        matches = model.matcher.match(prompt)
        return {
            target.worker: target
            for target in model.targets
            if target.worker.state in ("ready", "warming")
            and (held := max(matches.get(target.index.id, NO_MATCH)))
            and held >= target.index.longest_hit(prompt)
        }

    async def step(self) -> None:
        """Send at most one request: the most urgent."""
        due: list[tuple[tuple[bool, bool, float], Prefix, Target]] = []
        gated, needed = set(self._gated_since), set[Worker]()
        for prefix in list(self._catalog.prefixes.values()):
            await self.read(prefix)
            now, holders = time.monotonic(), self.holders(prefix)
            missing = self._missing(prefix, holders, now)
            needed.update(t.worker for t in missing if not self._has_failed(prefix, t.worker))
            for target in [*missing, *list(holders.values())[: prefix.spec.copies]]:
                if self._is_due(prefix, target, target.worker in holders, now):
                    last = prefix.attempts.get(target.worker.id, Warming(0.0)).at
                    due.append(
                        (
                            (not target.worker.warming, target.worker in holders, last),
                            prefix,
                            target,
                        )
                    )
            await asyncio.sleep(0)
        self.open_gates(time.monotonic(), needed | (self._gated_since.keys() - gated))
        if due := [entry for entry in due if self._may_send(entry[2].worker)]:
            _, prefix, target = min(due, key=lambda entry: entry[0])
            await self._warm(prefix, target)

    async def read(self, prefix: Prefix) -> None:
        model, spec, now = self._model(prefix), prefix.spec, time.monotonic()
        is_settled = prefix.prompt and prefix.prompt.exact and not prefix.error
        age = self._options.prefix_refresh_seconds if is_settled else _REREAD_SECONDS
        if model is None or (prefix.read_at and now - prefix.read_at < age):
            return
        body, prefix.read_at = spec.as_request(), now
        text = PromptText(body, len(msgspec.json.encode(body)), has_lasting_urls=True)
        identity = CacheIdentity(spec.lora_name or model.adapter, spec.cache_salt)
        try:
            prefix.prompt, _ = await self._prompts.of_text("prefixes", model, text, identity)
        except RouterError as error:
            prefix.error = str(error)
            return
        if prefix.prompt.reusable < model.shape.block_size:
            prefix.error = f"It is shorter than one block of {model.shape.block_size} tokens."

    def _model(self, prefix: Prefix) -> Model | None:
        if prefix.spec.model not in self._fleet.names:
            return None
        return self._fleet.model_with_adapter(prefix.spec.model, prefix.spec.lora_name)

    def _missing(self, prefix: Prefix, holders: dict[Worker, Target], now: float) -> list[Target]:
        """Where the copies that it lacks should go."""
        model, prompt = self._model(prefix), prefix.prompt
        prefix.attempts = {id: a for id, a in prefix.attempts.items() if id in self._fleet.workers}
        for worker in holders:
            prefix.attempts.setdefault(worker.id, Warming(now)).unconfirmed = 0
        if model is None or prompt is None or len(holders) >= prefix.spec.copies:
            return []
        needs_salt = prefix.spec.cache_salt and self._prompts.tenants.has_isolated
        api = "chat" if prefix.spec.messages else "completions"
        free = {
            target.worker: target
            for target in sorted(model.targets, key=lambda target: -target.load.requests)
            if target.worker not in holders
            and target.worker.client
            and target.worker.state in ("ready", "warming")
            and (target.worker.role != "decode" or not model.prefillers)
            and target.index.longest_hit(prompt)
            and (not needs_salt or target.worker.honours_salt(api))
        }

        def preference(target: Target) -> tuple[bool, bool, bool, int, int]:
            worker, attempt = target.worker, prefix.attempts.get(target.worker.id)
            is_awaited = bool(attempt and attempt.unconfirmed)
            named = sum(worker.id in other.attempts for other in self._catalog.prefixes.values())
            failed = self._has_failed(prefix, worker)
            return failed, not is_awaited, not worker.warming, worker.active_requests, named

        return sorted(free.values(), key=preference)[: prefix.spec.copies - len(holders)]

    def _has_failed(self, prefix: Prefix, worker: Worker) -> bool:
        return worker.id in prefix.attempts and prefix.attempts[worker.id].unconfirmed > 1

    def _is_due(self, prefix: Prefix, target: Target, holds: bool, now: float) -> bool:
        load = target.load
        if (
            load.backlog.seconds(now) > QUEUE_SECONDS
            or load.outside_waiting
            or not target.worker.client
        ):
            return False
        attempt = prefix.attempts.get(target.worker.id)
        if attempt is None:
            return True
        # Touching a copy keeps it from eviction, and makes an idle vLLM own up to a cache reset.
        if holds:
            return now - attempt.at > self._options.prefix_refresh_seconds
        return now - attempt.at > _AWAIT_EVENTS_SECONDS * (
            1 << min(attempt.unconfirmed, _MAX_DOUBLINGS)
        )

    async def _warm(self, prefix: Prefix, target: Target) -> None:
        worker, prompt = target.worker, prefix.prompt
        if worker.removed or worker.client is None or prompt is None:
            return
        path = "/v1/chat/completions" if prefix.spec.messages else "/v1/completions"
        attempt = prefix.attempts.setdefault(worker.id, Warming(0.0))
        attempt.unconfirmed += 1
        if target.index.healer and prompt.exact:
            target.index.healer.note_routed(prompt, time.monotonic())
        body = prefix.spec.as_request()
        # Given an adapter's bare name, SGLang would run the base model.
        names = (name for name, adapter in worker.adapter_names.items() if adapter == body["model"])
        body["model"] = next(names, body["model"])
        try:
            await worker.client.call(path, body, _REQUEST_SECONDS, **target.pin)
            prefix.error = None
        except CallFailed as error:
            prefix.error = f"Warming {worker.id} failed: {error}."
        self.outcomes["failed" if prefix.error else "sent"] += 1
        attempt.at = now = time.monotonic()
        # Events say nothing of blocks that were cached before the router joined.
        is_unheard = attempt.unconfirmed > 1 and target.index.healer is not None
        is_confirmable = prompt.exact and worker.hears_events(target, now) and not is_unheard
        if not (prefix.error or worker.removed or is_confirmable):
            seconds = min(self._options.affinity_seconds, 2 * self._options.prefix_refresh_seconds)
            prediction = Prediction(prompt.keys(target.index.shape), seconds, True)
            prediction.enter(target, now)
            if self._scheduler.ledger.peers:
                self._scheduler.ledger.peers.added_untracked_load(target, 0.0, prediction)
