import json
import random

import pytest

from router.prompts.json_cost import MAX_NUMBERS, MAX_VALUES, parsed_bytes

TRICKY = ['"', "\\", '\\"', "{", "[", ",", "é", "a", "\n"]


@pytest.mark.parametrize(
    ("piece", "count"),
    [
        (b"[],", 300_000),
        (b"[", 600_000),
        (b'"",', 600_000),
        (b"1,", 5 << 20),
        (b"9" * 4000 + b",", 600),
        (b"a", 25 << 20),
    ],
    ids=["lists", "depth", "strings", "numbers", "long numbers", "bytes"],
)
def test_each_way_to_be_costly_is_seen(piece, count):
    body = b'{"a":[%b1]}' % (piece * count)
    assert parsed_bytes(body) is parsed_bytes(body, max_values=MAX_NUMBERS) is None


def test_punctuation_and_digits_within_a_string_cost_nothing():
    body = json.dumps({"tool output": '[],{}:"' * 300_000 + "7" * 1000}).encode()
    assert len(body) <= parsed_bytes(body) < 2 * len(body)


@pytest.mark.parametrize("seed", range(5))
def test_no_escape_hides_a_value_or_adds_one(seed):
    rng = random.Random(seed)
    texts = ["".join(rng.choices(TRICKY, k=rng.randrange(6))) for _ in range(MAX_VALUES + 1)]
    assert parsed_bytes(json.dumps(texts[1:]).encode()) is not None
    assert parsed_bytes(json.dumps(texts).encode()) is None
