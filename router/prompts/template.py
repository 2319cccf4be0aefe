"""A model's own chat template, in a sandbox, with the helpers that templates expect."""

import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router.prompts.chat import conversation, template_arguments, tools_of
from router.prompts.text import Json

_CUT_HERE = "CONTINUE_FINAL_MESSAGE_TAG "


class _Generation(Extension):
    """`{% generation %}` marks text for training, and renders as its contents."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        self._takes_parts = _loops_over_content(environment.parse(source))
        self._knows_developer = '"developer"' in source or "'developer'" in source
        self._template = environment.from_string(source)
        self._special_tokens = special_tokens

    def render(self, body: Json) -> str:
        messages = conversation(
            body["messages"], takes_parts=self._takes_parts, knows_developer=self._knows_developer
        )
        continues = body.get("continue_final_message")
        if continues:
            _mark_end(messages[-1])
        text = self._template.render(
            {"documents": None, "tools": tools_of(body), **self._special_tokens}
            | template_arguments(body),
            messages=messages,
            add_generation_prompt=body.get("add_generation_prompt", True),
        )
        if not continues:
            return text
        end = text.rindex(_CUT_HERE.strip())
        # A template that trimmed the mark's space would have trimmed the message's too.
        return text[:end] if text.startswith(_CUT_HERE, end) else text[:end].rstrip()


def _mark_end(message: Json) -> None:
    if isinstance(message["content"], str):
        message["content"] += _CUT_HERE
    else:
        message["content"][-1]["text"] += _CUT_HERE


def _loops_over_content(tree: nodes.Template) -> bool:
    """Such a template gets a message's parts as a list, and any other gets them joined."""
    if any(_is_content(loop.iter, {"content"}) for loop in _loops_outside_macros(tree)):
        return True
    calls = list(tree.find_all(nodes.Call))
    for macro in tree.find_all(nodes.Macro):
        fed = {
            parameter.name
            for call in calls
            if isinstance(call.node, nodes.Name) and call.node.name == macro.name
            for parameter, argument in zip(macro.args, call.args, strict=False)
            if _is_content(argument, set())
        }
        if any(_is_content(loop.iter, fed) for loop in macro.find_all(nodes.For)):
            return True
    return False


def _loops_outside_macros(tree: nodes.Template) -> list[nodes.For]:
    inside = {id(x) for macro in tree.find_all(nodes.Macro) for x in macro.find_all(nodes.For)}
    return [loop for loop in tree.find_all(nodes.For) if id(loop) not in inside]


def _is_content(node: nodes.Node | None, aliases: set[str]) -> bool:
    match node:
        case nodes.Name(name=name):
            return name in aliases
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return True
        case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _is_content(inner, aliases)
    return False
