"""A model's tokenizer and chat templates, run in the router's own process.

Everything here blocks, and its libraries are slow to import, so it is loaded in a thread.
"""

import math
import re
from contextlib import suppress
from typing import Any

import tokenizers

from indexer.kernel import TOKEN_BYTES
from router.engines.known import ENGINES, USUAL_RULES
from router.engines.rendering.common import Rendered, Renderer, tool_call, tool_message
from router.engines.rendering.rules import RenderingRules
from router.engines.rendering.template import ChatTemplate
from router.engines.text import Json, PromptText, check_new_text
from router.prompts.files import ModelFiles
from router.prompts.segment_cache import SegmentCache
from router.prompts.segments import SegmentEncoder

# The engines render these families with code of their own, whatever template they ship.
_RENDERED_BY_CODE = re.compile(
    r"GptOss|gpt_oss|Deepseek(V32|V4)|KimiK3|Inkling|Ergo|Ernie5_5|Qwen4Moe|HYV4VL"
)
_MISTRAL_TYPES = re.compile(r"mistral|mixtral|ministral|pixtral|voxtral")
_PLAIN_TURN: list[Json] = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "u"}]
_TOOL_TURN: list[Json] = [
    {"role": "assistant", "tool_calls": [tool_call("call00001", "f", {})]},
    tool_message("call00001", "t"),
]


class LocalTokenizer:
    """Gives the tokens of a chat or a completion, by the rules of the engine that will serve it."""

    def __init__(self, name: str, cache: SegmentCache | None = None) -> None:
        files = ModelFiles(name)
        tokenizers.set_max_threads(1)  # requests are the parallelism; a pool would only spin
        tokenizer = tokenizers.Tokenizer.from_file(str(files.tokenizer())).compile()
        config = files.json("tokenizer_config.json")
        special_tokens = _special_tokens(files.json("special_tokens_map.json") | config)
        templates = {
            use: ChatTemplate(source, special_tokens)
            for use, source in _template_sources(files, config).items()
        }
        self.renderers: dict[RenderingRules, Renderer] = {}
        if "default" in templates:
            all_rules = {engine.rendering for engine in ENGINES.values()}
            self.renderers = {rules: rules.renderer(templates) for rules in all_rules}
        self.is_rendered_by_code = _is_rendered_by_code(files)
        self.unreachable = files.unreachable
        self._encoder = SegmentEncoder(tokenizer, cache or SegmentCache(0), self._sample())
        self._start_token = self._encoder.encode_whole(special_tokens.get("bos_token", ""), False)

    def can_encode(self, text: PromptText) -> bool:
        return text.api == "completions" or bool(self.renderers)

    def render(self, text: PromptText, rules: RenderingRules) -> Rendered:
        if text.api == "completions":
            return Rendered([text.chat["prompt"]])
        return self.renderers[rules].render(text.chat)

    def encode(
        self,
        text: PromptText,
        rules: RenderingRules = USUAL_RULES,
        rendered: Rendered | None = None,
        max_new_bytes: float = math.inf,
    ) -> bytes:
        """Raises `TooMuchNewText` if more than `max_new_bytes` are not in the cache."""
        rendered = rendered or self.render(text, rules)
        tail = rendered.tail
        if text.api == "completions":
            is_wrapped = bool(text.chat.get("add_special_tokens", True))
        else:
            is_asked_for = bool(text.chat.get("add_special_tokens"))
            is_wrapped = is_asked_for and rules.chats_take_special_tokens
        if tail:
            check_new_text([tail], max_new_bytes)
        tokens = self._encoder.encode(rendered.pieces, is_wrapped, text.cache_salt, max_new_bytes)
        if not tail:
            return tokens
        more = self._encoder.encode_whole(tail, True)
        return tokens + (more[TOKEN_BYTES:] if more[:TOKEN_BYTES] == self._start_token else more)

    def _sample(self) -> str:
        """Chats with and without tool turns, to learn which special token parts their turns."""
        sample = ""
        for turn in (_PLAIN_TURN, _TOOL_TURN):
            with suppress(Exception):  # there may be no template, or one that refuses tools
                chat = {"messages": [_PLAIN_TURN[1], *turn * 4]}
                sample += self.renderers[USUAL_RULES].render(chat).text
        return sample


def _special_tokens(config: Json) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {name: v.get("content") if isinstance(v, dict) else v for name, v in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _template_sources(files: ModelFiles, config: Json) -> dict[str, str]:
    if file := files.find("chat_template.jinja"):
        return {"default": file.read_text(encoding="utf-8")}
    given: Any = config.get("chat_template")
    given = given or files.json("chat_template.json").get("chat_template")
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return {"default": given} if given else {}


def _is_rendered_by_code(files: ModelFiles) -> bool:
    config = files.json("config.json")
    model_type = str(config.get("model_type", ""))
    if _RENDERED_BY_CODE.search(f"{config.get('architectures')} {model_type}"):
        return True
    # Mistral's own format is told by its vocabulary file, or on the hub by a far smaller one.
    if files.folder:
        return any([*files.folder.glob("tekken.json"), *files.folder.glob("tokenizer.model.v*")])
    return bool(_MISTRAL_TYPES.match(model_type) and files.find("params.json"))
