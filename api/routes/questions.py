"""`/v1/route` and `/v1/overlap`."""

import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.types import Scope

from api.http.access import Access
from api.http.asgi import Call, as_utf8, bad_json, send_bytes
from indexer.blocks.tables import NO_MATCH
from indexer.events.decode import DECODE_ERRORS
from indexer.events.model import Tier
from indexer.kernel import cut_tokens
from indexer.kernel.packed import MAX_TOKEN, pack_hashes, pack_tokens
from indexer.keys.prompt import Media, Prompt
from router.core.errors import BadInput
from router.fleet.model import Model
from router.policy.decision import Decision, Question
from router.prompts.request import Identity, Token
from router.prompts.text import Text
from router.service.service import Service
from router.telemetry.history import candidates_of

_Count = Annotated[int, Meta(ge=0, le=MAX_TOKEN)]


class MediaItem(Struct, gc=False):
    """An image or the like, by the engine's id for it and its place among the tokens."""

    id: Annotated[str, Meta(min_length=1)]
    offset: _Count
    length: _Count


class OverlapQuestion(Struct, gc=False):
    """Give one of `token_ids`, `prompt`, `messages` and `block_hashes`.

    With `messages`, a chat's other fields, such as `tools`, count too.
    """

    model: str
    token_ids: list[Token] | None = None
    prompt: Annotated[str, Meta(title="Text")] | list[Token] | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    block_hashes: list[Annotated[int, Meta(description="Dynamo's local hashes.")]] | None = None
    block_size: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    media: list[MediaItem] | None = None


class RouteQuestion(OverlapQuestion, gc=False):
    """An overlap question, with options."""

    policy: str | None = None
    exclude: Annotated[list[str], Meta(max_length=65_536)] | None = None
    reserve: bool | None = None
    explain: bool | None = None


class RouteAnswer(Struct, omit_defaults=True, gc=False):
    worker: str
    url: str | None
    dp_rank: int
    prompt_tokens: int
    overlap_tokens: int
    reason: str
    reservation: str | None = None
    prefill: str | None = None
    prefill_url: str | None = None
    prefill_dp_rank: int | None = None
    candidates: list[dict[str, Any]] | None = None
    prefill_candidates: list[dict[str, Any]] | None = None


class WorkerOverlap(Struct, omit_defaults=True, gc=False):
    tokens: int
    tiers: dict[str, int]
    ranks: dict[str, int]
    pool_load_tokens: int | None = None


class OverlapAnswer(Struct, omit_defaults=True, gc=False):
    prompt_tokens: int
    workers: dict[str, WorkerOverlap]
    exact: Annotated[bool, Meta(description="False if the text could not be tokenized.")] = True


_questions = msgspec.json.Decoder(RouteQuestion)
_PLAIN = Identity()
_encode = msgspec.json.Encoder().encode


