"""Tokenizer folders: a tiny one made here, and the one behind the captures."""

import json
import shutil
from pathlib import Path

from tests.support.tools import missing

CAPTURED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def write_letter_tokenizer(folder, template=TEMPLATE):
    """Each ASCII character is the token of its own code, so tokens can be read as text."""
    folder.mkdir(exist_ok=True)
    vocabulary = {chr(code): code for code in range(128)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "?"}
    (folder / "tokenizer.json").write_text(
        json.dumps({"version": "1.0", "added_tokens": [], "model": model})
    )
    config = {"chat_template": template, "bos_token": {"content": "^"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def copy_captured_tokenizer(folder, template=None):
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "tokenizer_config.json"):
        try:
            shutil.copy(hf_hub_download(CAPTURED_MODEL, name), folder)
        except Exception as error:  # noqa: BLE001  (each way of being offline has its own)
            missing(
                f"{CAPTURED_MODEL} cannot be fetched from the model hub: {type(error).__name__}"
            )
    if template:
        Path(folder, "chat_template.jinja").write_text(template)
    return str(folder)
