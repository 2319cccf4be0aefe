"""Renders a chat as vLLM does."""

from typing import Any

from jinja2 import nodes

from router.engines.rendering.common import (
    Rendered,
    TemplateTraits,
    function_tool,
    given,
    parsed_arguments,
    text_part,
    with_text_arguments,
)
from router.engines.rendering.template import ChatTemplate, is_view_of, template_for
from router.engines.text import BILLING_LINE, Json, text_of

THINKING_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_CUT_HERE = "CONTINUE_FINAL_MESSAGE_TAG "
# A text part keeps only those further keys that no kind of part declares.
_DECLARED_PART_KEYS = frozenset(
    ["type", "text", "refusal", "thinking", "closed", "name", "uuid", "data", "file"]
)
_ARGUMENT_FIELDS = frozenset(["chat_template_kwargs", "documents", "reasoning_effort"])
_TOKENIZE_FIELDS = (
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
    "mm_processor_kwargs",
)


class VllmRenderer:
    """Prepares a chat for a model's template by vLLM's rules, and renders it."""

    def __init__(self, templates: dict[str, ChatTemplate]) -> None:
        self._templates = templates
        self._takes_parts = {t: _loops_over_content(t.tree) for t in templates.values()}
        self._knows_developer = {
            t: '"developer"' in t.source or "'developer'" in t.source for t in templates.values()
        }
        used = {template_for(templates, None), template_for(templates, [])}
        trials = [self._trial(effort) for effort in ("none", *THINKING_EFFORTS)]
        self.traits = TemplateTraits(
            inline_system=all(t.with_inline_system("t") is not None for t in used),
            thinking_off_effort=thinking_off_effort(trials),
        )

    def render(self, chat: Json) -> Rendered:
        tools = None if chat.get("tools") is None else [_tool(tool) for tool in chat["tools"]]
        arguments = {"tools": tools} | _template_arguments(chat)
        arguments["add_generation_prompt"] = chat.get("add_generation_prompt", True)
        template = template_for(self._templates, arguments["tools"])
        takes_parts = self._takes_parts[template]
        messages = [_message(message, takes_parts) for message in chat["messages"]]
        if not self._knows_developer[template]:
            messages = _without_developer(messages)
        if not chat.get("continue_final_message"):
            return Rendered(template.render(messages, arguments))
        _mark_end(messages[-1])
        text = "".join(template.render(messages, arguments))
        end = text.rindex(_CUT_HERE.strip())
        # A template that trimmed the mark's space would have trimmed the message's too.
        return Rendered([text[:end] if text.startswith(_CUT_HERE, end) else text[:end].rstrip()])

    def _trial(self, effort: str) -> str | None:
        try:
            return self.render(effort_trial(effort)).text
        except Exception:  # noqa: BLE001  (a template can raise anything)
            return None


def effort_trial(effort: str) -> Json:
    return {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort}


def thinking_off_effort(trials: list[Any]) -> str:
    """vLLM uses `low` for a model that refuses the effort `none`, or renders it as another.

    `trials` are the renderings of `none` and then of each thinking effort, None where refused.
    """
    return "low" if trials[0] is None or trials[0] in trials[1:] else "none"


def for_tokenize(chat: Json) -> Json:
    """The body that makes /tokenize, whose request type is narrower, render as chat does."""
    messages = [_valid_message(message) for message in chat["messages"]]
    body = {"messages": messages} | given(chat, "tools", *_TOKENIZE_FIELDS)
    if arguments := _template_arguments(chat):
        body["chat_template_kwargs"] = arguments
    return body


def _valid_message(message: Json) -> Json:
    """/tokenize knows neither `reasoning_content` nor the parts of the Responses API."""
    valid = dict(with_text_arguments(message))
    if (reasoning := _reasoning(message)) is not None:
        valid["reasoning"] = reasoning
    if isinstance(message.get("content"), list):
        valid["content"] = [_valid_part(part) for part in message["content"]]
    return valid


