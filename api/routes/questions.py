"""`/v1/route` and `/v1/overlap`."""

import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.types import Scope

from api.http.access import Access
from api.http.asgi import Call, send_bytes
from api.http.routes import Routes
from api.routes.waiting import reserve_in_turn
from indexer.blocks.tables import ANY_TIER, NO_MATCH
from indexer.events.decode import DECODE_ERRORS
from indexer.kernel import cut_tokens
from indexer.kernel.packed import MAX_TOKEN, pack_hashes, pack_tokens
from indexer.keys.prompt import Media, Prompt
from router.core.errors import BadInput
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.policy.decision import Decision, Question
from router.prompts.adapters import routing_name
from router.prompts.apis import QUESTION_APIS, Api, api_told_from
from router.prompts.body import Asked, BodyParser, confirm_in_pools, priority_of
from router.prompts.fields import DecodedBody, bad_json, decode_body
from router.prompts.request import CacheIdentity, PromptBuilder, Token
from router.prompts.text import ApiName
from router.scheduling.scheduler import Scheduler
from router.scheduling.submission import Assignment, Submission
from router.telemetry.history import candidates_of
from router.telemetry.recorder import Recorder
from router.telemetry.requests.record import RequestRecord
from router.tenants.isolation import (
    check_hashes,
    salt_for,
)
from router.tenants.tenant import Tenant

_Count = Annotated[int, Meta(ge=0, le=MAX_TOKEN)]
_Exact = Annotated[bool, Meta(description="False if the tokens are an estimate.")]
_PROMPT_FIELD = {"completions": "prompt", "responses": "input"}


class MediaItem(Struct, gc=False):
    """An image or the like, by the engine's id for it and its place among the tokens."""

    id: Annotated[str, Meta(min_length=1)]
    offset: _Count
    length: _Count


class OverlapQuestion(Struct, gc=False):
    """Give one of `token_ids`, `prompt`, `messages`, `input` and `block_hashes`.

    A whole body of any proxied API is a question. `api` names it, or else it is told from the body.
    """

    model: str
    token_ids: list[Token] | None = None
    prompt: Annotated[str, Meta(title="Text")] | list[Token] | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    input: str | list[dict[str, Any]] | None = None
    api: ApiName | None = None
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
    wait: Annotated[bool, Meta(description="With `reserve`: hold it until its turn.")] | None = None
    explain: bool | None = None
    priority: Any = None


class RouteAnswer(Struct, omit_defaults=True, gc=False):
    worker: str
    url: str | None
    dp_rank: int
    prompt_tokens: int
    overlap_tokens: int
    reason: str
    reservation: str | None = None
    cache_salt: Annotated[str | None, Meta(description="Send it on, in place of your own.")] = None
    held_seconds: float | None = None
    prefill: str | None = None
    prefill_url: str | None = None
    prefill_dp_rank: int | None = None
    candidates: list[dict[str, Any]] | None = None
    prefill_candidates: list[dict[str, Any]] | None = None
    exact: _Exact = True


class WorkerOverlap(Struct, omit_defaults=True, gc=False):
    tokens: int
    tiers: dict[str, int]
    ranks: dict[str, int]
    pool_load_tokens: int | None = None


class OverlapAnswer(Struct, omit_defaults=True, gc=False):
    prompt_tokens: int
    workers: dict[str, WorkerOverlap]
    exact: _Exact = True


_questions = msgspec.json.Decoder(RouteQuestion)
_EXAMPLE = {"model": "my-model", "token_ids": [1, 2, 3, 4]}
_encode = msgspec.json.Encoder().encode


