"""How fast a text is tokenized must not tell whether another tenant has sent it."""

import json

from router.prompts.segment_cache import SegmentCache
from tests.support.tokenizer import write_letter_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
TENANTS = [{"name": name, "keys": [name], "cache_salt": f"{name}-secret"} for name in "ab"]


async def test_each_tenant_tokenizes_a_text_for_itself(start_router, tmp_path, monkeypatch):
    folder = write_letter_tokenizer(tmp_path / "tokenizer", TEMPLATE)
    path = tmp_path / "tokenizer" / "tokenizer.json"
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    end = {"id": 128, "content": "<|end|>", "special": True} | flags
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens": [end]}))
    misses = []
    put = SegmentCache.put
    monkeypatch.setattr(SegmentCache, "put", lambda *args: misses.append(put(*args)))
    router = await start_router(
        tenants=TENANTS, api_key="api", tokenizer=folder, tokenize_seconds=30
    )
    await router.add("w")

    async def misses_of(key):
        misses.clear()
        body = {"model": "m", "messages": [{"role": "user", "content": "word " * 600}]}
        assert "exact" not in (await router.post("/v1/overlap", body, key=key)).json
        return len(misses)

    for key in ("a", "b", "api"):
        assert [await misses_of(key), await misses_of(key)] == [1, 0]
