"""A model's own chat template, in a sandbox, with the helpers that templates expect."""

import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router.engines.rendering.sandbox import Sandbox
from router.engines.text import Json


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and renders as its contents."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class ChatTemplate:
    """One compiled template, which renders as the `transformers` library would."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        self.source = source
        self.tree = environment.parse(source)
        self._template = environment.from_string(source)
        self._template.globals = {}  # They are among the defaults, so no rendering copies them.
        self._defaults = environment.globals | {"documents": None, "tools": None} | special_tokens

    def render(self, messages: list[Json], arguments: Json) -> list[str]:
        """Return the text in the pieces that the template makes."""
        variables = {**self._defaults, **arguments, "messages": messages}
        context = self._template.new_context(variables, shared=True)
        return list(self._template.root_render_func(context))

    def with_inline_system(self, words: str) -> str | None:
        """Render a chat whose second system message is `words`. None if the template refuses.

        Both engines make this trial without the helpers and the special tokens, so a template
        that needs those refuses too.
        """
        turns = [("system", "t"), ("user", "t"), ("system", words), ("user", "t")]
        messages = [{"role": role, "content": content} for role, content in turns]
        bare = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
        )
        try:
            return bare.from_string(self.source).render(
                messages=messages, add_generation_prompt=False
            )
        except (TemplateError, TypeError):
            return None


def template_for(templates: dict[str, ChatTemplate], tools: list[Json] | None) -> ChatTemplate:
    """A model may ship a second template for chats with tools."""
    return templates["tool_use" if tools is not None and "tool_use" in templates else "default"]


def is_view_of(node: nodes.Node | None, names: set[str], key: str | None = None) -> bool:
    """Whether an expression is one of these variables, or its `key`, perhaps filtered or sliced."""
    match node:
        case nodes.Filter(node=inner) | nodes.Test(node=inner):
            return is_view_of(inner, names, key)
        case nodes.Getitem(node=inner, arg=nodes.Slice()):
            return is_view_of(inner, names, key)
        case nodes.Name(name=name):
            return key is None and name in names
        case nodes.Getattr(node=inner, attr=found):
            return found == key and isinstance(inner, nodes.Name) and inner.name in names
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=found)):
            return key is not None and found == key and name in names
    return False