class Questions:
    """Answers callers that forward requests themselves: where to send one, and what is cached."""

    def __init__(
        self,
        fleet: Fleet,
        parser: BodyParser,
        prompts: PromptBuilder,
        scheduler: Scheduler,
        recorder: Recorder | None,
        access: Access,
    ) -> None:
        self._fleet = fleet
        self._parser = parser
        self._prompts = prompts
        self._scheduler = scheduler
        self._recorder = recorder
        self._access = access

    def routes(self) -> Routes:
        routes = Routes("api", tags=["Questions"])
        routes.plain(
            "POST",
            "/v1/route",
            self.route,
            "Pick a worker",
            label="route",
            at_once=self.route_at_once,
            body=RouteQuestion,
            example=_EXAMPLE,
            answer=RouteAnswer,
        )
        routes.plain(
            "POST",
            "/v1/overlap",
            self.overlap,
            "Ask what each worker has cached",
            label="overlap",
            body=OverlapQuestion,
            example=_EXAMPLE,
            answer=OverlapAnswer,
        )
        return routes

    def dashboard_routes(self) -> Routes:
        """The dashboard's prompt box needs only the admin key, and is not counted as traffic."""
        routes = Routes("admin", "data")
        routes.plain("POST", "/dashboard/v1/route", self._explain, "Try a prompt", is_listed=False)
        return routes

    async def _explain(self, call: Call) -> int:
        _, question = await self._read(call, "route", self._prompts.tenants.default)
        decision = self._scheduler.decide(question, time.monotonic(), explain=True)
        return await send_bytes(call.send, 200, _encode(_explained(decision)))

    async def route(self, call: Call) -> int:
        asked, question = await self._read(call, "route")
        call.drop_body(2 * len(question.prompt.tokens))
        call.record.on_parsed(question, time.monotonic())
        if asked.wait and not asked.explain:
            _apply_options(asked, question)
            assignment = await reserve_in_turn(self._scheduler, question, call)
            answer = self._reserved(assignment, self._salt(asked, question), call.record)
        else:
            answer = self._answer(asked, question, call.record)
        return await send_bytes(call.send, 200, answer)

    def route_at_once(self, scope: Scope, body: bytes) -> bytes | None:
        """Answer a question with `token_ids`, unless a pool or a worker must be asked first."""
        body, tokens = cut_tokens(body, b"token_ids")
        if tokens is None:
            return None
        asked = _questions.decode(body)
        self._check(scope, asked, tokens)
        if asked.wait or not self._fleet.serves(asked.model):
            return None
        tenant = self._access.tenant_of(scope)
        model, identity = self._identify(asked, tenant)
        if model.pools:
            return None
        prompt = self._prompts.of_tokens(tokens, identity)
        return self._answer(asked, Question(model.name, prompt, tenant=tenant))

    async def overlap(self, call: Call) -> int:
        asked, question = await self._read(call, "overlap")
        call.record.on_parsed(question, time.monotonic())
        prompt = question.prompt
        workers = _overlaps(self._fleet.model(asked.model), prompt, time.monotonic())
        answer = OverlapAnswer(prompt.length, workers, prompt.exact)
        return await send_bytes(call.send, 200, _encode(answer))

    def _answer(
        self, asked: RouteQuestion, question: Question, record: RequestRecord | None = None
    ) -> bytes:
        now = time.monotonic()
        _apply_options(asked, question)
        if asked.explain:
            return _encode(_explained(self._scheduler.decide(question, now, explain=True)))
        if asked.reserve:
            submission = Submission(question, watched=True, expires=True)
            assignment = self._scheduler.submit(submission, now)
            assert assignment is not None
            return self._reserved(assignment, self._salt(asked, question), record)
        decision = self._scheduler.decide(question, now)
        self._scheduler.charge(decision, now)
        self._note(decision, 0.0, record)
        return _encode(_answer_of(decision, self._salt(asked, question)))

    def _salt(self, asked: RouteQuestion, question: Question) -> str | None:
        return salt_for(self._prompts.tenants, question.tenant, asked.cache_salt)

    def _reserved(
        self, assignment: Assignment, salt: str | None, record: RequestRecord | None
    ) -> bytes:
        self._note(assignment.decision, assignment.held_seconds, record)
        answer = _answer_of(assignment.decision, salt)
        answer.reservation = assignment.reservation.id
        if assignment.held_seconds:
            answer.held_seconds = round(assignment.held_seconds, 3)
        return _encode(answer)

    def _note(self, decision: Decision, held_seconds: float, record: RequestRecord | None) -> None:
        if record:
            record.on_assigned(decision, held_seconds, time.monotonic())
        if self._recorder:
            self._recorder.note(decision.context.prompt, time.time() - held_seconds, 0)

    def _check(self, scope: Scope, asked: RouteQuestion, tokens: bytes | None) -> None:
        """`tokens` were cut out of the body, and left null in their field."""
        if asked.explain:
            self._access.check(scope, "admin")
        if asked.wait and not asked.reserve:
            raise BadInput(
                "bad_field", '`wait` needs `"reserve": true`, so that its load is known.'
            )
        forms = (tokens, asked.token_ids, asked.prompt, asked.messages, asked.block_hashes)
        given = len(forms) - forms.count(None)
        if given != 1 and (given or asked.input is None):
            raise BadInput(
                "bad_prompt",
                "Give exactly one of `token_ids`, `prompt`, `messages`, `input` "
                "and `block_hashes`.",
            )

    def _identify(self, asked: RouteQuestion, tenant: Tenant) -> tuple[Model, CacheIdentity]:
        media = _media_of(asked) if asked.media else ()
        return self._parser.identify(tenant, asked.model, asked.cache_salt, asked.lora_name, media)

    async def _read(
        self, call: Call, route: str, tenant: Tenant | None = None
    ) -> tuple[RouteQuestion, Question]:
        body = await decode_body(call.utf8, b"token_ids", charge=call.charge)
        try:
            asked = msgspec.convert(body.fields, RouteQuestion)
        except DECODE_ERRORS as error:
            raise bad_json(error) from None
        self._check(call.scope, asked, body.tokens)
        tenant = tenant or self._access.tenant_of(call.scope)
        if body.tokens is None and asked.token_ids is None and asked.block_hashes is None:
            extras = Asked(route, asked.lora_name, _media_of(asked), not asked.explain, tenant)
            request = await self._parser.read(_api_of(asked, body), body, extras)
            return asked, request.question
        await routing_name(self._fleet, asked.model)
        model, identity = self._identify(asked, tenant)
        if asked.block_hashes is not None:
            is_admin = "admin" in self._access.keys_held(call.scope)
            check_hashes(self._prompts.tenants, tenant, is_admin=is_admin)
            prompt = self._of_hashes(asked, asked.block_hashes, model)
        else:
            tokens = body.tokens or pack_tokens(asked.token_ids or ())
            prompt = self._prompts.of_tokens(tokens, identity)
        await confirm_in_pools(model, prompt)
        return asked, Question(
            model.name, prompt, tenant=tenant, priority=priority_of(asked.priority)
        )

    def _of_hashes(self, asked: RouteQuestion, hashes: list[int], model: Model) -> Prompt:
        if asked.block_size is None:
            raise BadInput(
                "bad_prompt", "`block_hashes` needs the `block_size` they were made with."
            )
        if asked.cache_salt or asked.media:
            raise BadInput(
                "bad_prompt", "`block_hashes` already cover the salt and media. Drop those."
            )
        self._prompts.check_length(len(hashes) * asked.block_size)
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


