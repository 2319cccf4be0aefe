"""Each engine's rendering rules, gathered under one name."""

from collections.abc import Callable
from dataclasses import dataclass

from router.prompts.rendering import (
    sglang_chat,
    sglang_messages,
    sglang_responses,
    vllm_chat,
    vllm_messages,
    vllm_responses,
)
from router.prompts.rendering.common import Renderer, TemplateTraits
from router.prompts.rendering.template import ChatTemplate
from router.prompts.text import Json

# What the rules raise at a body of the wrong shape. The engine will say what is wrong with it.
MALFORMED = (LookupError, TypeError, AttributeError, ValueError, RecursionError)


@dataclass(frozen=True, slots=True, eq=False)
class RenderingRules:
    """How one engine gets from a body of any API to a prompt's text."""

    conversions: dict[str, Callable[[Json, TemplateTraits], Json]]
    """By API, how a body becomes a valid chat."""
    renderer: Callable[[dict[str, ChatTemplate]], Renderer]
    for_tokenize: Callable[[Json], Json]
    has_render_routes: bool


VLLM_RULES = RenderingRules(
    {"messages": vllm_messages.as_chat, "responses": vllm_responses.as_chat},
    vllm_chat.VllmRenderer,
    vllm_chat.for_tokenize,
    has_render_routes=True,
)
SGLANG_RULES = RenderingRules(
    {"messages": sglang_messages.as_chat, "responses": sglang_responses.as_chat},
    sglang_chat.SglangRenderer,
    sglang_chat.for_tokenize,
    has_render_routes=False,
)


def rules_of(engine: str) -> RenderingRules:
    """Any other engine is taken to render as vLLM does, until its replies say otherwise."""
    return SGLANG_RULES if engine == "sglang" else VLLM_RULES
