"""From a request's body to the prompt that the index can score."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from indexer import Media, Prompt
from indexer.kernel import MAX_TOKEN, TOKEN_BYTES, pack_tokens
from router.engines.text import PromptText
from router.errors import BadInput, TooLarge
from router.fleet.model import Model
from router.prompts.json_cost import too_complex
from router.prompts.reader import PromptReader, PromptTokens
from router.requests.tenants.directory import TenantDirectory

Token = Annotated[int, Meta(ge=0, le=MAX_TOKEN)]
_MAX_MEDIA_TOKENS = 1 << 20
_MEDIA_COVERAGE = 4  # Items may overlap a little. Many overlaps would stall the event loop.


class CacheIdentity(NamedTuple):
    """What, besides its tokens, decides which cached blocks a prompt can use."""

    lora_name: str | None = None
    cache_salt: str | None = None
    media: Sequence[Media] = ()


class PromptBuilder:
    """Builds prompts from tokens or from text, and refuses those that are too large."""

    def __init__(
        self, reader: PromptReader, max_tokens: int, tenants: TenantDirectory | None = None
    ) -> None:
        self.tenants = tenants or TenantDirectory()
        self.reader = reader
        self._max_tokens = max_tokens

    def of_tokens(self, tokens: bytes, identity: CacheIdentity, *, exact: bool = True) -> Prompt:
        length = len(tokens) // TOKEN_BYTES
        self.check_length(length)
        if identity.media:
            covered = sum(max(0, min(item.length, length - item.offset)) for item in identity.media)
            if covered > _MEDIA_COVERAGE * length or len(identity.media) > max(length, 16):
                raise BadInput("bad_media", "The `media` items overlap. Give each its own tokens.")
            if covered > _MAX_MEDIA_TOKENS:
                raise too_complex(f"Its media may cover {_MAX_MEDIA_TOKENS} tokens.")
        prompt = Prompt(tokens, *identity, exact=exact)
        # An orphan does not name its salt, so a prompt could claim another tenant's blocks.
        prompt.may_heal = not self.tenants.has_isolated
        return prompt

    def check_length(self, tokens: int) -> None:
        if tokens > self._max_tokens:
            raise TooLarge(
                "prompt_too_long",
                f"The prompt has {tokens} tokens; max_prompt_tokens is {self._max_tokens}.",
            )

    async def of_text(
        self,
        route: str,
        model: Model,
        text: PromptText,
        identity: CacheIdentity,
        tokens: bytes | None = None,
    ) -> tuple[Prompt, PromptTokens]:
        """`tokens` are those already cut out of the body's `prompt`."""
        text.cache_salt = identity.cache_salt
        if tokens is None and text.api == "completions":
            tokens = _settle_prompt(text)
        elif text.api == "chat" and not _has_messages(text):
            text.tokenizable = False
        if tokens is None:
            reading = await self.reader.read(model, text, media_given=bool(identity.media))
        else:
            reading = PromptTokens(text.truncated(tokens), "given", text.exact)
        self.reader.counts[route, reading.source] += 1
        if identity.media or reading.media:
            is_real = reading.source != "text"
            identity = identity._replace(media=(identity.media or reading.media) if is_real else ())
        return self.of_tokens(reading.tokens, identity, exact=reading.exact), reading


def _has_messages(text: PromptText) -> bool:
    messages = text.body["messages"]
    return isinstance(messages, list) and dict in map(type, messages)


def _settle_prompt(text: PromptText) -> bytes | None:
    """A prompt may be words or tokens, or a list of either. A list is routed by its first."""
    prompt = text.body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]
        text.body = text.chat = text.body | {"prompt": prompt}
    if isinstance(prompt, str):
        return None
    try:
        return pack_tokens(msgspec.convert(prompt, list[Token]))
    except msgspec.ValidationError:
        text.tokenizable = False  # the engine will say what is wrong with it
        return None
