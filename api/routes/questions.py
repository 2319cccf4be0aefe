"""`/v1/route` and `/v1/overlap`."""

import time
from collections.abc import Iterator
from functools import partial
from urllib.parse import parse_qs

import msgspec
from msgspec.structs import replace

from api.routes.answers import OverlapAnswer, RouteAnswer, answer_of, explained, overlaps
from api.routes.question_bodies import (
    OverlapQuestion,
    RouteQuestion,
    api_of,
    media_of,
)
from api.server.access import Access
from api.server.call import Call
from api.server.channel import ClientWatch
from api.server.head import RequestHead
from api.server.max_wait import max_wait_of
from api.server.routes import Endpoint
from indexer import DECODE_ERRORS, Prompt
from indexer.kernel import HASH_BYTES, cut_tokens, pack_tokens
from router.engines.apis import COMPLETIONS
from router.errors import BadInput, quoted
from router.fleet.model import Model
from router.prompts.adapters import routing_name
from router.prompts.body import Asked, priority_of
from router.prompts.fields import bad_json, checked_hashes, decode_body
from router.prompts.request import CacheIdentity
from router.requests.driver import until_sent
from router.requests.parsed import ParsedRequest
from router.requests.request import Request
from router.requests.tenants.isolation import check_hashes, check_media, salt_for
from router.scheduling.decision import Decision, Question
from router.scheduling.tenant import Tenant
from router.service.service import Service
from router.telemetry.requests.record import RequestRecord

_questions = msgspec.json.Decoder(RouteQuestion)
_EXAMPLE = {"model": "my-model", "token_ids": [1, 2, 3, 4]}
_encode = msgspec.json.Encoder().encode


