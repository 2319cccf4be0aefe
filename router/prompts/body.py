"""The one body parser: from any API's body to its model, adapter, salt, prompt and flags."""

import asyncio
from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec import Struct
from pydantic import TypeAdapter, ValidationError

from indexer import Media, Prompt
from router.engines.apis import COMPLETIONS, RESPONSES, Api
from router.engines.peer_pull import has_own_transfer
from router.engines.text import Json, PromptText, as_bytes
from router.engines.token_route import TokenRoute
from router.errors import BadInput
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.fleet.worker import Worker
from router.prompts import rollouts
from router.prompts.adapters import routing_name, would_run_base_model
from router.prompts.batch import batch_of, has_several_sequences, sequences_of
from router.prompts.fields import DecodedBody, decode_body, with_fields
from router.prompts.forms import form_field
from router.prompts.reader import PromptTokens
from router.prompts.request import CacheIdentity, PromptBuilder
from router.prompts.turns import turn_of
from router.requests.parsed import ParsedRequest
from router.requests.responses.homes import ResponseHomes
from router.requests.tenants.isolation import (
    changes_for,
    check_adapter,
    check_forwarded,
    check_media,
    salt_for,
    withheld_headers,
)
from router.scheduling.decision import Question
from router.scheduling.memory import RequestMemory
from router.scheduling.policy.conversations import Conversations, ConversationTurn
from router.scheduling.tenant import DEFAULT_TENANT, Tenant


class Asked(Struct, frozen=True):
    """What a question says about a body, beyond what an engine would read in it."""

    route: str
    lora_name: str | None = None
    media: Sequence[Media] = ()
    is_traffic: bool = True
    tenant: Tenant = DEFAULT_TENANT
    is_exact: bool = True
    """False if the engine will add to the prompt's tokens."""


_PAUSE_BYTES = 8 << 20
_PROOF_POLL_SECONDS = 0.1
_PROOF_POLLS = 200
_LAX_BOOL = TypeAdapter(bool)
_PLAIN = CacheIdentity()
_POOLING_FIELDS = ("prompt", "query", "text_1", "input", "messages", "documents", "text_2")


