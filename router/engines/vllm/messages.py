"""Turns an Anthropic Messages body into a chat, as vLLM does."""

from typing import Any

from router.engines.rendering.common import (
    TemplateTraits,
    content_of,
    function_tool,
    given,
    image_part,
    object_schema,
    text_part,
    tool_call,
    tool_message,
)
from router.engines.text import BILLING_LINE, Json, objects_in

_TOOL_CHANGES = ("tool_addition", "tool_removal")
_THINKING_OFF = ("disabled", "between_tools")
_THINKING_TYPES = ("enabled", "adaptive", *_THINKING_OFF)
_RESULT_BLOCKS = frozenset(["text", "image", "tool_reference"])
_BLOCKS = _RESULT_BLOCKS.union(
    ["tool_use", "tool_result", "thinking", "redacted_thinking"], _TOOL_CHANGES
)


def is_known(body: Json) -> bool:
    if body.get("thinking") and body["thinking"]["type"] not in _THINKING_TYPES:
        return False
    for message in body["messages"]:
        for block in () if isinstance(message["content"], str) else message["content"]:
            if block["type"] not in _BLOCKS:
                return False
            inner = block.get("content")
            if isinstance(inner, list) and any(x.get("type") not in _RESULT_BLOCKS for x in inner):
                return False
    return all(block["type"] == "text" for block in objects_in(body.get("system")))


def as_chat(body: Json, traits: TemplateTraits) -> Json:
    system = body.get("system") or ""
    leading = [system if isinstance(system, str) else _system_text(system)]
    messages: list[Json] = []
    for message in body["messages"]:
        role, content = message["role"], message["content"]
        if role != "system":
            messages += _from_content(role, content, traits)
        elif not traits.inline_system:
            leading.append(_system_text(content))
        elif text := _system_text(content):
            messages.append({"role": "system", "content": text})
    if any(leading):
        messages.insert(0, {"role": "system", "content": "".join(leading)})
    effort = (body.get("output_config") or {}).get("effort")
    return given(body, "chat_template_kwargs") | {
        "messages": messages,
        "tools": _tools(body),
        "reasoning_effort": traits.thinking_off_effort if disables_thinking(body) else effort,
    }


def disables_thinking(body: Json) -> bool:
    thinking = body.get("thinking")
    return isinstance(thinking, dict) and thinking.get("type") in _THINKING_OFF


def _system_text(content: Any) -> str:
    blocks = [text_part(content)] if isinstance(content, str) else content
    texts = (block.get("text") or "" for block in blocks if block["type"] == "text")
    return "".join(text for text in texts if not text.startswith(BILLING_LINE))


def _from_content(role: str, content: Any, traits: TemplateTraits) -> list[Json]:
    """Tool results come first, as messages of their own, and then whatever else there is."""
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results, parts, calls, thoughts = [], [], [], []
    for block in content:
        kind = block["type"]
        if kind == "text" and block.get("text"):
            parts.append(text_part(block["text"]))
        elif kind == "thinking" and block.get("thinking") is not None:
            thoughts.append(block["thinking"])
        elif kind == "tool_use":
            calls.append(tool_call(block.get("id"), block.get("name") or "", block.get("input")))
        elif kind == "tool_result" and role == "user":
            results += _from_result(block.get("tool_use_id") or "", block.get("content"), traits)
        elif kind == "tool_result":
            parts.append(text_part(f"Tool result: {block.get('content') or ''}"))
        elif kind == "image" and block.get("source"):
            parts.append(image_part(block["source"]))
    own: Json = {"role": role}
    if thoughts:
        own["reasoning"] = "".join(thoughts)
    if calls:
        own["tool_calls"] = calls
    if parts:
        own["content"] = content_of(parts)
    return [*results, own] if parts or role != "user" else results


def _from_result(id: str, content: Any, traits: TemplateTraits) -> list[Json]:
    if not isinstance(content, list):
        return [tool_message(id, content or "")]
    texts, images, references = [], [], []
    for item in content:
        if item.get("type") == "text":
            texts.append(item.get("text", ""))
        elif item.get("type") == "image":
            images.append(image_part(item.get("source", {})))
        elif item.get("type") == "tool_reference" and (
            name := item.get("tool_name") or item.get("name")
        ):
            references.append({"type": "tool_reference", "name": name})
    text = "\n".join(texts)
    shown = [{"role": "user", "content": images}] if images else []
    if not references:
        return [tool_message(id, text), *shown]
    if traits.build.is_before("0.34"):
        return [tool_message(id, text), *shown, tool_message(id, references)]
    return [tool_message(id, [*references, text_part(text)] if text else references), *shown]


def _tools(body: Json) -> list[Json] | None:
    changes = [
        block
        for message in body["messages"]
        if message["role"] == "system"
        for block in objects_in(message["content"])
        if block["type"] in _TOOL_CHANGES
    ]
    tools = _after_changes(body.get("tools") or [], changes) if changes else body.get("tools")
    return None if tools is None else [_tool(tool) for tool in tools]


def _after_changes(declared: list[Json], changes: list[Json]) -> list[Json]:
    tools = {tool["name"]: tool for tool in declared}
    is_removed = {}
    for change in changes:
        definition = change["tool"].get("definition")
        name = (definition or change["tool"])["name"]
        is_removed[name] = change["type"] == "tool_removal"
        if not is_removed[name]:
            tools[name] = definition or tools[name] | {"defer_loading": None}
    return [tool for name, tool in tools.items() if not is_removed.get(name)]


def _tool(tool: Json) -> Json:
    function = given(tool, "name", "description", "strict", "defer_loading")
    return function_tool(function | {"parameters": object_schema(tool["input_schema"])})
