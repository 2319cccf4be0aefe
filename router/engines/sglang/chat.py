"""Renders a chat as SGLang does."""

import re
from typing import Any

from jinja2 import meta, nodes

from router.engines.rendering.common import (
    Rendered,
    TemplateTraits,
    given,
    parsed_arguments,
    text_part,
    with_text_arguments,
)
from router.engines.rendering.template import ChatTemplate, is_view_of, template_for
from router.engines.text import Json

_MEDIA_WORDS = re.compile("image|audio|video|vision")
_TRIAL_WORDS = "an inline system message"
_OPTIONAL_FIELDS = ("tool_call_id", "name", "phase", "reasoning_content", "tool_calls", "tools")
_TOKENIZE_FIELDS = (
    "tools",
    "tool_choice",
    "reasoning_effort",
    "reasoning",
    "thinking",
    "continue_final_message",
    "chat_template_kwargs",
    "response_format",
)


class SglangRenderer:
    """Prepares a chat for a model's template by SGLang's rules, and renders it."""

    def __init__(self, templates: dict[str, ChatTemplate]) -> None:
        self._templates = templates
        template = templates["default"]
        self._takes_parts = bool(_MEDIA_WORDS.search(template.source)) or any(
            is_view_of(loop.iter, {"message", "msg", "m"}, "content")
            for loop in template.tree.find_all(nodes.For)
        )
        variables = meta.find_undeclared_variables(template.tree)
        self.traits = TemplateTraits(
            inline_system=_TRIAL_WORDS in (template.with_inline_system(_TRIAL_WORDS) or ""),
            reads_reasoning=_reads_key(template.tree, "reasoning_content"),
            thinking_switches=tuple(
                x for x in TemplateTraits().thinking_switches if x in variables
            )[:1],
        )

    def render(self, chat: Json) -> Rendered:
        messages = [_message(message, self._takes_parts) for message in chat["messages"]]
        last, tail = messages[-1], ""
        if last["role"] == "assistant" and isinstance(last["content"], str):
            if chat.get("continue_final_message"):
                tail = messages.pop()["content"]
            elif "reasoning_content" not in last:
                messages[-1] = {"role": "user", "content": last["content"]}
        tools = _tools(chat)
        template = template_for(self._templates, tools)
        arguments = _template_arguments(chat) | {"add_generation_prompt": True}
        try:
            return Rendered(template.render(messages, arguments | {"tools": tools}), tail)
        except Exception:  # a template can raise anything, and SGLang then tries bare functions
            if not tools:
                raise
            bare = [tool["function"] for tool in tools]
            return Rendered(template.render(messages, arguments | {"tools": bare}), tail)


def for_tokenize(chat: Json) -> Json:
    """SGLang's /tokenize shares the chat code, given every field that reaches the prompt."""
    messages = [with_text_arguments(message) for message in chat["messages"]]
    return {"messages": messages} | given(chat, *_TOKENIZE_FIELDS)


def _reads_key(tree: nodes.Template, key: str) -> bool:
    as_attribute = any(node.attr == key for node in tree.find_all(nodes.Getattr))
    return as_attribute or any(node.value == key for node in tree.find_all(nodes.Const))


def _template_arguments(chat: Json) -> Json:
    reasoning, config = chat.get("reasoning") or {}, chat.get("thinking")
    effort = (
        (config or {}).get("effort")
        or reasoning.get("effort")
        or reasoning.get("reasoning_effort")
        or chat.get("reasoning_effort")
    )
    thinks = True if reasoning.get("enabled") or config is not None else None
    if config and config.get("type"):
        thinks = config["type"] != "disabled"
    elif effort:
        thinks = effort != "none"
    arguments = {} if thinks is None else {"thinking": thinks, "enable_thinking": thinks}
    arguments |= chat.get("chat_template_kwargs") or {}
    effort = arguments.pop("reasoning_effort", None) or effort
    return arguments | ({"reasoning_effort": effort} if effort else {})


def _tools(chat: Json) -> list[Json] | None:
    """The template sees no tools for `tool_choice: none`, and only a tool that is named."""
    tools, choice = chat.get("tools") or [], chat.get("tool_choice")
    if isinstance(choice, dict):
        tools = [t for t in tools if t["function"]["name"] == choice["function"]["name"]]
    return [_tool(tool) for tool in tools] if tools and choice != "none" else None


def _tool(tool: Json) -> Json:
    """A function keeps the order in which its keys were sent, and absent ones follow."""
    sent, deferred = tool["function"], given(tool, "defer_loading")
    fields = {name: sent.get(name) for name in ("description", "name", "parameters")}
    fields |= given(sent, "strict") | deferred | given(sent, "defer_loading")
    function = {name: fields[name] for name in sent if name in fields} | fields
    return {"type": tool.get("type", "function"), "function": function} | deferred


def _message(message: Json, takes_parts: bool) -> Json:
    role, content = message["role"].lower(), message.get("content")
    prepared = {"role": role, "content": "" if content is None else content}
    if role != "user":
        prepared |= given(message, *_OPTIONAL_FIELDS)
    if role == "assistant":
        if "reasoning_content" not in prepared and (reasoning := _reasoning(message)) is not None:
            prepared["reasoning_content"] = reasoning
        if "tool_calls" in prepared:
            prepared["tool_calls"] = [_tool_call(call) for call in prepared["tool_calls"]]
    if isinstance(content, list):
        prepared["content"] = _content(role, content, takes_parts)
    return prepared


def _reasoning(message: Json) -> str | None:
    reasoning, content = message.get("reasoning"), message.get("content")
    if isinstance(reasoning, str) or not isinstance(content, list):
        return reasoning if isinstance(reasoning, str) else None
    thoughts = [p.get("thinking", p.get("text")) for p in content if p["type"] == "thinking"]
    return "".join(thoughts) if thoughts else None


def _content(role: str, content: list[Json], takes_parts: bool) -> Any:
    parts = [
        part if part["type"] == "tool_reference" else text_part(part["text"])
        for part in content
        if part["type"] in ("text", "input_text", "tool_reference")
    ]
    texts = [part["text"] for part in parts if part["type"] == "text"]
    if takes_parts and (role != "tool" or len(texts) < len(parts)):
        return parts
    return " ".join(texts)


def _tool_call(call: Json) -> Json:
    sent = call["function"]
    function = {"name": sent["name"], "arguments": parsed_arguments(sent.get("arguments"))}
    return {
        "id": call.get("id"),
        "index": call.get("index"),
        "type": "function",
        "function": function,
    }
