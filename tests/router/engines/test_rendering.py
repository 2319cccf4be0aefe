"""The rules against what each engine's own code made of the same bodies and templates."""

import base64
import copy
import json
import zlib

import pytest
from jinja2 import UndefinedError
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router.engines.build import EngineBuild
from router.engines.known import ENGINES
from router.engines.rendering.common import TemplateTraits
from router.engines.rendering.template import ChatTemplate
from tests.support.tools import ROOT

FOLDER = ROOT / "tests/captures/renderings"
RECORDED = EngineBuild("0.32.0")  # Only vLLM's rules differ by release.
BODIES = json.loads((FOLDER / "bodies.json").read_bytes())


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("template", ["strings", "parts"])
def test_every_body_renders_as_the_engine_rendered_it(engine, template):
    expected = json.loads((FOLDER / f"{engine}.json").read_bytes())[template]
    source, rules = (FOLDER / f"{template}.jinja").read_text(), ENGINES[engine].rendering
    renderer = rules.renderer({"default": ChatTemplate(source, {"bos_token": "<|im_start|>"})})
    rendered = {}
    for name in expected:
        body = copy.deepcopy(BODIES[name])
        convert = rules.conversions.get(body["api"], lambda body, _: body)
        result = renderer.render(convert(body, renderer.traits._replace(build=RECORDED)))
        rendered[name] = result.text + result.tail
        assert body == BODIES[name], "the body is still needed as it was sent"
    assert rendered == expected
    assert len(expected) > 35


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.append(1) }}",
        "{{ messages[0].update(a=1) }}",
        "{{ messages[0].__class__.__mro__ }}",
        "{{ messages[0].content.__class__.__mro__ }}",
        "{{ messages[0].get.__self__.clear() }}",
        "{{ namespace().__class__.__mro__ }}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(SecurityError):
        ChatTemplate(source, {}).render([{"role": "user", "content": "a"}], {})


@pytest.mark.parametrize(
    "expression",
    [
        "'<' + m.role + '>' + m['content']",
        "'<' + m.role + m.absent",
        "m.count + m.count + '>'",
        "'<' + m.role + m.parts",
        "m.parts + m.parts + m.parts",
        "'<' + (m.count + 1 + 2) | string + '>'",
        "'<' + m.content | safe + '>'",
        "'<' + [m.content] | map('e') | first + '>'",
        "m.items is callable, m['items'], m['get'] is callable, m.absent is defined, m['']",
        "m.role.upper() + m.parts[0]['text'] + '!' if m.role in m.content else m.nothing",
        "absent.role",
        "messages['role'], messages.role",
    ],
)
@pytest.mark.parametrize("frame", ["{}", "{{% autoescape true %}}{}{{% endautoescape %}}"])
def test_the_shortcuts_give_what_jinjas_own_sandbox_gives(expression, frame):
    def outcome(render):
        try:
            return "".join(render())
        except (TypeError, UndefinedError):
            return "refused"

    source = frame.format("{% for m in messages %}{{ " + expression + " }}{% endfor %}")
    parts = [{"text": "t"}]
    messages = [{"role": "user", "content": "<user>", "count": 1, "items": 2, "parts": parts}]
    stock = ImmutableSandboxedEnvironment().from_string(source)
    ours = outcome(lambda: ChatTemplate(source, {}).render(messages, {}))
    assert ours == outcome(lambda: stock.render(messages=messages))


def test_packed_reasoning_has_one_limit_for_the_whole_request():
    thought = "tide " * 100_000
    packed = base64.urlsafe_b64encode(zlib.compress(thought.encode())).decode()
    item = {"type": "reasoning", "encrypted_content": f"sglang-reasoning-v1.{packed}"}
    convert = ENGINES["sglang"].rendering.conversions["responses"]
    (message,) = convert({"input": [item]}, TemplateTraits())["messages"]
    assert message["reasoning_content"] == thought
    with pytest.raises(ValueError, match="too long"):
        convert({"input": [item] * 5}, TemplateTraits())
