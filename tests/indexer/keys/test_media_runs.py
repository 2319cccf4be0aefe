import random

from indexer.events.model import Shape
from indexer.kernel import block_keys
from indexer.kernel.packed import pack_tokens
from indexer.keys.identity import media_hash, pack_media, seed_of
from indexer.keys.prompt import Media, Prompt


def test_keys_made_run_by_run_equal_those_made_block_by_block():
    rng = random.Random(1)
    for length in [*range(1, 120), 20_000]:
        shape = Shape(rng.choice([1, 4]), rng.randrange(2))
        tokens = pack_tokens(range(length))
        media = [
            Media(rng.choice("ab"), rng.randrange(length), rng.randrange(1, length + 1))
            for _ in range(rng.randrange(1, 5))
        ]
        by_block = {}
        for item in media:
            first = max(0, item.offset - shape.lookahead)  # The block before may look into it.
            places = range(first, min(length, item.offset + item.length))
            for block in {place // shape.block_size for place in places}:
                by_block.setdefault(block, []).append(media_hash(item.id, None))
        expected = block_keys(tokens, *shape, seed_of(None, 0), None, pack_media(by_block))
        assert Prompt(tokens, media=media).keys(shape) == expected
