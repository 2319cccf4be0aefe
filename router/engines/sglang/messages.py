"""Turns an Anthropic Messages body into a chat, as SGLang does."""

from collections.abc import Iterable
from itertools import groupby, takewhile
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
from router.engines.text import Json


def as_chat(body: Json, traits: TemplateTraits) -> Json:
    turns, leading = _without_cleared(body["messages"]), _top_system_texts(body.get("system"))
    if not traits.inline_system:
        first = list(takewhile(lambda turn: turn["role"] == "system", turns))
        leading += filter(None, (_system_text(turn["content"]) for turn in first))
        turns = turns[len(first) :]
    messages: list[Json] = [{"role": "system", "content": "\n".join(leading)}] if leading else []
    for role, run in groupby(turns, lambda turn: turn["role"]):
        if role == "system" and not traits.inline_system:
            _attach_notes(messages, run)
        else:
            messages += [m for turn in run for m in _from_turn(role, turn["content"], traits)]
    custom = [tool for tool in body.get("tools") or () if tool.get("type") in (None, "custom")]
    return {
        "messages": messages,
        "tools": [_tool(tool) for tool in custom] or None,
        "tool_choice": _tool_choice(body.get("tool_choice") or {}),
        "chat_template_kwargs": _template_arguments(body, traits) or None,
    }


def _without_cleared(turns: list[Json]) -> list[Json]:
    """A system message may ask to be dropped once the user has spoken again."""
    last_user = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
    return [turn for at, turn in enumerate(turns) if at > last_user or not turn.get("clear_at")]


def _top_system_texts(system: Any) -> list[str]:
    if isinstance(system, str):
        return [system] if system.strip() else []
    return [block["text"] for block in system or () if block.get("text")]


def _system_text(content: Any) -> str:
    blocks = [text_part(content)] if isinstance(content, str) else content
    texts = (block["text"].strip() for block in blocks if block["type"] == "text")
    return "\n".join(filter(None, texts))


def _attach_notes(messages: list[Json], system_turns: Iterable[Json]) -> None:
    """Inline system messages that the template cannot take join the user's turn before them."""
    texts = filter(None, (_system_text(turn["content"]) for turn in system_turns))
    notes = [f"<system>{text}</system>" for text in texts]
    if not notes:
        return
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": ""})
    if isinstance(content := messages[-1]["content"], list):
        content += map(text_part, notes)
    else:
        messages[-1]["content"] = "\n\n".join(filter(None, [content, *notes]))


def _from_turn(role: str, content: Any, traits: TemplateTraits) -> list[Json]:
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    if role == "user":
        return _from_user_blocks(content)
    return [_from_other_blocks(role, content, traits)]


def _from_user_blocks(blocks: list[Json]) -> list[Json]:
    """Tool results and the user's own parts stay in the order they were sent."""
    messages = []
    for is_result, run in groupby(blocks, lambda block: block["type"] == "tool_result"):
        if is_result:
            messages += [message for block in run for message in _from_result(block)]
        elif parts := [part for block in run if (part := _part(block))]:
            messages.append({"role": "user", "content": content_of(parts)})
    return messages


def _from_other_blocks(role: str, blocks: list[Json], traits: TemplateTraits) -> Json:
    message: Json = {"role": role}
    parts = [part for block in blocks if (part := _part(block))]
    thoughts = [b["thinking"] for b in blocks if b["type"] == "thinking" and b.get("thinking")]
    if thoughts and traits.parses_reasoning:  # without a reasoning parser they are dropped
        thought = "\n".join(thoughts)
        if traits.reads_reasoning:
            message["reasoning_content"] = thought
        else:
            parts.insert(0, text_part(f"<think>{thought}\n</think>"))
    calls = [
        tool_call(block.get("id"), block["name"], block.get("input"))
        for block in blocks
        if block["type"] == "tool_use"
    ]
    if calls:
        message["tool_calls"] = calls
    return message | {"content": content_of(parts) if parts else ""}


def _from_result(block: Json) -> list[Json]:
    id, content = block.get("tool_use_id") or "", block.get("content")
    if not isinstance(content, list):
        return [tool_message(id, content or "")]
    parts = []
    for item in content:
        if item["type"] == "tool_reference":
            name = item.get("tool_name") or item["name"]
            parts.append({"type": "tool_reference", "name": name})
        elif (part := _part(item)) and part.get("text") != "":
            parts.append(part)
    runs = groupby(parts, lambda part: part["type"] == "tool_reference")
    return [tool_message(id, content_of(list(run))) for _, run in runs] or [tool_message(id, "")]


def _part(block: Json) -> Json | None:
    if block["type"] == "text":
        return text_part(block["text"])
    if block["type"] == "image":
        return image_part(block["source"])
    if block["type"] == "search_result":
        found = "\n".join(part["text"] for part in block.get("content") or () if part.get("text"))
        lines = {"Title": block.get("title"), "Source": block.get("source"), "Content": found}
        return text_part("\n".join(f"{name}: {line}" for name, line in lines.items() if line))
    return None


def _tool(tool: Json) -> Json:
    function = given(tool, "name", "description")
    function["parameters"] = object_schema(tool["input_schema"])
    function["strict"] = tool.get("strict", False)
    return function_tool(function) | given(tool, "defer_loading")


def _tool_choice(choice: Json) -> Json | str | None:
    if choice.get("type") == "tool":
        return function_tool({"name": choice["name"]})
    return "none" if choice.get("type") == "none" else None


def _template_arguments(body: Json, traits: TemplateTraits) -> Json:
    """Here, unlike in a chat, an effort does not switch thinking on."""
    arguments: Json = {}
    if body.get("thinking") and traits.parses_reasoning:
        arguments = dict.fromkeys(traits.thinking_switches, body["thinking"]["type"] != "disabled")
    if effort := (body.get("output_config") or {}).get("effort"):
        arguments["reasoning_effort"] = "max" if effort == "xhigh" else effort
    return arguments
