"""A model's tokenizer and chat templates, read from a folder or the model hub.

Everything here blocks, and its libraries are slow to import: it is loaded in a thread.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from indexer.kernel import tokens_from_dlpack
from router.prompts.template import ChatTemplate
from router.prompts.text import Json, Text

_Finder = Callable[[str], Path | None]


class LocalTokenizer:
    def __init__(self, name: str) -> None:
        find = _finder(name)
        file = Path(name) if Path(name).is_file() else find("tokenizer.json")
        if file is None:
            raise FileNotFoundError("it has no tokenizer.json")
        tokenizers.set_max_threads(1)  # requests are the parallelism; a pool would only spin
        self._tokenizer = tokenizers.Tokenizer.from_file(str(file)).compile()
        config = _read_json(find("tokenizer_config.json"))
        special_tokens = _special_tokens(_read_json(find("special_tokens_map.json")) | config)
        self._templates = {
            use: ChatTemplate(source, special_tokens)
            for use, source in _template_sources(find, config).items()
        }

    def can_encode(self, text: Text) -> bool:
        return text.kind == "completion" or "default" in self._templates

    def encode(self, text: Text) -> bytes:
        body, is_chat = text.body, text.kind != "completion"
        if is_chat:
            for_tools = self._templates.get("tool_use") if body.get("tools") else None
            words = (for_tools or self._templates["default"]).render(body)
        else:
            words = body["prompt"]
        encoding = self._tokenizer.encode(
            words,
            add_special_tokens=bool(body.get("add_special_tokens", not is_chat)),
            padding=None,
            truncation=None,
        )
        return tokens_from_dlpack(encoding.ids_dlpack)


def _finder(name: str) -> _Finder:
    path = Path(name).expanduser()
    if path.exists():
        folder = path if path.is_dir() else path.parent
        return lambda file: folder / file if (folder / file).is_file() else None
    if name.startswith(("/", ".", "~")):
        raise FileNotFoundError("there is no such folder")
    disable_progress_bars()

    def download(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file))
        except (RemoteEntryNotFoundError, FileNotFoundError):
            if file == "tokenizer.json":
                raise
            return None

    return download


def _read_json(file: Path | None) -> Json:
    return dict(json.loads(file.read_bytes())) if file else {}


def _special_tokens(config: Json) -> dict[str, str]:
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    texts = {name: v.get("content") if isinstance(v, dict) else v for name, v in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _template_sources(find: _Finder, config: Json) -> dict[str, str]:
    if file := find("chat_template.jinja"):
        return {"default": file.read_text(encoding="utf-8")}
    given: Any = config.get("chat_template")
    given = given or _read_json(find("chat_template.json")).get("chat_template")
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return {"default": given} if given else {}
