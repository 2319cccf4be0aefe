"""What `/v1/route` and `/v1/overlap` are asked."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from indexer import Media
from indexer.kernel import MAX_TOKEN
from router.engines.apis import QUESTION_APIS, Api, api_told_from
from router.engines.text import ApiName
from router.errors import BadInput
from router.prompts.fields import DecodedBody
from router.prompts.request import Token

_Count = Annotated[int, Meta(ge=0, le=MAX_TOKEN)]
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


def api_of(asked: RouteQuestion, body: DecodedBody) -> Api:
    if asked.api is None:
        return api_told_from(body.fields)
    field = _PROMPT_FIELD.get(asked.api, "messages")
    if body.fields.get(field) is None and not body.is_skimmed:
        raise BadInput("bad_prompt", f"A body of the {asked.api} API needs `{field}`.")
    return QUESTION_APIS[asked.api]


def media_of(asked: RouteQuestion) -> list[Media]:
    return [Media(item.id, item.offset, item.length) for item in asked.media or ()]