def _valid_part(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "input_image":
        return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
    return text_part(part["text"]) if kind in ("input_text", "output_text") else part


def _reasoning(message: Json) -> Any:
    reasoning = message.get("reasoning")
    return message.get("reasoning_content") if reasoning is None else reasoning


def _template_arguments(chat: Json) -> Json:
    if _ARGUMENT_FIELDS.isdisjoint(chat):
        return {}
    asked = chat.get("chat_template_kwargs") or {}
    arguments = asked | given(chat, "documents", "reasoning_effort")
    if chat.get("reasoning_effort") is not None and "enable_thinking" not in asked:
        arguments["enable_thinking"] = chat["reasoning_effort"] != "none"
    return {name: value for name, value in arguments.items() if value not in (None, "auto")}


def _tool(tool: Json) -> Json:
    function, deferred = tool["function"], given(tool, "defer_loading")
    ordered = {name: function.get(name) for name in ("name", "description", "parameters")}
    ordered |= given(function, "strict") | deferred | given(function, "defer_loading")
    return function_tool(ordered) | deferred


def _message(message: Json, takes_parts: bool) -> Json:
    role, content = message["role"], message.get("content")
    if not content and role == "assistant" and isinstance(message.get("refusal"), str):
        content = message["refusal"] or content
    if takes_parts or role == "system" or type(content) is not str:
        content = _content(role, content, takes_parts)
    prepared = {"role": role, "content": content}
    if len(message) == 2 and "content" in message and role != "developer":
        return prepared
    if role == "assistant":
        if message.get("tool_calls"):
            prepared["tool_calls"] = [_tool_call(call) for call in message["tool_calls"]]
        if (reasoning := _reasoning(message)) is not None:
            prepared["reasoning"] = prepared["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in message:
        prepared["tool_call_id"] = message["tool_call_id"]
    for name in ("name", "task"):
        if isinstance(message.get(name), str):
            prepared[name] = message[name]
    if role == "developer":
        prepared["tools"] = message.get("tools")
    return prepared


def _content(role: str, content: Any, takes_parts: bool) -> str | list[Json]:
    listed = [content] if isinstance(content, str) else content or []
    if role == "system":
        listed = [kept for part in listed if (kept := _without_billing_line(part)) is not None]
    parts = [part for part in map(_part, listed) if part.get("text", "") is not None]
    if not takes_parts:
        return "\n".join(filter(None, (p.get("text", p.get("name")) for p in parts)))
    if role == "tool" and all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _part(part: str | Json) -> Json:
    if isinstance(part, str):
        return text_part(part)
    if part["type"] == "tool_reference":
        return {"type": "tool_reference", "name": part.get("name")}
    return text_part(text_of(part)) | {k: part[k] for k in part if k not in _DECLARED_PART_KEYS}


def _without_billing_line(part: str | Json) -> str | Json | None:
    text = part if isinstance(part, str) else part.get("type") == "text" and part.get("text")
    if not (isinstance(text, str) and text.startswith(BILLING_LINE)):
        return part
    rest = text.partition("\n")[2]
    if not rest:
        return None
    return rest if isinstance(part, str) else part | {"text": rest}


def _tool_call(call: Json) -> Json:
    function = call["function"]
    arguments = parsed_arguments(function.get("arguments"))
    return call | {"function": function | {"arguments": arguments}}


def _without_developer(messages: list[Json]) -> list[Json]:
    """Developer messages become system messages, and those are then merged at the front."""
    developers = [message for message in messages if message["role"] == "developer"]
    for message in developers:
        message["role"] = "system"
        del message["tools"]
    if not developers or all(message["role"] != "system" for message in messages[1:]):
        return messages
    texts = [_joined(m["content"]) for m in messages if m["role"] == "system"]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(message for message in messages if message["role"] != "system")]


def _joined(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def _mark_end(message: Json) -> None:
    if isinstance(message["content"], str):
        message["content"] += _CUT_HERE
    else:
        [part for part in message["content"] if "text" in part][-1]["text"] += _CUT_HERE


def _loops_over_content(tree: nodes.Template) -> bool:
    """Such a template gets a message's parts as a list, and any other gets them joined."""
    message_names = _message_names(tree)
    if message_names is None:
        return False
    # Outside macros a variable named `content` counts; inside, a parameter that is given one.
    content_names: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        fed = _parameters_given_content(tree, macro, message_names)
        content_names |= {id(loop): fed for loop in macro.find_all(nodes.For)}
    for loop in tree.find_all(nodes.For):
        names = content_names.get(id(loop), {"content"})
        is_named = isinstance(loop.iter, nodes.Name) and loop.iter.name in names
        if is_named or is_view_of(loop.iter, message_names, "content"):
            return isinstance(loop.target, nodes.Name)
    return False


def _message_names(tree: nodes.Template) -> set[str] | None:
    """The variables that loop over the messages. None where vLLM's own search gives up."""
    lists: set[str] = set()
    targets: list[nodes.Node] = [nodes.Name("messages", "store")]
    while (found := _names(targets)) and not found <= lists:
        lists |= found
        targets = [a.target for a in tree.find_all(nodes.Assign) if is_view_of(a.node, lists)]
    if found is None:
        return None
    return _names([x.target for x in tree.find_all(nodes.For) if is_view_of(x.iter, lists)])


def _names(targets: list[nodes.Node]) -> set[str] | None:
    names = [target.name for target in targets if isinstance(target, nodes.Name)]
    return set(names) if len(names) == len(targets) else None


def _parameters_given_content(
    tree: nodes.Template, macro: nodes.Macro, message_names: set[str]
) -> set[str]:
    parameters, fed = [argument.name for argument in macro.args], set()
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
            passed = dict(zip(parameters, call.args, strict=False))
            passed |= {keyword.key: keyword.value for keyword in call.kwargs}
            fed |= {k for k, value in passed.items() if is_view_of(value, message_names, "content")}
    return fed