class BodyParser:
    """Owns the reading of bodies, for the proxy and the questions alike."""

    def __init__(
        self,
        fleet: Fleet,
        prompts: PromptBuilder,
        homes: ResponseHomes,
        conversations: Conversations,
    ) -> None:
        self._fleet = fleet
        self._prompts = prompts
        self._tenants = prompts.tenants
        self._homes = homes
        self._conversations = conversations

    async def parse(
        self, api: Api, utf8: bytes, tenant: Tenant, memory: RequestMemory
    ) -> ParsedRequest:
        """Read a request that will be forwarded, and so needs a worker with a URL."""
        body = await decode_body(utf8, api.tokens_field, memory)
        has_tenants = self._tenants.is_shared or self._tenants.has_isolated
        if has_tenants:
            check_forwarded(self._tenants, tenant, api.name, body.fields)
            await check_media(self._tenants, utf8, None if body.is_skimmed else body.fields)
        if route := api.token_route:
            request = await self._read_rollout(api, route, body, tenant)
        else:
            request = await self.read(api, body, Asked(api.name, tenant=tenant))
        model = self._fleet.model(request.question.model)
        if has_tenants:
            request.withheld_headers = withheld_headers(self._tenants, tenant, api.name)
            # SGLang ranks a request with any priority above one with none.
            can_yield = all(worker.engine.no_priority_is_zero for worker in model.workers)
            yields = request.question.priority > 0 and can_yield
            if changes := changes_for(self._tenants, tenant, body.fields, yields=yields):
                memory.reserve(len(utf8))
                request.salted_body = with_fields(utf8, body, changes)
        unfit = would_run_base_model(model, api.path, body.fields) or ()
        if route:
            rollouts.check_adapter_named(route, model, body.fields)
            unfit = {*unfit, *rollouts.workers_without(route, model)}
        request.question = msgspec.structs.replace(request.question, needs_url=True, exclude=unfit)
        return request

    async def _read_rollout(
        self, api: Api, route: TokenRoute, body: DecodedBody, tenant: Tenant
    ) -> ParsedRequest:
        fields, media, is_exact = route.read(body.fields)
        if body.is_skimmed:
            fields["prompt"] = body.fields.get("prompt")
        fields["model"] = fields.get("model") or rollouts.default_model(self._fleet, route)
        asked = Asked(api.name, media=media, tenant=tenant, is_exact=is_exact)
        request = await self.read(api, msgspec.structs.replace(body, fields=fields), asked)
        request.own_id = rollouts.own_id(route, body.fields)
        return request

    def parse_form(self, api: Api, body: bytes, content_type: str, tenant: Tenant) -> ParsedRequest:
        """An audio file has no prefix to look for, so only two of its fields are read."""
        model = self._model(form_field(body, content_type, "model"))
        question = Question(
            model.name,
            Prompt(b"", exact=False),
            may_split=False,
            needs_url=True,
            exclude=would_run_base_model(model, api.path, {"model": model.name}),
            tenant=tenant,
            api=api.name,
        )
        withheld = withheld_headers(self._tenants, tenant, api.name)
        streams = _is_true(form_field(body, content_type, "stream"))
        return ParsedRequest(api, question, streams, is_comparable=False, withheld_headers=withheld)

    async def model_of(self, utf8: bytes, memory: RequestMemory) -> Model:
        """For a request that is forwarded by its model alone."""
        body = await decode_body(utf8, b"tokens", memory)
        await check_media(self._tenants, utf8, None if body.is_skimmed else body.fields)
        return self._model(body.fields.get("model"))

    async def read(self, api: Api, body: DecodedBody, asked: Asked) -> ParsedRequest:
        fields = body.fields
        name = await routing_name(self._fleet, fields.get("model"), fields.get("lora_path"))
        model, identity = self.identify(
            asked.tenant, name, fields.get("cache_salt"), asked.lora_name, asked.media
        )
        if asked.tenant.cache_salt:
            await _wait_for_salt_proof(model, api.name)
        text = _text_of(api, body)
        text.is_traffic, text.tenant = asked.is_traffic, asked.tenant.name
        text.exact &= asked.is_exact
        prompt, reading = await self._prompts.of_text(
            asked.route, model, text, identity, body.tokens
        )
        if model.matcher.must_ask:
            await model.matcher.ask(prompt)
        if body.size_bytes > _PAUSE_BYTES:
            await asyncio.sleep(0)  # Naming its turn reads the text once more.
        namespace = repr((model.base, identity.lora_name, identity.cache_salt))
        turn = turn_of(self._conversations, namespace, text, reading, prompt.length)
        previous = fields.get("previous_response_id")
        is_continued = previous and isinstance(previous, str)
        is_several = has_several_sequences(fields)
        batch = batch_of(api.reads_as, body, prompt.length)
        is_comparable = not (is_several or body.is_skimmed) and _is_comparable(api, fields)
        question = Question(
            model.name,
            prompt,
            bound_to=await self._homes.worker_of(str(previous), asked.tenant.name)
            if is_continued
            else None,
            tenant=asked.tenant,
            priority=priority_of(fields.get("priority")),
            api=api.name,
            turn=turn,
            output_tokens=_output_limit(fields),
            may_split=api.name in model.split_apis
            and body.is_plain_json
            and not (is_continued or is_several or fields.get("background"))
            and not _wants_prompt_logprobs(fields),
            # Several sequences would share the one transfer that a request can name.
            may_pull=is_comparable and body.is_plain_json and not has_own_transfer(fields),
            batch=batch,
            sequences=sequences_of(fields, batch),
            encoder_inputs=reading.encoder_inputs,
        )
        return ParsedRequest(
            api,
            question,
            streams=_is_true(fields.get("stream")) and api.reads_as not in ("embeddings", "json"),
            is_comparable=is_comparable,
            is_stored=api is RESPONSES and fields.get("store") is not False,
            on_count=partial(self._note_count, reading, text.tenant, prompt.length, turn),
        )

    def _note_count(
        self,
        reading: PromptTokens,
        tenant: str,
        ours: int,
        turn: ConversationTurn | None,
        worker: Worker,
        theirs: int,
    ) -> None:
        self._prompts.reader.note_count(worker, reading, tenant, ours, theirs)
        if reading.on_count:
            reading.on_count(theirs)
        if turn:
            self._conversations.note_count(turn, theirs)

    def identify(
        self,
        tenant: Tenant,
        name: object,
        salt: object,
        lora_name: str | None,
        media: Sequence[Media],
    ) -> tuple[Model, CacheIdentity]:
        """The workers that can serve a request, and the cache namespace that it uses there."""
        model = self._model(name, lora_name)
        if self._tenants.has_isolated:
            check_adapter(self._tenants, lora_name, self._fleet.names)
            salt = salt_for(self._tenants, tenant, salt) or salt
        if not (lora_name or model.adapter or salt or media):
            return model, _PLAIN
        # JSON can spell half a surrogate pair, which UTF-8 cannot.
        salt = salt.encode(errors="replace").decode() if isinstance(salt, str) else None
        return model, CacheIdentity(lora_name or model.adapter, salt, media)

    def _model(self, name: object, lora_name: str | None = None) -> Model:
        if name and isinstance(name, str):
            model: Model | None = self._fleet.model_with_adapter(name, lora_name)
        else:
            model = self._fleet.sole_model() if name in (None, "") else None
        if model is None:
            raise BadInput("model_needed", "Set `model` to a name that GET /v1/models lists.")
        return model


