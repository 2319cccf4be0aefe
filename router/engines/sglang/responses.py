"""Turns a Responses body into a chat, as SGLang does."""

import base64
import zlib
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from router.engines.rendering.common import (
    TemplateTraits,
    custom_tool_schema,
    function_tool,
    given,
    parsed_arguments,
    text_part,
    tool_call,
    tool_message,
)
from router.engines.text import Json

_DEVELOPER_LABEL = "Developer instructions:\n"
_PACKED_REASONING = "sglang-reasoning-v1."
_MAX_UNPACKED_BYTES = 2 << 20  # A small body must not unpack into a huge one.


class _ReasoningUnpacker:
    """SGLang hands reasoning to a stateless client as compressed text, and reads it back."""

    def __init__(self) -> None:
        self._bytes_left = _MAX_UNPACKED_BYTES

    def unpack(self, packed: str) -> str:
        """Raises `ValueError` once a request's reasoning is too long to be rendered here."""
        if not packed.startswith(_PACKED_REASONING):
            return ""
        try:
            raw = base64.urlsafe_b64decode(packed.removeprefix(_PACKED_REASONING))
            utf8 = zlib.decompressobj().decompress(raw, self._bytes_left + 1)
        except (ValueError, zlib.error):
            self._bytes_left //= 2  # It may have failed only after unpacking all that was left.
            return ""
        self._bytes_left -= len(utf8)
        if self._bytes_left < 0:
            raise ValueError("The packed reasoning is too long.")
        try:
            return utf8.decode()
        except UnicodeError:
            return ""


def as_chat(body: Json, traits: TemplateTraits) -> Json:
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: list[Json] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    unpacker = _ReasoningUnpacker()
    messages += map(_merged, _turns(filter(None, (_message(item, unpacker) for item in items))))
    tools = [_tool(t) for t in body.get("tools") or () if t["type"] in ("function", "custom")]
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        choice = function_tool({"name": choice["name"]}) if "name" in choice else None
    return given(body, "chat_template_kwargs") | {
        "messages": messages if traits.inline_system else _with_system_first(messages),
        "tools": tools or None,
        "tool_choice": choice if tools else None,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
    }


def _message(item: Json, unpacker: _ReasoningUnpacker) -> Json | None:
    kind = item.get("type")
    if kind in ("function_call", "custom_tool_call"):
        is_custom = kind == "custom_tool_call"
        arguments = {"input": item.get("input") or ""} if is_custom else item.get("arguments")
        id = item.get("call_id") or item.get("id")
        call = tool_call(id, item["name"], parsed_arguments(arguments))
        return {"role": "assistant", "tool_calls": [call]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return tool_message(item.get("call_id"), _output(item.get("output", "")))
    if kind == "reasoning":
        thought = _joined(item.get("summary")) or _joined(item.get("content"))
        thought = thought or unpacker.unpack(item.get("encrypted_content") or "")
        return {"role": "assistant", "reasoning_content": thought} if thought else None
    message = {"role": item["role"]} | given(item, "content", "phase")
    if isinstance(item.get("content"), list):
        message["content"] = [_part(part) for part in item["content"]]
    return _as_system(message) if item["role"] == "developer" else message


def _part(part: Json) -> Json:
    is_text = part["type"] in ("input_text", "output_text", "text")
    return text_part(part.get("text", "")) if is_text else part


def _output(output: Any) -> Any:
    if not isinstance(output, list):
        return output
    if any(part.get("type") == "input_image" for part in output):
        return [_part(part) for part in output]
    return "".join(part.get("text", "") for part in output)


def _joined(parts: list[Json] | None) -> str:
    return "\n".join(part["text"] for part in parts or () if part.get("text"))


def _as_system(message: Json) -> Json:
    content = message["content"]
    if isinstance(content, str):
        content = _DEVELOPER_LABEL + content
    elif first := next((part for part in content if part["type"] == "text"), None):
        first["text"] = _DEVELOPER_LABEL + first["text"]
    return message | {"role": "system", "content": content}


def _turns(messages: Iterable[Json]) -> list[list[Json]]:
    """Group the neighbouring items that belong to one turn of the assistant's."""
    turns: list[list[Json]] = []
    phase, is_only_reasoning = None, False
    for message in messages:
        continues = (
            phase == message.get("phase")
            or is_only_reasoning
            or (phase == "commentary" and "tool_calls" in message)
        )
        if not (continues and turns and turns[-1][0]["role"] == message["role"] == "assistant"):
            turns.append([])
            phase, is_only_reasoning = None, True
        turns[-1].append(message)
        phase = message.get("phase") or phase
        is_only_reasoning = is_only_reasoning and "reasoning_content" in message
    return turns


def _merged(turn: list[Json]) -> Json:
    if len(turn) == 1:
        return turn[0]
    merged: Json = {"role": "assistant"}
    for message in turn:
        merged |= given(message, "phase")
    if calls := [call for message in turn for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if thoughts := [m["reasoning_content"] for m in turn if "reasoning_content" in m]:
        merged["reasoning_content"] = "\n".join(thoughts)
    contents = [m["content"] for m in turn if m.get("content") not in (None, "")]
    # Strings are joined until the first list of parts, after which each is a part of its own.
    texts = list(takewhile(lambda content: isinstance(content, str), contents))
    if len(texts) == len(contents):
        return merged | {"content": "\n\n".join(texts)}
    rest = [part for content in contents[len(texts) :] for part in _as_parts(content)]
    return merged | {"content": [text_part("\n\n".join(texts)), *rest] if texts else rest}


def _as_parts(content: Any) -> list[Json]:
    return content if isinstance(content, list) else [text_part(content)]


def _with_system_first(messages: list[Json]) -> list[Json]:
    system = [part for m in messages if m["role"] == "system" for part in _as_parts(m["content"])]
    others = [message for message in messages if message["role"] != "system"]
    merged = "\n\n".join(part["text"] for part in system if "text" in part)
    return [{"role": "system", "content": merged}, *others] if system else others


def _tool(tool: Json) -> Json:
    description, parameters = tool.get("description"), tool.get("parameters")
    if tool["type"] == "custom":
        description, parameters = _custom_description(tool), custom_tool_schema()
    function = {"name": tool["name"], "description": description, "parameters": parameters}
    return function_tool(function | {"strict": tool.get("strict") or False})


def _custom_description(tool: Json) -> str | None:
    paragraphs, form = [tool.get("description")], tool.get("format") or {}
    if form.get("type") == "grammar":
        syntax, definition = form.get("syntax") or "lark", form.get("definition") or ""
        paragraphs.append(f"The payload must conform to this {syntax} grammar:\n{definition}")
    return "\n\n".join(filter(None, paragraphs)) or None
