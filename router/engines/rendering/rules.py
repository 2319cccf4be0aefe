"""The parts that make up an engine's rendering rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from router.engines.rendering.common import Renderer, TemplateTraits
from router.engines.rendering.template import ChatTemplate
from router.engines.text import Json

# What the rules raise at a body of the wrong shape. The engine will say what is wrong with it.
MALFORMED = (LookupError, TypeError, AttributeError, ValueError, RecursionError)


@dataclass(frozen=True, slots=True, eq=False)
class RenderingRules:
    """How one engine gets from a body of any API to a prompt's text."""

    conversions: dict[str, Callable[[Json, TemplateTraits], Json]]
    """By API, how a body becomes a valid chat."""
    renderer: Callable[[dict[str, ChatTemplate]], Renderer]
    for_tokenize: Callable[[Json], Json]
    has_render_routes: bool = False
    is_known: Mapping[str, Callable[[Json], bool]] = field(default_factory=dict)
    """By API, whether a body has only parts that its conversion knows."""
    chats_take_special_tokens: bool = False
    """Whether a chat's `add_special_tokens` is obeyed."""
    may_drop_inline_system: bool = False
    """Whether a system message in mid-chat counts as taken only if its words reach the prompt."""
