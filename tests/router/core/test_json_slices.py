import json
import random

import msgspec
import pytest

from router.core import json_cost
from router.core.json_slices import parse_in_slices


async def parsed(text):
    return [value async for value, _ in parse_in_slices(text)][-1]


def any_value(rng, depth):
    kind = rng.randrange(3) if depth else 2
    if kind == 0:
        return [any_value(rng, depth - 1) for _ in range(rng.randrange(6))]
    if kind == 1:
        return {f'{n},"[': any_value(rng, depth - 1) for n in range(rng.randrange(6))}
    return rng.choice([None, 1.5, 2**63, "", 'a,]}"\\', "é"])


@pytest.mark.parametrize("size", [1, 7, 50])
async def test_any_cut_gives_the_same_value(monkeypatch, size):
    monkeypatch.setattr(json_cost, "_SLICE_BYTES", size)
    rng = random.Random(size)
    for _ in range(60):
        value = any_value(rng, 4)
        text = json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=False)
        assert await parsed(text.encode()) == value


@pytest.mark.parametrize(
    "text", [b"[1,]", b"[,1]", b"[1,,2]", b"[1],[2]", b"1,2", b"[1,2", b'{"a":1,2}', b"[1,2]]", b""]
)
async def test_a_cut_hides_no_fault(monkeypatch, text):
    monkeypatch.setattr(json_cost, "_SLICE_BYTES", 1)
    with pytest.raises(msgspec.DecodeError):
        await parsed(text)
