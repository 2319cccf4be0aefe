"""Chats whose tokens show the traits of a template that the router cannot read."""

from router.engines.rendering.common import TemplateTraits, tool_call, tool_message
from router.engines.rendering.rules import RenderingRules
from router.engines.text import Json
from router.engines.vllm.chat import THINKING_EFFORTS, effort_trial, thinking_off_effort


def _inline_trial(words: str) -> Json:
    turns = [("system", "t"), ("user", "t"), ("system", words), ("user", "t")]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def _reasoning_trial(words: str) -> Json:
    calls = [tool_call("call00001", "f", {})]
    thought = {"role": "assistant", "content": "", "reasoning_content": words, "tool_calls": calls}
    return {"messages": [{"role": "user", "content": "t"}, thought, tool_message("call00001", "t")]}


TRIAL_CHATS = [
    *map(_inline_trial, "ab"),
    *map(_reasoning_trial, "ab"),
    *map(effort_trial, ("none", *THINKING_EFFORTS)),
]


def traits_shown_by(tokens: list[bytes | None], rules: RenderingRules) -> TemplateTraits | None:
    """`tokens` has those of each trial chat, and None for one that the worker refused."""
    a, b, thought_a, thought_b, *by_effort = tokens
    if not any([a, thought_a, *by_effort]):  # A worker that refuses everything shows nothing.
        return None
    return TemplateTraits(
        inline_system=a != b if rules.may_drop_inline_system else a is not None,
        thinking_off_effort=thinking_off_effort(by_effort),
        reads_reasoning=thought_a != thought_b,
    )
