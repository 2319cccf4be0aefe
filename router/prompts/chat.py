"""Prepares a chat for its template the way vLLM does."""

import json
from typing import Any

from router.prompts.text import Json, text_of

_OPTIONAL_TOOL_FIELDS = ("strict", "defer_loading")


def conversation(messages: list[Json], *, takes_parts: bool, knows_developer: bool) -> list[Json]:
    prepared = [_message(message, takes_parts) for message in messages]
    if knows_developer or all(message["role"] != "developer" for message in prepared):
        return prepared
    for message in prepared:
        if message["role"] == "developer":
            message["role"] = "system"
    return _with_one_system_message(prepared)


def tools_of(body: Json) -> list[Json] | None:
    return [_tool(tool["function"]) for tool in body.get("tools") or ()] or None


def template_arguments(body: Json) -> Json:
    given = body.get("chat_template_kwargs")
    arguments = dict(given) if isinstance(given, dict) else {}
    for name in ("documents", "reasoning_effort"):
        if body.get(name) is not None:
            arguments[name] = body[name]
    if body.get("reasoning_effort") is not None:
        arguments.setdefault("enable_thinking", body["reasoning_effort"] != "none")
    return arguments


def _message(message: Json, takes_parts: bool) -> Json:
    role, content = message["role"], message.get("content")
    if takes_parts and role != "tool":
        content = [{"type": "text", "text": text} for text in _texts(content)]
    elif not isinstance(content, str):
        content = "\n".join(_texts(content))
    prepared = {"role": role, "content": content}
    if role == "assistant":
        if message.get("tool_calls"):
            prepared["tool_calls"] = [_tool_call(call) for call in message["tool_calls"]]
        if message.get("reasoning") is not None:
            prepared["reasoning"] = prepared["reasoning_content"] = message["reasoning"]
    elif role == "tool" and "tool_call_id" in message:
        prepared["tool_call_id"] = message["tool_call_id"]
    if isinstance(message.get("name"), str):
        prepared["name"] = message["name"]
    return prepared


def _texts(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [content]
    texts = (part if isinstance(part, str) else text_of(part) for part in content or ())
    return [text for text in texts if text is not None]


def _tool_call(call: Json) -> Json:
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    function = call["function"] | {"arguments": arguments if isinstance(arguments, dict) else {}}
    return call | {"function": function}


def _tool(function: Json) -> Json:
    ordered = {name: function.get(name) for name in ("name", "description", "parameters")}
    ordered |= {x: function[x] for x in _OPTIONAL_TOOL_FIELDS if function.get(x) is not None}
    return {"type": "function", "function": ordered}


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    texts = ["\n".join(_texts(m["content"])) for m in messages if m["role"] == "system"]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(message for message in messages if message["role"] != "system")]
