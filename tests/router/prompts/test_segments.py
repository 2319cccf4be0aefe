import json
import random
from itertools import pairwise

import pytest
from tokenizers import Tokenizer

from router.prompts.segment_cache import SegmentCache
from router.prompts.segments import SegmentEncoder

SEPARATOR = "<|end|>"
PIECES = [
    "the",
    "ferry",
    "ing",
    "é",
    "e\u0301",
    "Σ",
    "港",
    "🙂",
    "7",
    ".",
    "<",
    "<|",
    "|>",
    "<|end",
]
PIECES += [" ", " ", "  ", "\n", "\n\n", "\t", SEPARATOR, SEPARATOR, "<|start|>", "<think>"]


def numbered(words):
    return {word: id for id, word in enumerate(words)}


def byte_level():
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [*map(chr, plain), *(chr(256 + n) for n in range(256 - len(plain)))]
    merges = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["Ċ", "Ċ"], ["Ġ", "Ġ"], ["<", "|"]]
    by_byte = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False}
    model = {
        "type": "BPE",
        "vocab": numbered(letters + list(map("".join, merges))),
        "merges": merges,
    }
    return {"normalizer": {"type": "NFC"}, "pre_tokenizer": by_byte, "model": model}


def sentencepiece_model():
    merges = [["t", "h"], ["th", "e"], ["▁", "the"], ["▁", "▁"], ["▁", "f"]]
    words = ["<unk>", *(f"<0x{n:02X}>" for n in range(256)), *"▁thefryingé"[:6], "y", "i", "n", "g"]
    vocabulary = numbered(words + list(map("".join, merges)))
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True}


def metaspace(scheme):
    splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"pre_tokenizer": splitter, "model": sentencepiece_model()}


def prepending():
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, spaces]
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": sentencepiece_model(),
    }


def word_piece():
    words = [
        "[UNK]",
        "the",
        "ferry",
        "##ing",
        "##the",
        "e",
        "##e",
        "\u03c3",
        "港",
        "7",
        *".<|>",
        "end",
    ]
    model = {"type": "WordPiece", "vocab": numbered(words), "unk_token": "[UNK]"}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    flags = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    normalizer = {"type": "BertNormalizer", "strip_accents": None} | flags
    return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}, "model": model}


FAMILIES = {
    "byte-level": byte_level(),
    "sentencepiece, a space at the start": metaspace("first"),
    "sentencepiece, a space after each special token": metaspace("always"),
    "sentencepiece, by its normalizer": prepending(),
    "wordpiece": word_piece(),
}


def tokenizer_of(family, extra=(), **flags):
    first = len(family["model"]["vocab"])
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": first + n, "content": text, "special": True} | plain | flags
        for n, text in enumerate([SEPARATOR, "<|start|>", "<think>", *extra])
    ]
    start = {"SpecialToken": {"id": "<|start|>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    wrapping = {
        "type": "TemplateProcessing",
        "single": [start, text, start],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            "<|start|>": {"id": "<|start|>", "ids": [first + 1], "tokens": ["<|start|>"]}
        },
    }
    description = {"version": "1.0", "added_tokens": added, "post_processor": wrapping} | family
    return Tokenizer.from_str(json.dumps(description)).compile()


def words(rng, count):
    pieces = rng.choices(PIECES, k=count)
    return "".join(piece + "the ferry " * (rng.random() < 0.2) for piece in pieces)


def assert_equal_to_whole(encoder, seed):
    rng = random.Random(seed)
    for _ in range(6):
        history = rng.choice(["", SEPARATOR, " "]) + words(rng, 500)
        # The same stretch stands first and later, where it may have other tokens.
        history += SEPARATOR + history.partition(SEPARATOR)[0] + SEPARATOR
        for _ in range(5):
            history += words(rng, rng.randrange(30))
            wrapped = rng.random() < 0.5
            whole = encoder.encode_whole(history, wrapped)
            assert encoder.encode([history], wrapped) == whole
            cuts = sorted(rng.choices(range(len(history)), k=rng.choice([2, 50])))
            pieces = [history[start:end] for start, end in pairwise([0, *cuts, None])]
            assert encoder.encode(pieces, wrapped) == whole


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("flags", [{}, {"lstrip": True}, {"rstrip": True}], ids=str)
@pytest.mark.parametrize("cache_bytes", [1 << 20, 8000])
def test_a_growing_history_has_the_tokens_of_its_whole_text(family, flags, cache_bytes):
    cache = SegmentCache(cache_bytes)
    encoder = SegmentEncoder(tokenizer_of(FAMILIES[family], **flags), cache, SEPARATOR)
    assert_equal_to_whole(encoder, f"{family}{flags}")
    assert 0 < cache.size_bytes <= cache_bytes


@pytest.mark.parametrize(
    "unsafe",
    [
        {"single_word": True},
        {"normalized": True},
        {"extra": [SEPARATOR + "\n"]},
        {"extra": [".<|"]},
    ],
    ids=str,
)
def test_a_token_that_is_not_always_matched_is_never_cut_at(unsafe):
    cache = SegmentCache(1 << 20)
    encoder = SegmentEncoder(tokenizer_of(FAMILIES["byte-level"], **unsafe), cache, SEPARATOR)
    assert_equal_to_whole(encoder, 0)
    assert cache.size_bytes == 0


def test_tokenizers_that_share_a_cache_keep_their_own_tokens():
    cache = SegmentCache(1 << 20)
    for family in FAMILIES.values():
        assert_equal_to_whole(SegmentEncoder(tokenizer_of(family), cache, SEPARATOR), 0)


def test_a_later_turn_tokenizes_only_its_new_text():
    class Counting:
        def __init__(self, tokenizer):
            self.tokenizer, self.added_tokens, self.characters = (
                tokenizer,
                tokenizer.added_tokens,
                0,
            )

        def encode(self, text, **options):
            self.characters += len(text)
            return self.tokenizer.encode(text, **options)

    counting = Counting(tokenizer_of(FAMILIES["byte-level"]))
    encoder = SegmentEncoder(counting, SegmentCache(1 << 20), SEPARATOR)
    history = "".join(f"{n} {'the ferry ' * 100}{SEPARATOR}" for n in range(50))
    encoder.encode([history], False)
    counting.characters = 0
    encoder.encode([history, f"a new turn 🙂{SEPARATOR}"], False)
    assert counting.characters < 50


def test_the_cache_forgets_what_was_used_least_recently():
    cache = SegmentCache(10_000)
    for key in range(1, 100):
        cache.put(0, b"kept") if key == 1 else cache.get_all([0])
        cache.put(key, bytes(500))
    assert cache.get_all([0, 1, 99]) == ([b"kept", None, bytes(500)], [1])
