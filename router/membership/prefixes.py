"""The named prefixes that operators have registered."""

import logging
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from indexer import Prompt
from indexer.kernel import MAX_TOKEN
from router.engines.text import Json
from router.errors import BadInput, Duplicate, NotFound, explained, quoted
from router.fleet.spec import Name
from router.state.records import Change, Records

log = logging.getLogger(__name__)
MAX_PREFIXES = 256
_Tokens = Annotated[
    list[Annotated[int, Field(ge=0, le=MAX_TOKEN, strict=True)]],
    Field(min_length=1, fail_fast=True),
]
_Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class PrefixSpec(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        hide_input_in_errors=True,
        json_schema_extra={
            "examples": [{"id": "support", "model": "my-model", "prompt": "You are…", "copies": 2}]
        },
    )

    id: Name
    model: Name
    copies: int = Field(1, ge=1, le=4096, description="How many workers should hold it.")
    token_ids: _Tokens | None = None
    prompt: str | None = Field(None, min_length=1)
    messages: _Objects | None = Field(None, min_length=1)
    tools: _Objects | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    lora_name: Name | None = None
    cache_salt: str | None = Field(None, max_length=1024)

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if [self.token_ids, self.prompt, self.messages].count(None) != 2:
            raise ValueError("give exactly one of `token_ids`, `prompt` and `messages`")
        try:
            msgspec.json.encode([self.messages, self.tools, self.chat_template_kwargs])
        except (UnicodeError, RecursionError):
            raise ValueError("the chat holds broken Unicode, or nests too deeply") from None
        return self

    def as_request(self) -> Json:
        names = {"prompt", "messages", "tools", "chat_template_kwargs", "cache_salt"}
        body = self.model_dump(include=names, exclude_none=True)
        body |= {"prompt": self.token_ids} if self.token_ids else {}
        return body | {"model": self.lora_name or self.model, "max_tokens": 1}


@dataclass(slots=True)
class Warming:
    """The last warming of one prefix on one worker."""

    at: float
    unconfirmed: int = 0


@dataclass(slots=True)
class Prefix:
    spec: PrefixSpec
    prompt: Prompt | None = None
    read_at: float = 0.0
    error: str | None = None
    attempts: dict[str, Warming] = field(default_factory=dict)


class Catalog:
    def __init__(self, records: Records) -> None:
        self._records = records
        self.prefixes: dict[str, Prefix] = {}
        records.listeners["prefix"] = self._settle

    def get(self, id: str) -> Prefix:
        if id not in self.prefixes:
            raise NotFound(
                "prefix_not_found",
                f"No prefix has the id {quoted(id)}. GET /v1/prefixes lists them.",
            )
        return self.prefixes[id]

    async def create(self, spec: PrefixSpec) -> Prefix:
        def change() -> Change:
            if spec.id in self.prefixes:
                raise Duplicate(
                    "prefix_exists", f"The prefix {quoted(spec.id)} exists. DELETE it first."
                )
            if len(self.prefixes) >= MAX_PREFIXES:
                raise BadInput(
                    "too_many_prefixes", f"There are {MAX_PREFIXES} already. DELETE one."
                )
            return Change(spec.model_dump(exclude_none=True))

        await self._records.write("prefix", spec.id, change)
        return self.get(spec.id)

    async def delete(self, id: str) -> None:
        def change() -> Change:
            self.get(id)
            return Change(None)

        await self._records.write("prefix", id, change)

    def _settle(self, id: str) -> None:
        self.prefixes.pop(id, None)
        record = self._records.get("prefix", id)
        if record and record.fields is not None:
            try:
                self.prefixes[id] = Prefix(PrefixSpec.model_validate(record.fields))
            except ValidationError as error:
                log.error("The stored prefix %s is left out. %s", id, explained(error.errors()))