def _is_true(given: object) -> bool:
    """Engines read a flag with pydantic, which takes 1, "true" and the like for true too."""
    try:
        return given is True or (_LAX_BOOL.validate_python(given) if given else False)
    except ValidationError:
        return False


def priority_of(given: object) -> int:
    """Engines take 1.0 and "1" for 1 too. They will refuse what is no whole number."""
    try:
        return msgspec.convert(given, int, strict=False) if given else 0
    except (msgspec.ValidationError, UnicodeError):
        return 0


async def _wait_for_salt_proof(model: Model, api: str) -> None:
    """Workers that are being tried will soon qualify or not, so a refusal now would be early."""
    for _ in range(_PROOF_POLLS):
        if any(worker.state == "ready" and worker.honours_salt(api) for worker in model.workers):
            return
        if not any(worker.awaits_salt_proof for worker in model.workers):
            return
        await asyncio.sleep(_PROOF_POLL_SECONDS)


def _text_of(api: Api, body: DecodedBody) -> PromptText:
    fields, size, is_plain_json = body.fields, body.size_bytes, body.is_plain_json
    if api.reads_as == "json":
        words = b"".join(as_bytes(fields.get(name)) for name in _POOLING_FIELDS)
        return PromptText({"prompt": words.decode()}, size, exact=False, tokenizable=False)
    if body.is_skimmed:
        return PromptText(fields, size, tokenizable=False, api="completions")
    if api.reads_as == "embeddings":  # A pooling model may not use its cache as generation does.
        inputs = fields if fields.get("messages") else {"prompt": fields.get("input")}
        return PromptText(inputs, size, exact=False, tokenizable=is_plain_json)
    assert api.reads_as != "form"
    if api is COMPLETIONS:
        fields.pop("messages", None)
    # Only the engine has the history behind a previous response.
    is_whole = not (api is RESPONSES and fields.get("previous_response_id"))
    # SGLang serves `input_ids` in place of the messages, whose tokens are then only a guess.
    is_exact = is_whole and fields.get("input_ids") is None
    return PromptText(fields, size, is_exact, is_plain_json and is_whole, api=api.reads_as)


def _output_limit(fields: Json) -> int:
    for name in ("max_completion_tokens", "max_tokens", "max_output_tokens"):
        if type(limit := fields.get(name)) is int:
            return max(0, limit)
    return 0


def _wants_prompt_logprobs(fields: Json) -> bool:
    """Only the worker that computes the whole prompt has them, so a decoder's reply would not."""
    is_echoed = bool(fields.get("echo")) and fields.get("logprobs") is not None
    return is_echoed or fields.get("prompt_logprobs") is not None


def _is_comparable(api: Api, fields: Json) -> bool:
    """Prompt logprobs bypass the cache, and only the engine has a stored history's tokens."""
    return not (
        api.reads_as == "json"
        or _wants_prompt_logprobs(fields)
        or fields.get("prompt_embeds")
        or fields.get("previous_response_id")
    )
