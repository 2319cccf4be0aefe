"""What the proxy needs to know of a client's request. The bytes themselves go on unchanged."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from api.http.asgi import as_utf8, bad_json
from indexer.events.decode import DECODE_ERRORS
from indexer.kernel import cut_tokens
from router.core.errors import BadInput
from router.policy.decision import Question
from router.prompts import dialects
from router.prompts.request import Identity
from router.prompts.text import Json, Text
from router.service.service import Service

_MAX_VALUES = 250_000
_SLICE_BYTES = 512 << 10


class Api(NamedTuple):
    name: str
    rewrite: Callable[[Json], Json] | None = None
    """How its bodies become a chat or a completion, if they are not one."""
    first_token_mark: bytes = b""
    """Some streams open with events that precede the prefill."""


APIS = {
    "/v1/chat/completions": Api("chat"),
    "/v1/completions": Api("completions"),
    "/v1/responses": Api("responses", dialects.from_responses, b".delta"),
    "/v1/messages": Api("messages", dialects.from_messages, b"_delta"),
    "/v1/embeddings": Api("embeddings", dialects.from_embeddings),
}


@dataclass(slots=True)
class ProxyRequest:
    api: Api
    question: Question
    streams: bool
    is_comparable: bool
    """Whether the reply's cached tokens will be this one prompt's prefix hit."""
    local_text: Text | None
    """Kept where it was tokenized locally, to be checked if the reply counts otherwise."""


class _Envelope(msgspec.Struct):
    model: str | None = None
    stream: bool | None = None
    cache_salt: str | None = None
    previous_response_id: str | None = None


async def read_request(service: Service, api: Api, raw: bytes) -> ProxyRequest:
    body = as_utf8(raw)
    body, tokens = cut_tokens(body, b"prompt") if api.name == "completions" else (body, None)
    is_skimmed = len(body) > _SLICE_BYTES and await _has_too_many_values(body)
    fields, is_plain_json = (_skim(body), False) if is_skimmed else _decode(body)
    rewrite = None if is_skimmed else api.rewrite
    name = fields.get("model")
    model = (
        service.fleet.model(name) if name and isinstance(name, str) else service.fleet.sole_model()
    )
    if model is None or not isinstance(name, str | None):
        raise BadInput("model_needed", "Set `model` to a name that GET /v1/models lists.")
    if api.name == "completions":
        fields.pop("messages", None)
    text = Text(rewrite(fields) if rewrite else fields, len(raw), not api.rewrite, is_plain_json)
    salt = fields.get("cache_salt")
    salt = salt.encode(errors="replace").decode() if isinstance(salt, str) else None
    prompt, reading = await service.prompts.of_text(
        api.name, model, text, Identity(model.adapter, salt), tokens
    )
    for master in model.pools:
        await master.confirm(prompt)
    previous = fields.get("previous_response_id")
    question = Question(
        model.name,
        prompt,
        bound_to=service.homes.worker_of(previous) if isinstance(previous, str) else None,
        may_split=not api.rewrite and is_plain_json,
        needs_url=True,
    )
    local_text = text if reading.source == "local" and text.exact else None
    is_comparable = not is_skimmed and _is_comparable(fields)
    return ProxyRequest(api, question, fields.get("stream") is True, is_comparable, local_text)


async def _has_too_many_values(body: bytes) -> bool:
    """Making objects of millions would stop the loop for seconds. This errs on the high side."""
    values = 0
    for start in range(0, len(body), _SLICE_BYTES):
        values += sum(body.count(mark, start, start + _SLICE_BYTES) for mark in b",[{")
        if values > _MAX_VALUES:
            return True
        await asyncio.sleep(0)
    return False


def _skim(body: bytes) -> Json:
    """The body's own first bytes stand in for its prompt."""
    try:
        envelope = msgspec.json.decode(body, type=_Envelope)
    except DECODE_ERRORS as error:
        raise bad_json(error) from None
    return msgspec.structs.asdict(envelope) | {"prompt": body[:_SLICE_BYTES].decode("latin-1")}


def _decode(body: bytes) -> tuple[Json, bool]:
    try:
        fields, is_plain_json = msgspec.json.decode(body), True
    except DECODE_ERRORS as error:
        # Engines read JSON with Python's own parser, which lets NaN and lone surrogates through.
        try:
            fields, is_plain_json = json.loads(body), False
        except (ValueError, RecursionError):
            raise bad_json(error) from None
    if not isinstance(fields, dict):
        raise BadInput("bad_json", "The body must be a JSON object.")
    return fields, is_plain_json


def _is_comparable(fields: Json) -> bool:
    """Siblings hit on each other's blocks, and prompt logprobs bypass the cache."""
    prompt = fields.get("prompt")
    has_several = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    return not (
        has_several
        or fields.get("n") not in (None, 1)
        or fields.get("prompt_logprobs") is not None
        or (fields.get("echo") and fields.get("logprobs") is not None)
        or fields.get("prompt_embeds")
        or fields.get("previous_response_id")
        or fields.get("use_beam_search")
    )
