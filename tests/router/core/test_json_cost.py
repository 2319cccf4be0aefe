import json
import random

import pytest

from router.core import json_cost
from router.core.errors import BadInput, TooLarge
from router.core.json_cost import field_spans, parsed_bytes

TRICKY = ['"', "\\", "\\\\", '\\"', "{", "}", "[", "]", ",", ":", "é", "😀", "a", "\n"]


def random_text(rng):
    return "".join(rng.choices(TRICKY, k=rng.randrange(6)))


def random_object(rng, depth):
    return {random_text(rng): random_value(rng, depth) for _ in range(rng.randrange(4))}


def random_value(rng, depth):
    kind = rng.randrange(4 if depth else 2)
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return (rng.random(), random_text(rng))[kind] if kind < 2 else random_object(rng, depth - 1)


@pytest.mark.parametrize("slice_bytes", [1, 2, 7, 4096])
async def test_fields_are_found_wherever_the_slices_end(monkeypatch, slice_bytes):
    monkeypatch.setattr(json_cost, "_SLICE_BYTES", slice_bytes)
    rng = random.Random(slice_bytes)
    for _ in range(100):
        fields = random_object(rng, 4)
        style = {"indent": rng.choice([None, 1]), "ensure_ascii": rng.random() < 0.5}
        body = json.dumps(fields, **style).encode()
        found = {
            json.loads(body[start:colon]): json.loads(body[colon + 1 : end])
            for start, colon, end in await field_spans(body)
        }
        assert found == fields


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"a":[1}', b'{"a":"}', b'{"a":1}{}', b'{"a":1} x', b'{"a",1}', b"{]"],
)
async def test_what_is_not_one_object_is_refused(body):
    with pytest.raises(BadInput):
        await field_spans(body)


async def test_countless_fields_are_refused():
    with pytest.raises(TooLarge, match="4096 fields"):
        await field_spans(b"{%b}" % b",".join([b'"k":1'] * 4097))


@pytest.mark.parametrize(
    ("piece", "count"),
    [(b"[],", 300_000), (b"[", 600_000), (b"9" * 4000 + b",", 500), (b"a", 25 << 20)],
    ids=["values", "depth", "long numbers", "bytes"],
)
async def test_each_way_to_be_costly_is_seen(piece, count):
    assert await parsed_bytes(b'{"a":[%b1]}' % (piece * count)) is None


async def test_punctuation_within_a_string_costs_nothing():
    body = json.dumps({"tool output": "[],{}:" * 300_000}).encode()
    assert len(body) <= await parsed_bytes(body) < 2 * len(body)
