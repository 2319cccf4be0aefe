"""Rewrites the Responses, Messages and embeddings APIs as a chat or a completion.

Each engine does this its own way, so the result is good for affinity but is not called exact.
"""

from typing import Any

from router.prompts.text import Json, objects_in

_BILLING_LINE = "x-anthropic-billing-header"  # differs in every request; vLLM drops it too


def from_embeddings(body: Json) -> Json:
    return body if body.get("messages") else {"prompt": body.get("input")}


def from_responses(body: Json) -> Json:
    given = body.get("input")
    messages = _system(body.get("instructions"))
    if isinstance(given, str):
        messages.append({"role": "user", "content": given})
    for item in objects_in(given):
        if item.get("type") == "function_call":
            call = _call(item.get("call_id"), item.get("name"), item.get("arguments"))
            messages.append({"role": "assistant", "tool_calls": [call]})
        elif item.get("type") == "function_call_output":
            messages.append(_tool_result(item.get("call_id"), item.get("output")))
        elif "role" in item:
            messages.append({"role": item["role"], "content": item.get("content")})
    return _chat(body, messages, "parameters")


def from_messages(body: Json) -> Json:
    system = body.get("system")
    if isinstance(system, list):
        texts = [str(block.get("text", "")) for block in objects_in(system)]
        system = "".join(text for text in texts if not text.startswith(_BILLING_LINE))
    messages = _system(system)
    for message in objects_in(body.get("messages")):
        if isinstance(message.get("content"), list):
            messages += _from_blocks(message.get("role"), objects_in(message["content"]))
        else:
            messages.append(message)
    return _chat(body, messages, "input_schema")


def _from_blocks(role: Any, blocks: list[Json]) -> list[Json]:
    results, calls, parts = [], [], []
    for block in blocks:
        if block.get("type") == "tool_result":
            results.append(_tool_result(block.get("tool_use_id"), block.get("content")))
        elif block.get("type") == "tool_use":
            calls.append(_call(block.get("id"), block.get("name"), block.get("input")))
        elif block.get("type") not in ("thinking", "redacted_thinking"):
            # Clients move `cache_control` from turn to turn, and it is no part of the prompt.
            parts.append({name: value for name, value in block.items() if name != "cache_control"})
    own = [{"role": role, "content": parts, "tool_calls": calls}] if parts or calls else []
    return results + own


def _system(text: Any) -> list[Json]:
    return [{"role": "system", "content": text}] if text else []


def _call(id: Any, name: Any, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool_result(id: Any, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": id, "content": content}


def _chat(body: Json, messages: list[Json], schema_field: str) -> Json:
    tools = [
        {
            "type": "function",
            "function": {
                "name": tool["name"],
                "description": tool.get("description"),
                "parameters": tool.get(schema_field),
            },
        }
        for tool in objects_in(body.get("tools"))
        if "name" in tool
    ]
    arguments = body.get("chat_template_kwargs")
    return {"messages": messages, "tools": tools or None, "chat_template_kwargs": arguments}
