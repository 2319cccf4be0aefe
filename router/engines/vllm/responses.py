"""Turns a Responses body into a chat, as vLLM does."""

from collections.abc import Iterable, Iterator
from typing import Any

from router.engines.build import EngineBuild
from router.engines.rendering.common import (
    TemplateTraits,
    custom_tool_schema,
    function_tool,
    given,
    tool_call,
    tool_message,
)
from router.engines.text import Json, as_bytes

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "defer_loading")
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
# `tool_search_output` is not here: the engine renders it by what its template can do.
_ITEMS = frozenset([None, "message", "reasoning", *_CALLS, *_OUTPUTS])
_NEVER_RENDERED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "computer", "mcp"),
    *("local_shell", "shell", "apply_patch"),
)
_TOOLS = ("function", "custom", "namespace", "tool_search")
_SEARCH_TOOL = {
    "name": "tool_search",
    "description": "Search for tools that are not loaded yet and load the matching ones.",
    "parameters": {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "What to search the available tools for."}
        },
        "required": ["query"],
    },
}


def is_known(body: Json) -> bool:
    items = () if isinstance(body["input"], str) else body["input"]
    tools = (tool["type"] for tool in body.get("tools") or ())
    return all(item.get("type") in _ITEMS for item in items) and all(
        kind in _TOOLS or kind.startswith(_NEVER_RENDERED) for kind in tools
    )


def as_chat(body: Json, traits: TemplateTraits) -> Json:
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: list[Json] = []
    for item in items:
        _add(messages, item, traits.build)
    if body.get("instructions"):
        messages.insert(0, {"role": "system", "content": body["instructions"]})
    continues = bool(items) and _is_unfinished(items[-1])
    tools = body.get("tools")
    functions = _functions(tools or (), traits.build)
    return given(body, "chat_template_kwargs") | {
        "messages": messages,
        "tools": [function_tool(function) for function in functions] if tools else None,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "continue_final_message": continues,
        "add_generation_prompt": not continues,
    }


def _is_unfinished(item: Json) -> bool:
    is_message = item.get("type", "message") in ("message", "reasoning")
    return is_message and item.get("status") in ("in_progress", "incomplete")


def _add(messages: list[Json], item: Json, build: EngineBuild) -> None:
    kind = item.get("type")
    if kind == "function_call":
        name = _flat_name(item.get("namespace"), item["name"])
        _add_call(messages, tool_call(item["call_id"], name, item["arguments"]))
    elif kind == "custom_tool_call":
        arguments = {"input": item.get("input") or ""}
        name = _flat_name(None if build.is_before("0.36") else item.get("namespace"), item["name"])
        _add_call(messages, tool_call(item["call_id"], name, arguments))
    elif kind == "tool_search_call":
        id = item.get("call_id") or item["id"]
        _add_call(messages, tool_call(id, _SEARCH_TOOL["name"], item.get("arguments")))
    elif kind in _OUTPUTS:
        messages.append(tool_message(item.get("call_id"), item.get("output")))
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary")
        _fill(messages, "reasoning", parts[0]["text"] if parts else "")
    elif kind not in _ITEMS and "role" not in item:
        # This stands in where no worker renders it, so that the rest of the chat still counts.
        messages.append(tool_message(item.get("call_id"), as_bytes(item).decode()))
    elif item["role"] == "assistant" and (text := _first_text(item, build)) is not None:
        _fill(messages, "content", text)
    else:
        # This is a copy, because later items may be folded into it.
        calls = {"tool_calls": list(item["tool_calls"] or ())} if "tool_calls" in item else {}
        messages.append(item | calls)


def _first_text(item: Json, build: EngineBuild) -> Any:
    text = item.get("content")
    if isinstance(text, list):
        text = text[0].get("text") if text else None
    return "" if text is None and not build.is_before("0.34") else text


def _add_call(messages: list[Json], call: Json) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    messages[-1].setdefault("tool_calls", []).append(call)


def _fill(messages: list[Json], slot: str, text: str) -> None:
    """Text or reasoning joins the assistant message before it, if that has none yet."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(slot) is not None:
        messages.append({"role": "assistant"})
    messages[-1][slot] = text


def _functions(tools: Iterable[Json], build: EngineBuild) -> Iterator[Json]:
    """Built-in tools, such as web search, never reach the template."""
    for tool in tools:
        if tool["type"] == "function":
            yield given(tool, *_FUNCTION_FIELDS)
        elif tool["type"] == "custom":
            yield _custom_function(tool, build)
        elif tool["type"] == "tool_search":
            if tool.get("execution") == "client" and not build.is_before("0.35"):
                yield _SEARCH_TOOL | {
                    n: tool[n] for n in ("description", "parameters") if tool.get(n)
                }
        elif tool["type"] == "namespace":
            for member in tool["tools"]:
                name = {"name": _flat_name(tool["name"], member["name"])}
                if member["type"] == "function":
                    yield given(member, *_FUNCTION_FIELDS) | name
                elif not build.is_before("0.36"):
                    yield _custom_function(member, build) | name


def _custom_function(tool: Json, build: EngineBuild) -> Json:
    if build.is_before("0.36"):
        return given(tool, "name", "description") | {"parameters": custom_tool_schema()}
    function = given(tool, "name", "description", "defer_loading")
    if (form := tool.get("format") or {}).get("type") == "grammar":
        rule = (
            f"The `input` argument must match this {form['syntax']} grammar:\n{form['definition']}"
        )
        function["description"] = "\n\n".join(filter(None, [tool.get("description"), rule]))
    return function | {"parameters": custom_tool_schema("The text payload for this tool.")}


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
