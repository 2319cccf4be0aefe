from collections import defaultdict

import pytest

from indexer.kernel.packed import tokens_in
from router.engines.text import PromptText
from router.prompts.local import LocalTokenizer
from tests.support.captures import VLLM_CAPTURES, read_lines
from tests.support.tokenizer import CAPTURED_MODEL, copy_captured_tokenizer, write_letter_tokenizer

USER = {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
ROLES = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"


def test_local_tokens_equal_vllms_for_every_captured_text(tmp_path):
    by_template = defaultdict(list)
    for name in VLLM_CAPTURES:
        meta, *lines = read_lines(f"vllm/{name}.jsonl")
        for line in lines if meta["model"] == CAPTURED_MODEL else ():
            body = line.get("body", {})
            if line["kind"] == "request" and (
                "messages" in body or isinstance(body.get("prompt"), str)
            ):
                by_template[body.get("chat_template")].append(line)
    assert sum(len(lines) for template, lines in by_template.items() if template) == 3
    assert len(by_template[None]) >= 13
    for template, lines in by_template.items():
        tokenizer = LocalTokenizer(copy_captured_tokenizer(tmp_path, template))
        for line in lines:
            text = PromptText(line["body"], 0)
            tokens = text.truncated(tokenizer.encode(text))
            assert list(tokens_in(tokens)) == line["prompt_token_ids"], line["note"]
        (tmp_path / "chat_template.jinja").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("template", "body", "rendered"),
    [
        (
            ROLES,
            {"messages": [USER, {"role": "assistant", "content": None}]},
            "user=a\nb;assistant=;",
        ),
        (
            "{% for m in messages %}{% for p in m['content'] %}[{{ p.text }}]{% endfor %}"
            "{% endfor %}",
            {"messages": [USER]},
            "[a][b]",
        ),
        (
            "{% macro show(c) %}{% for p in c %}[{{ p.text }}]{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ show(c=m.content) }}{% endfor %}",
            {"messages": [{"role": "user", "content": "whole"}]},
            "[whole]",
        ),
        (
            ROLES,
            {"messages": [{"role": r, "content": r[0]} for r in ("system", "user", "developer")]},
            "system=s\n\nd;user=u;",
        ),
        (
            "{# 'developer' #}" + ROLES,
            {"messages": [{"role": "developer", "content": "d"}]},
            "developer=d;",
        ),
        (
            "{{ tools | tojson }}",
            {
                "messages": [USER],
                "tools": [
                    {"function": {"parameters": {"b": "<"}, "name": "f"}, "type": "function"}
                ],
            },
            '[{"type": "function", "function": {"name": "f", "description": null, '
            '"parameters": {"b": "<"}}}]',
        ),
        (
            "{{ messages[0].tool_calls[0].function.arguments.x }}",
            {
                "messages": [
                    {
                        "role": "assistant",
                        "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}],
                    }
                ]
            },
            "1",
        ),
        (
            "{{ bos_token }}{{ mood }} {{ enable_thinking }}{% generation %}!{% endgeneration %}",
            {
                "messages": [USER],
                "chat_template_kwargs": {"mood": "calm"},
                "reasoning_effort": "none",
            },
            "^calm False!",
        ),
        (
            ROLES,
            {"messages": [{"role": "assistant", "content": "so "}], "continue_final_message": True},
            "assistant=so ",
        ),
    ],
)
def test_a_chat_is_prepared_as_vllm_prepares_it(tmp_path, template, body, rendered):
    tokenizer = LocalTokenizer(write_letter_tokenizer(tmp_path, template))
    assert "".join(map(chr, tokens_in(tokenizer.encode(PromptText(body, 0))))) == rendered
