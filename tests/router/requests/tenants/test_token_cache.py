"""How fast a text is tokenized must not tell whether another tenant has sent it."""

import json
from collections import Counter

from router.engines.text import PromptText
from router.prompts.local import LocalTokenizer
from router.prompts.reader import PromptTokens
from router.prompts.request import CacheIdentity, PromptBuilder
from router.prompts.segment_cache import SegmentCache
from tests.support.tokenizer import write_letter_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"


class LocalReader:
    """Reads every prompt with one tokenizer, whose cache the test can see."""

    def __init__(self, folder, cache):
        self.tokenizer, self.counts = LocalTokenizer(folder, cache), Counter()

    async def read(self, model, text, media_given):
        return PromptTokens(self.tokenizer.encode(text), "local")


async def test_a_text_is_tokenized_anew_under_each_salt(tmp_path):
    folder = write_letter_tokenizer(tmp_path / "tokenizer", TEMPLATE)
    path = tmp_path / "tokenizer" / "tokenizer.json"
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    end = {"id": 128, "content": "<|end|>", "special": True} | flags
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens": [end]}))
    cache = SegmentCache(1 << 20)
    prompts = PromptBuilder(LocalReader(folder, cache), max_tokens=10_000)

    async def misses(salt):
        before = cache.size_bytes
        text = PromptText({"messages": [{"role": "user", "content": "word " * 600}]}, 0)
        await prompts.of_text("chat", None, text, CacheIdentity(cache_salt=salt))
        return cache.size_bytes > before

    for salt in ("a", "b", None):
        assert [await misses(salt), await misses(salt)] == [True, False]