class Questions:
    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access = service, access

    async def route(self, call: Call) -> int:
        asked, model, prompt = await self._read(call, "route")
        return await send_bytes(call.send, 200, self._decide(asked, model, prompt))

    def route_at_once(self, scope: Scope, body: bytes) -> bytes | None:
        """None where there is something to wait for: a tokenizer or a pool."""
        body, tokens = cut_tokens(body, b"token_ids")
        if tokens is None:
            return None
        asked, model, identity = self._parse(scope, body, tokens)
        if model.pools:
            return None
        return self._decide(asked, model, self._service.prompts.of_tokens(tokens, identity))

    async def overlap(self, call: Call) -> int:
        asked, _, prompt = await self._read(call, "overlap")
        workers = _overlaps(self._service.fleet.model(asked.model), prompt, time.monotonic())
        answer = OverlapAnswer(prompt.length, workers, prompt.exact)
        return await send_bytes(call.send, 200, _encode(answer))

    def _decide(self, asked: RouteQuestion, model: Model, prompt: Prompt) -> bytes:
        exclude = frozenset(asked.exclude) if asked.exclude else ()
        question = Question(model.name, prompt, asked.policy, exclude)
        dispatcher, now = self._service.dispatcher, time.monotonic()
        decision = dispatcher.decide(question, now, asked.explain is True)
        answer = _answer_of(decision)
        if asked.explain:
            answer.candidates = candidates_of(decision)
            if decision.prefill:
                answer.prefill_candidates = candidates_of(decision.prefill)
            return _encode(answer)
        if asked.reserve:
            answer.reservation = dispatcher.reserve(decision, now, watched=True, expires=True).id
        else:
            dispatcher.charge(decision, now)
        if self._service.recorder:
            self._service.recorder.note(prompt, time.time(), 0)
        return _encode(answer)

    def _parse(
        self, scope: Scope, body: bytes, tokens: bytes | None
    ) -> tuple[RouteQuestion, Model, Identity]:
        """`tokens` are those already cut out of the body."""
        try:
            asked = _questions.decode(body)
        except DECODE_ERRORS as error:
            raise bad_json(error) from None
        if asked.explain:
            self._access.check(scope, "admin")
        if (tokens or asked.token_ids, asked.prompt, asked.messages, asked.block_hashes).count(
            None
        ) != 3:
            raise BadInput(
                "bad_prompt",
                "Give exactly one of `token_ids`, `prompt`, `messages` and `block_hashes`.",
            )
        model = self._service.fleet.model_with_adapter(asked.model, asked.lora_name)
        if not (asked.lora_name or model.adapter or asked.cache_salt or asked.media):
            return asked, model, _PLAIN
        media = [Media(item.id, item.offset, item.length) for item in asked.media or ()]
        return asked, model, Identity(asked.lora_name or model.adapter, asked.cache_salt, media)

    async def _read(self, call: Call, route: str) -> tuple[RouteQuestion, Model, Prompt]:
        body, tokens = cut_tokens(as_utf8(call.body), b"token_ids")
        asked, model, identity = self._parse(call.scope, body, tokens)
        prompts = self._service.prompts
        if tokens or asked.token_ids is not None:
            prompt = prompts.of_tokens(tokens or pack_tokens(asked.token_ids or ()), identity)
        elif asked.block_hashes is not None:
            prompt = self._of_hashes(asked, asked.block_hashes, model)
        else:
            try:
                text = Text(msgspec.json.decode(body), len(body), is_traffic=not asked.explain)
            except DECODE_ERRORS as error:
                raise bad_json(error) from None
            prompt, _ = await prompts.of_text(route, model, text, identity)
        for master in model.pools:
            await master.confirm(prompt)
        return asked, model, prompt

    def _of_hashes(self, asked: RouteQuestion, hashes: list[int], model: Model) -> Prompt:
        if asked.block_size is None:
            raise BadInput(
                "bad_prompt", "`block_hashes` needs the `block_size` they were made with."
            )
        if asked.cache_salt or asked.media:
            raise BadInput(
                "bad_prompt", "`block_hashes` already cover the salt and media. Drop those."
            )
        self._service.prompts.check_length(len(hashes) * asked.block_size)
        learnt = {t.index.learnt_shape.block_size for t in model.targets if t.index.learnt_shape}
        if learnt and asked.block_size not in learnt:
            raise BadInput(
                "bad_block_size",
                f"No worker has blocks of {asked.block_size} tokens. Hash with {sorted(learnt)}.",
            )
        return Prompt.from_local_hashes(checked_hashes(hashes), asked.block_size)


def checked_hashes(hashes: list[int]) -> bytes:
    if hashes and not -(2**63) <= min(hashes) <= max(hashes) < 2**64:
        raise BadInput("bad_field", "Each of `block_hashes` must fit in 64 bits.")
    return pack_hashes(hashes)


def _answer_of(decision: Decision) -> RouteAnswer:
    target, leg = decision.target, decision.prefill
    answer = RouteAnswer(
        target.worker.id,
        target.worker.spec.url,
        target.rank,
        decision.context.prompt.length,
        (leg or decision).overlap_tokens,
        decision.reason,
    )
    if leg:
        answer.prefill, answer.prefill_url = leg.target.worker.id, leg.target.worker.spec.url
        answer.prefill_dp_rank = leg.target.rank
    return answer


def _overlaps(model: Model, prompt: Prompt, now: float) -> dict[str, WorkerOverlap]:
    matches = model.matcher.match(prompt)
    pooled = {master: master.pool.tokens(prompt, now) for master in model.pools}
    workers = {worker.id: WorkerOverlap(0, {"gpu": 0}, {}) for worker in model.workers}
    for target in model.targets:
        entry, match = workers[target.worker.id], matches.get(target.index.id, NO_MATCH)
        for tier in target.index.main_group.tiers:
            name = tier.name.lower()
            entry.tiers[name] = max(entry.tiers.get(name, 0), match[tier])
        tokens = match[Tier.DISK]
        if target.worker.pool:
            entry.tiers["pool"] = in_pool = pooled[target.worker.pool]
            to_load, tokens = max(0, in_pool - tokens), max(tokens, in_pool)
            if (
                tokens > entry.tokens
                or entry.pool_load_tokens is None
                or to_load < entry.pool_load_tokens
            ):
                entry.pool_load_tokens = to_load
        entry.ranks[str(target.rank)] = tokens
        entry.tokens = max(entry.tokens, tokens)
    return workers