class Questions:
    """Answers callers that forward requests themselves: where to send one, and what is cached."""

    def __init__(self, service: Service, access: Access) -> None:
        self._parts = service.requests
        self._fleet = service.fleet
        self._parser = service.parser
        self._prompts = service.prompts
        self._scheduler = service.scheduler
        self._access = access

    def endpoints(self) -> Iterator[Endpoint]:
        question = partial(Endpoint, "POST", tag="Questions", example=_EXAMPLE)
        yield question(
            "/v1/route",
            self.route,
            "Pick a worker",
            label="route",
            at_once=self.route_at_once,
            body=RouteQuestion,
            answer=RouteAnswer,
        )
        yield question(
            "/v1/overlap",
            self.overlap,
            "Ask what each worker has cached",
            label="overlap",
            body=OverlapQuestion,
            answer=OverlapAnswer,
        )
        # The dashboard's prompt box needs only the admin key, and is not counted as traffic.
        yield question(
            "/dashboard/v1/route", self._explain, "Try a prompt", "data", tag=None, key="admin"
        )

    async def _explain(self, call: Call) -> int:
        tenants = self._prompts.tenants
        names = parse_qs(call.head.query.decode(errors="replace")).get("tenant", [])
        tenant = tenants.named([name.encode() for name in names[:1]])
        if not (tenant.is_listed or tenants.header):
            raise BadInput("bad_tenant", f"There is no tenant {quoted(tenant.name)}.")
        _, question = await self._read(call, "route", tenant)
        decision = self._scheduler.decide(question, time.monotonic(), explain=True)
        return call.channel.send(200, _encode(explained(decision)))

    async def route(self, call: Call) -> int:
        asked, question = await self._read(call, "route")
        call.drop_body(2 * len(question.prompt.tokens))
        call.record.on_parsed(question, time.monotonic())
        if asked.wait and not asked.explain:
            question, salt = _with_options(asked, question), self._salt(asked, question)
            del asked  # It holds the whole prompt, which the memory budget no longer counts.
            answer = await self._reserve_in_turn(question, salt, call)
        else:
            answer = self._answer(asked, question, call.record)
        return call.channel.send(200, answer)

    def route_at_once(self, head: RequestHead, body: bytes) -> bytes | None:
        """Answer a question with `token_ids`, unless a pool or a worker must be asked first."""
        body, tokens = cut_tokens(body, b"token_ids")
        if tokens is None:
            return None
        asked = _questions.decode(body)
        self._check(head, asked, tokens)
        if asked.wait or not self._fleet.serves(asked.model):
            return None
        tenant = self._access.tenant_of(head)
        model, identity = self._identify(asked, tenant)
        if model.matcher.must_ask:
            return None
        prompt = self._prompts.of_tokens(tokens, identity)
        return self._answer(asked, Question(model.name, prompt, tenant=tenant, may_pull=True))

    async def overlap(self, call: Call) -> int:
        asked, question = await self._read(call, "overlap")
        call.record.on_parsed(question, time.monotonic())
        prompt = question.prompt
        workers = overlaps(self._fleet.model(asked.model), prompt, time.monotonic())
        answer = OverlapAnswer(prompt.length, workers, prompt.exact)
        return call.channel.send(200, _encode(answer))

    def _answer(
        self, asked: RouteQuestion, question: Question, record: RequestRecord | None = None
    ) -> bytes:
        now = time.monotonic()
        question = _with_options(asked, question)
        if asked.explain:
            return _encode(explained(self._scheduler.decide(question, now, explain=True)))
        salt = self._salt(asked, question)
        if asked.reserve:
            parsed = ParsedRequest(COMPLETIONS, question)
            request = Request(
                self._parts, parsed, now, max_wait_seconds=None, is_reserved=True, record=record
            )
            request.submit(now)
            return self._hand_over(request, salt)
        decision = self._scheduler.decide(question, now)
        self._scheduler.note_question(question.tenant, decision, now)
        if record:
            record.on_assigned(decision, now)
        self._record_trace(decision, 0.0)
        return _encode(answer_of(decision, salt))

    async def _reserve_in_turn(self, question: Question, salt: str | None, call: Call) -> bytes:
        request = Request(
            self._parts,
            ParsedRequest(COMPLETIONS, question),
            time.monotonic(),
            max_wait_seconds=max_wait_of(call.head, self._scheduler.options),
            is_reserved=True,
            record=call.record,
            memory=call.memory,
        )
        try:
            with ClientWatch(call.channel):
                await until_sent(request)
        except BaseException:  # A caller that has left will never learn of its reservation.
            request.finish(time.monotonic())
            raise
        return self._hand_over(request, salt)

    def _hand_over(self, request: Request, salt: str | None) -> bytes:
        held_seconds = request.record.earlier_held_seconds
        self._record_trace(request.decision, held_seconds)
        answer = answer_of(request.decision, salt)
        answer.reservation = request.hand_over()
        if held_seconds:
            answer.held_seconds = round(held_seconds, 3)
        return _encode(answer)

    def _salt(self, asked: RouteQuestion, question: Question) -> str | None:
        return salt_for(self._prompts.tenants, question.tenant, asked.cache_salt)

    def _record_trace(self, decision: Decision, held_seconds: float) -> None:
        if self._parts.recorder:
            self._parts.recorder.note(decision.context.prompt, time.time() - held_seconds, 0)

    def _check(self, head: RequestHead, asked: RouteQuestion, tokens: bytes | None) -> None:
        """`tokens` were cut out of the body, and left null in their field."""
        if asked.explain:
            self._access.check(head, "admin")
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
        media = media_of(asked) if asked.media else ()
        return self._parser.identify(tenant, asked.model, asked.cache_salt, asked.lora_name, media)

    async def _read(
        self, call: Call, route: str, tenant: Tenant | None = None
    ) -> tuple[RouteQuestion, Question]:
        body = await decode_body(call.body, b"token_ids", call.memory)
        try:
            asked = msgspec.convert(body.fields, RouteQuestion)
        except DECODE_ERRORS as error:
            raise bad_json(error) from None
        self._check(call.head, asked, body.tokens)
        tenant = tenant or self._access.tenant_of(call.head)
        if body.tokens is None and asked.token_ids is None and asked.block_hashes is None:
            # A worker may be shown this body, to say what its tokens are.
            fields = None if body.is_skimmed else body.fields
            await check_media(self._prompts.tenants, call.body, fields)
            extras = Asked(route, asked.lora_name, media_of(asked), not asked.explain, tenant)
            request = await self._parser.read(api_of(asked, body), body, extras)
            return asked, request.question
        await routing_name(self._fleet, asked.model)
        model, identity = self._identify(asked, tenant)
        if asked.block_hashes is not None:
            is_admin = "admin" in self._access.keys_held(call.head)
            check_hashes(self._prompts.tenants, tenant, is_admin=is_admin)
            hashes = checked_hashes(asked.block_hashes)
            prompt = self._of_hashes(asked, hashes, model)
        else:
            tokens = body.tokens or pack_tokens(asked.token_ids or ())
            prompt = self._prompts.of_tokens(tokens, identity)
        await model.matcher.ask(prompt)
        priority = priority_of(asked.priority)
        return asked, Question(model.name, prompt, tenant=tenant, priority=priority, may_pull=True)

    def _of_hashes(self, asked: RouteQuestion, hashes: bytes, model: Model) -> Prompt:
        if asked.block_size is None:
            raise BadInput(
                "bad_prompt", "`block_hashes` needs the `block_size` they were made with."
            )
        if asked.cache_salt or asked.media:
            raise BadInput(
                "bad_prompt", "`block_hashes` already cover the salt and media. Drop those."
            )
        self._prompts.check_length(len(hashes) // HASH_BYTES * asked.block_size)
        learnt = {t.index.learnt_shape.block_size for t in model.targets if t.index.learnt_shape}
        if learnt and asked.block_size not in learnt:
            raise BadInput(
                "bad_block_size",
                f"No worker has blocks of {asked.block_size} tokens. Hash with {sorted(learnt)}.",
            )
        return Prompt.from_local_hashes(hashes, asked.block_size)


def _with_options(asked: RouteQuestion, question: Question) -> Question:
    if not (asked.policy or asked.exclude):
        return question
    return replace(question, policy=asked.policy, exclude=frozenset(asked.exclude or ()))
