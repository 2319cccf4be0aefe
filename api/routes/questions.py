"""`/v1/route` and `/v1/overlap`."""

import time

import msgspec

from api.http.access import Access
from api.http.call import Call
from api.http.head import RequestHead
from api.http.routes import Routes
from api.routes.answers import OverlapAnswer, RouteAnswer, answer_of, explained, overlaps
from api.routes.question_bodies import (
    OverlapQuestion,
    RouteQuestion,
    api_of,
    media_of,
)
from api.routes.waiting import reserve_in_turn
from indexer.events.decode import DECODE_ERRORS
from indexer.kernel import cut_tokens
from indexer.kernel.packed import HASH_BYTES, pack_tokens
from indexer.keys.prompt import Prompt
from router.core.errors import BadInput
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.policy.decision import Decision, Question
from router.prompts.adapters import routing_name
from router.prompts.body import Asked, BodyParser, confirm_in_pools, priority_of
from router.prompts.fields import bad_json, checked_hashes, decode_body
from router.prompts.request import CacheIdentity, PromptBuilder
from router.scheduling.scheduler import Scheduler
from router.scheduling.submission import Assignment, Submission
from router.telemetry.recorder import Recorder
from router.telemetry.requests.record import RequestRecord
from router.tenants.isolation import check_hashes, check_media, salt_for
from router.tenants.tenant import Tenant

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
        return call.channel.send(200, _encode(explained(decision)))

    async def route(self, call: Call) -> int:
        asked, question = await self._read(call, "route")
        call.drop_body(2 * len(question.prompt.tokens))
        call.record.on_parsed(question, time.monotonic())
        if asked.wait and not asked.explain:
            _apply_options(asked, question)
            salt = self._salt(asked, question)
            del asked  # It holds the whole prompt, which the memory budget no longer counts.
            assignment = await reserve_in_turn(self._scheduler, question, call)
            answer = self._reserved(assignment, salt, call.record)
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
        if model.pools:
            return None
        prompt = self._prompts.of_tokens(tokens, identity)
        return self._answer(asked, Question(model.name, prompt, tenant=tenant))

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
        _apply_options(asked, question)
        if asked.explain:
            return _encode(explained(self._scheduler.decide(question, now, explain=True)))
        if asked.reserve:
            submission = Submission(question, watched=True, expires=True)
            assignment = self._scheduler.submit(submission, now)
            assert assignment is not None
            return self._reserved(assignment, self._salt(asked, question), record)
        decision = self._scheduler.decide(question, now)
        self._scheduler.charge(decision, now)
        self._note(decision, 0.0, record)
        return _encode(answer_of(decision, self._salt(asked, question)))

    def _salt(self, asked: RouteQuestion, question: Question) -> str | None:
        return salt_for(self._prompts.tenants, question.tenant, asked.cache_salt)

    def _reserved(
        self, assignment: Assignment, salt: str | None, record: RequestRecord | None
    ) -> bytes:
        self._note(assignment.decision, assignment.held_seconds, record)
        answer = answer_of(assignment.decision, salt)
        answer.reservation = assignment.reservation.id
        if assignment.held_seconds:
            answer.held_seconds = round(assignment.held_seconds, 3)
        return _encode(answer)

    def _note(self, decision: Decision, held_seconds: float, record: RequestRecord | None) -> None:
        if record:
            record.on_assigned(decision, held_seconds, time.monotonic())
        if self._recorder:
            self._recorder.note(decision.context.prompt, time.time() - held_seconds, 0)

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
        body = await decode_body(call.utf8, b"token_ids", call.charge)
        try:
            asked = msgspec.convert(body.fields, RouteQuestion)
        except DECODE_ERRORS as error:
            raise bad_json(error) from None
        self._check(call.head, asked, body.tokens)
        tenant = tenant or self._access.tenant_of(call.head)
        if body.tokens is None and asked.token_ids is None and asked.block_hashes is None:
            # A worker may be shown this body, to say what its tokens are.
            fields = None if body.is_skimmed else body.fields
            await check_media(self._prompts.tenants, call.utf8, fields)
            extras = Asked(route, asked.lora_name, media_of(asked), not asked.explain, tenant)
            request = await self._parser.read(api_of(asked, body), body, extras)
            return asked, request.question
        await routing_name(self._fleet, asked.model)
        model, identity = self._identify(asked, tenant)
        if asked.block_hashes is not None:
            is_admin = "admin" in self._access.keys_held(call.head)
            check_hashes(self._prompts.tenants, tenant, is_admin=is_admin)
            hashes = body.hashes or checked_hashes(asked.block_hashes)
            prompt = self._of_hashes(asked, hashes, model)
        else:
            tokens = body.tokens or pack_tokens(asked.token_ids or ())
            prompt = self._prompts.of_tokens(tokens, identity)
        await confirm_in_pools(model, prompt)
        return asked, Question(
            model.name, prompt, tenant=tenant, priority=priority_of(asked.priority)
        )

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


def _apply_options(asked: RouteQuestion, question: Question) -> None:
    question.policy = asked.policy
    if asked.exclude:
        question.exclude = frozenset(asked.exclude)
