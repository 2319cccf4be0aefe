"""The one body parser: from any API's body to its model, adapter, salt, prompt and flags."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from msgspec import Struct

from indexer.keys.prompt import Media, Prompt
from router.core.errors import BadInput
from router.core.memory import MemoryCharge
from router.fleet.fleet import Fleet
from router.fleet.model import Model
from router.fleet.worker import Worker
from router.policy.conversations import Conversations, ConversationTurn
from router.policy.decision import Question
from router.prompts.adapters import routing_name, would_run_base_model
from router.prompts.apis import COMPLETIONS, RESPONSES, Api
from router.prompts.batch import batch_of, has_several_sequences
from router.prompts.fields import DecodedBody, decode_body
from router.prompts.forms import form_field
from router.prompts.reader import TokenSource
from router.prompts.request import CacheIdentity, PromptBuilder
from router.prompts.text import Json, PromptKind, PromptText, as_bytes
from router.prompts.turns import turn_of
from router.responses.homes import ResponseHomes
from router.tenants.isolation import (
    check_adapter,
    check_forwarded,
    check_media,
    salt_for,
)
from router.tenants.salts import with_salt
from router.tenants.tenant import DEFAULT_TENANT, Tenant


class ParsedRequest(Struct):
    """What the router needs to know of a request. Only its salt may change on the way."""

    api: Api
    question: Question
    streams: bool = False
    is_comparable: bool = True
    """Whether the reply's cached tokens will be this prompt's hit, and not a sibling's too."""
    is_stored: bool = False
    """Whether the worker will keep the reply, for later requests to name by its id."""
    on_count: Callable[[Worker, int], None] | None = None
    """Takes the reply's own count of the prompt's tokens, which shows whether ours were right."""
    salted_body: bytes | None = None
    """What to forward in place of the client's body, if the router has set its `cache_salt`."""

    @property
    def tenant(self) -> Tenant:
        return self.question.tenant

    @property
    def memory_bytes(self) -> int:
        """Its tokens, and about as much again for their block keys."""
        return 2 * len(self.question.prompt.tokens)


class Asked(Struct, frozen=True):
    """What a question says about a body, beyond what an engine would read in it."""

    route: str
    lora_name: str | None = None
    media: Sequence[Media] = ()
    is_traffic: bool = True
    tenant: Tenant = DEFAULT_TENANT


_PAUSE_BYTES = 8 << 20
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
        self, api: Api, utf8: bytes, tenant: Tenant, charge: MemoryCharge
    ) -> ParsedRequest:
        """Read a request that will be forwarded, and so needs a worker with a URL."""
        body = await decode_body(utf8, b"prompt" if api is COMPLETIONS else None, charge)
        salt = None
        if self._tenants.is_shared or self._tenants.has_isolated:
            check_forwarded(self._tenants, api.name, body.fields)
            await check_media(self._tenants, utf8, None if body.is_skimmed else body.fields)
            if salt := salt_for(self._tenants, tenant, body.fields.get("cache_salt")):
                charge.add(len(utf8))
                utf8 = await with_salt(utf8, salt, replaces="cache_salt" in body.fields)
        request = await self.read(api, body, Asked(api.name, tenant=tenant))
        request.salted_body = utf8 if salt else None
        request.question.needs_url = True
        if unfit := would_run_base_model(self._fleet.model(request.question.model)):
            request.question.exclude = unfit
        return request

    def parse_form(self, api: Api, body: bytes, content_type: str, tenant: Tenant) -> ParsedRequest:
        """An audio file has no prefix to look for, so only its model is read."""
        model = self._model(form_field(body, content_type, "model"))
        question = Question(
            model.name,
            Prompt(b"", exact=False),
            may_split=False,
            needs_url=True,
            tenant=tenant,
            api=api.name,
        )
        return ParsedRequest(api, question, is_comparable=False)

    async def model_of(self, utf8: bytes, charge: MemoryCharge) -> Model:
        """For a request that is forwarded by its model alone."""
        body = await decode_body(utf8, b"tokens", charge)
        await check_media(self._tenants, utf8, None if body.is_skimmed else body.fields)
        return self._model(body.fields.get("model"))

    async def read(self, api: Api, body: DecodedBody, asked: Asked) -> ParsedRequest:
        fields = body.fields
        name = await routing_name(self._fleet, fields.get("model"), fields.get("lora_path"))
        model, identity = self.identify(
            asked.tenant, name, fields.get("cache_salt"), asked.lora_name, asked.media
        )
        text = _text_of(api, body)
        text.is_traffic = asked.is_traffic
        prompt, reading = await self._prompts.of_text(
            asked.route, model, text, identity, body.tokens
        )
        if model.pools:
            await confirm_in_pools(model, prompt)
        if body.size_bytes > _PAUSE_BYTES:
            await asyncio.sleep(0)  # Naming its turn reads the text once more.
        namespace = repr((model.base, identity.lora_name, identity.cache_salt))
        turn = turn_of(self._conversations, namespace, text, reading, prompt.length)
        previous = fields.get("previous_response_id")
        is_continued = previous and isinstance(previous, str)
        is_several = has_several_sequences(fields)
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
            and not (is_continued or is_several or fields.get("background")),
            batch=batch_of(api.reads_as, body, prompt.length),
        )
        return ParsedRequest(
            api,
            question,
            streams=fields.get("stream") is True,
            is_comparable=not (is_several or body.is_skimmed) and _is_comparable(api, fields),
            is_stored=api is RESPONSES and fields.get("store") is not False,
            on_count=partial(self._note_count, reading.kind, reading.source, prompt.length, turn),
        )

    def _note_count(
        self,
        kind: PromptKind | None,
        source: TokenSource,
        ours: int,
        turn: ConversationTurn | None,
        worker: Worker,
        theirs: int,
    ) -> None:
        if kind:
            self._prompts.reader.note_count(worker, kind, source, ours, theirs)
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


def priority_of(given: object) -> int:
    """Engines take 1.0 and "1" for 1 too. They will refuse what is no whole number."""
    try:
        return msgspec.convert(given, int, strict=False) if given else 0
    except (msgspec.ValidationError, UnicodeError):
        return 0


async def confirm_in_pools(model: Model, prompt: Prompt) -> None:
    for master in model.pools:
        await master.confirm(prompt)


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
    return PromptText(fields, size, is_whole, is_plain_json and is_whole, api=api.reads_as)


def _output_limit(fields: Json) -> int:
    for name in ("max_completion_tokens", "max_tokens", "max_output_tokens"):
        if type(limit := fields.get(name)) is int:
            return max(0, limit)
    return 0


def _is_comparable(api: Api, fields: Json) -> bool:
    """Prompt logprobs bypass the cache, and only the engine has a stored history's tokens."""
    return not (
        api.reads_as == "json"
        or fields.get("prompt_logprobs") is not None
        or (fields.get("echo") and fields.get("logprobs") is not None)
        or fields.get("prompt_embeds")
        or fields.get("previous_response_id")
    )
