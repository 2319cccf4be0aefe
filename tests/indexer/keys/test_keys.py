import json
import random

import pytest
import xxhash

from indexer.events.model import Shape
from indexer.kernel import block_keys, chain_keys, xxh3
from indexer.kernel.packed import hashes_in, pack_hashes
from indexer.keys.prompt import Prompt
from tests.indexer.rig import Rig, match, prompt_of
from tests.support.events import stored
from tests.support.tools import CAPTURES

VECTORS = json.loads((CAPTURES / "other" / "dynamo_vectors.json").read_text())


@pytest.mark.parametrize("seed", [0, 1, 1337, 2**32 + 5, 2**63, 2**64 - 1])
def test_xxh3_equals_the_reference_at_every_length(seed):
    data = random.Random(seed).randbytes(4096)
    for length in range(4097):
        assert xxh3(data[:length], seed) == xxhash.xxh3_64_intdigest(data[:length], seed), length


def digests_by_block(vector):
    return [
        [
            f"{item['mm_hash']:016x}" + "0" * 48
            for item in (info or {"mm_objects": []})["mm_objects"]
        ]
        for info in vector.get("block_mm_infos", [])
    ]


@pytest.mark.parametrize("vector", VECTORS)
def test_a_prompts_keys_equal_dynamos(vector):
    size = vector["block_size"]
    media = [(id, size * at, size) for at, ids in enumerate(digests_by_block(vector)) for id in ids]
    prompt = prompt_of(
        vector["tokens"], vector.get("lora_name"), vector.get("cache_namespace"), media
    )
    keys = prompt.keys(Shape(size, vector.get("is_eagle", 0)))
    assert list(hashes_in(keys)) == vector["sequence"]
    assert chain_keys(pack_hashes(vector["local"])) == keys


@pytest.mark.parametrize("vector", VECTORS)
def test_dynamos_local_hashes_find_what_events_stored(vector):
    size, blocks, tokens = vector["block_size"], len(vector["local"]), vector["tokens"]
    if vector.get("is_eagle"):
        tokens = [tokens[at : at + 2] for at in range(len(tokens) - 1)]
    event = stored(
        range(blocks),
        tokens[: blocks * size],
        lora_name=vector.get("lora_name"),
        cache_salt=vector.get("cache_namespace"),
        extra_keys=digests_by_block(vector),
    )
    rig = Rig()
    rig.send(event)
    prompt = Prompt.from_local_hashes(pack_hashes(vector["local"]), size)
    assert match(rig.index, rig.stream, prompt)[0] == blocks * size


@pytest.mark.parametrize("arguments", [(b"abc", 1, 0), (b"abcd", 0, 0), (b"abcd", 1, -1)])
def test_keying_refuses_what_it_cannot_cut(arguments):
    with pytest.raises(ValueError, match=r"whole number|must be positive"):
        block_keys(*arguments, 0)


def test_half_a_surrogate_pair_is_a_name_like_any_other():
    names = ["\ud800", "\ud801"]
    keys = {prompt_of(range(4), x, x, [(x, 0, 1)]).keys(Shape(4)) for x in names}
    assert len(keys) == 2
