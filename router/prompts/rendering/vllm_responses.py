"""Turns a Responses body into a chat, as vLLM does."""

from collections.abc import Iterator
from typing import Any

from router.prompts.rendering.common import (
    TemplateTraits,
    custom_tool_schema,
    function_tool,
    given,
    tool_call,
    tool_message,
)
from router.prompts.text import Json

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "defer_loading")


def as_chat(body: Json, traits: TemplateTraits) -> Json:
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: list[Json] = []
    for item in items:
        _add(messages, item)
    if body.get("instructions"):
        messages.insert(0, {"role": "system", "content": body["instructions"]})
    continues = bool(items) and _is_unfinished(items[-1])
    tools = body.get("tools")
    return given(body, "chat_template_kwargs") | {
        "messages": messages,
        "tools": [function_tool(function) for function in _functions(tools)] if tools else None,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "continue_final_message": continues,
        "add_generation_prompt": not continues,
    }


def _is_unfinished(item: Json) -> bool:
    is_message = item.get("type", "message") in ("message", "reasoning")
    return is_message and item.get("status") in ("in_progress", "incomplete")


def _add(messages: list[Json], item: Json) -> None:
    kind = item.get("type")
    if kind == "function_call":
        name = _flat_name(item.get("namespace"), item["name"])
        _add_call(messages, tool_call(item["call_id"], name, item["arguments"]))
    elif kind == "custom_tool_call":
        arguments = {"input": item.get("input") or ""}
        _add_call(messages, tool_call(item["call_id"], item["name"], arguments))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        messages.append(tool_message(item.get("call_id"), item.get("output")))
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary")
        _fill(messages, "reasoning", parts[0]["text"] if parts else "")
    elif item["role"] == "assistant" and (text := _first_text(item.get("content"))) is not None:
        _fill(messages, "content", text)
    else:
        # This is a copy, because later items may be folded into it.
        calls = {"tool_calls": list(item["tool_calls"] or ())} if "tool_calls" in item else {}
        messages.append(item | calls)


def _first_text(content: Any) -> Any:
    if isinstance(content, list):
        return content[0].get("text") if content else None
    return content


def _add_call(messages: list[Json], call: Json) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    messages[-1].setdefault("tool_calls", []).append(call)


def _fill(messages: list[Json], slot: str, text: str) -> None:
    """Text or reasoning joins the assistant message before it, if that has none yet."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(slot) is not None:
        messages.append({"role": "assistant"})
    messages[-1][slot] = text


def _functions(tools: list[Json]) -> Iterator[Json]:
    """Built-in tools, such as web search, never reach the template."""
    for tool in tools:
        if tool["type"] == "function":
            yield given(tool, *_FUNCTION_FIELDS)
        elif tool["type"] == "custom":
            yield given(tool, "name", "description") | {"parameters": custom_tool_schema()}
        elif tool["type"] == "namespace":
            for member in tool["tools"]:
                if member["type"] == "function":
                    name = _flat_name(tool["name"], member["name"])
                    yield given(member, *_FUNCTION_FIELDS) | {"name": name}


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