def _apply_options(asked: RouteQuestion, question: Question) -> None:
    question.policy = asked.policy
    if asked.exclude:
        question.exclude = frozenset(asked.exclude)


def _api_of(asked: RouteQuestion, body: DecodedBody) -> Api:
    if asked.api is None:
        return api_told_from(body.fields)
    field = _PROMPT_FIELD.get(asked.api, "messages")
    if body.fields.get(field) is None and not body.is_skimmed:
        raise BadInput("bad_prompt", f"A body of the {asked.api} API needs `{field}`.")
    return QUESTION_APIS[asked.api]


def _media_of(asked: RouteQuestion) -> list[Media]:
    return [Media(item.id, item.offset, item.length) for item in asked.media or ()]


def _explained(decision: Decision) -> RouteAnswer:
    answer = _answer_of(decision)
    answer.candidates = candidates_of(decision)
    if decision.prefill:
        answer.prefill_candidates = candidates_of(decision.prefill)
    return answer


def _answer_of(decision: Decision, cache_salt: str | None = None) -> RouteAnswer:
    target, leg = decision.target, decision.prefill
    answer = RouteAnswer(
        target.worker.id,
        target.worker.spec.url,
        target.header_rank,
        decision.context.prompt.length,
        (leg or decision).overlap_tokens,
        decision.reason,
        cache_salt=cache_salt,
        exact=decision.context.prompt.exact,
    )
    if leg:
        answer.prefill, answer.prefill_url = leg.target.worker.id, leg.target.worker.spec.url
        answer.prefill_dp_rank = leg.target.header_rank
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
        tokens = match[ANY_TIER]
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
