"""The shapes that both engines' rules share."""

import json
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from router.engines.build import EngineBuild
from router.engines.text import Json


class TemplateTraits(NamedTuple):
    """What an engine asks of a model before it turns a Messages or Responses body into a chat."""

    inline_system: bool = True
    """Whether a system message may stand in the middle of a chat."""
    thinking_off_effort: str = "none"
    """The effort that vLLM gives to disabled thinking."""
    reads_reasoning: bool = True
    """Whether the template reads a message's `reasoning_content`."""
    thinking_switches: tuple[str, ...] = ("enable_thinking", "thinking")
    """The template arguments that turn thinking on and off."""
    parses_reasoning: bool = True
    """Whether SGLang was started with a reasoning parser."""
    build: EngineBuild = EngineBuild()
    """The engine's release. An unknown one is taken for the latest."""


class Rendered(Struct, frozen=True):
    pieces: list[str]
    """The text as the template gave it. To join a long history would cost a copy of it."""
    tail: str = ""
    """Text that the engine tokenizes apart, and appends."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Renderer(Protocol):
    """One engine's way with one model's templates."""

    traits: TemplateTraits

    def render(self, chat: Json) -> Rendered: ...


def text_part(text: Any) -> Json:
    return {"type": "text", "text": text}


def image_part(source: Any) -> Json:
    """An Anthropic image as a chat's part."""
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    return {"type": "image_url", "image_url": {"url": url}}


def content_of(parts: list[Json]) -> str | list[Json]:
    """Both engines turn a lone text part into a string."""
    return parts[0]["text"] if len(parts) == 1 and parts[0]["type"] == "text" else parts


def tool_call(id: Any, name: Any, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_message(id: Any, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": id, "content": content}


def function_tool(function: Json) -> Json:
    return {"type": "function", "function": function}


def object_schema(schema: Json) -> Json:
    return schema if "type" in schema else schema | {"type": "object"}


def custom_tool_schema(description: str = "The freeform text payload for this tool.") -> Json:
    """Both engines show a free-text tool to the model as a function of one string."""
    payload = {"type": "string", "description": description}
    return {
        "type": "object",
        "properties": {"input": payload},
        "required": ["input"],
        "additionalProperties": False,
    }


def parsed_arguments(arguments: Any) -> Json:
    """A call's arguments as an object. Anything else becomes an empty one."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            return {}
    return arguments if isinstance(arguments, dict) else {}


def with_text_arguments(message: Json) -> Json:
    """The engines' request types want a call's arguments as JSON text."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"].get("arguments")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}


def given(body: Json, *names: str) -> Json:
    """Those of these fields that are set, in this order."""
    return {name: body[name] for name in names if body.get(name) is not None}
