"""The index and its tables against naive models."""

import random
from collections import Counter
from itertools import takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from indexer.blocks.index import Index, Matcher
from indexer.blocks.tables import NO_MATCH
from indexer.kernel import BlockTable
from indexer.kernel.packed import hashes_in, pack_hashes
from tests.indexer.rig import Rig, prompt_of, sweep
from tests.support.events import chain_hashes, cleared, removed, stored

MEDIA = ["GPU", "CPU", "STORAGE"]
SALTS = [None, "tenant"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


class NaiveRank:
    """Each medium is a bag of (salt, prefix)."""

    def __init__(self, index, block_size):
        self.rig, self.size = Rig(index), block_size
        self.held = {medium: Counter() for medium in MEDIA}

    def blocks(self, salt, tokens):
        return [(salt, tuple(tokens[:end])) for end in range(self.size, len(tokens) + 1, self.size)]

    def hashes(self, salt, tokens):
        return chain_hashes(tokens, self.size, (salt, self.rig.rank.id))

    def store(self, salt, tokens, start, medium):
        blocks, names = self.blocks(salt, tokens), self.hashes(salt, tokens)
        if start >= len(blocks) or (start and not self.holds(blocks[start - 1], MEDIA)):
            return
        own = tokens[start * self.size : len(blocks) * self.size]
        parent, extra = (names[start - 1], None) if start else (None, salt and [[salt]])
        self.rig.send(stored(names[start:], own, parent, medium=medium, extra_keys=extra))
        self.held[medium].update(blocks[start:])

    def remove(self, salt, tokens, start, medium):
        names = self.hashes(salt, tokens)[start : start + 2]
        self.rig.send(*(removed([name], medium) for name in names))
        self.held[medium] -= Counter(self.blocks(salt, tokens)[start : start + 2])

    def clear(self, *_):
        self.rig.send(cleared())
        self.held["GPU"].clear()

    def restart(self, *_):
        self.rig.stream.restart(0.0)
        self.held = {medium: Counter() for medium in MEDIA}

    def restore(self, *_):
        self.rig.load(self.rig.saved())

    def holds(self, block, media):
        return any(self.held[medium][block] for medium in media)

    def tiers(self, salt, tokens):
        blocks = self.blocks(salt, tokens[:-1])
        return tuple(
            self.size * len(list(takewhile(lambda b, n=n: self.holds(b, MEDIA[:n]), blocks)))
            for n in (1, 2, 3)
        )


def play(steps, first_ranks):
    index = Index()
    ranks = [NaiveRank(index, 1 + number % 2) for number in range(first_ranks)]
    for action, who, salt, tokens, start, medium in steps:
        rank = ranks[who % len(ranks)]
        if action == "join":
            ranks.append(NaiveRank(index, 1 + who % 2))
        elif action == "leave" and len(ranks) > 1:
            ranks.remove(rank)
            index.remove_rank(rank.rig.rank)
        elif action != "leave":
            getattr(rank, action)(salt, tokens, start, medium)
        found = Matcher(index, index.ranks.values()).match(prompt_of([*tokens, 9], None, salt))
        for rank in ranks:
            assert found.get(rank.rig.rank.id, NO_MATCH)[:3] == rank.tiers(salt, [*tokens, 9])
        assert index.blocks == sum(len(bag) for rank in ranks for bag in rank.held.values())
    for rank in ranks:
        index.remove_rank(rank.rig.rank)
    sweep(index)
    assert (index.blocks, len(index.radix_tables.radix), index.radix_tables.radix.entries) == (
        0,
        0,
        0,
    )


ACTIONS = [*["store"] * 8, *["remove"] * 4, "clear", "restart", "restore", "join", "leave"]
step = st.tuples(
    st.sampled_from(ACTIONS),
    st.integers(0, 3),
    st.sampled_from(SALTS),
    st.lists(st.integers(0, 1), min_size=2, max_size=6),
    st.sampled_from([0, 0, 1, 2]),
    st.sampled_from(["GPU", *MEDIA]),
)


@seeded
@given(st.lists(step, min_size=15, max_size=50))
def test_the_index_equals_a_naive_model(steps):
    play(steps, first_ranks=2)


@settings(seeded, max_examples=1)
@given(st.integers())
def test_so_does_a_fleet_of_more_than_64_ranks(seed):
    rng = random.Random(seed)
    steps = [
        (
            rng.choice(["store"] * 8 + ACTIONS),
            rng.randrange(200),
            rng.choice(SALTS),
            rng.choices([0, 1], [4, 1], k=5),
            rng.choice([0, 0, 1, 2]),
            rng.choice(MEDIA),
        )
        for _ in range(300)
    ]
    play(steps, first_ranks=80)


@pytest.mark.parametrize("spacing", [1, 2**8, 2**32, 2**48, 0x9E3779B97F4A7C15])
def test_a_table_equals_a_counter_as_it_grows_and_shrinks(spacing):
    rng, table, model = random.Random(spacing), BlockTable(), Counter()
    names = [number * spacing % 2**64 for number in range(30_000)]
    for share_of_adds in (0.9, 0.5, 0.0):
        for _ in range(60):
            some = rng.choices(names[: rng.choice([20, 30_000, 30_000])], k=rng.randrange(2_000))
            if rng.random() < share_of_adds:
                table.add(pack_hashes(some), pack_hashes(~name for name in some))
                model.update(some)
            else:
                table.remove(pack_hashes(some))
                for name in some:
                    model[name] = max(0, model[name] - 1)
        found, values, _ = table.lookup(pack_hashes(names))
        assert list(hashes_in(found)) == [name for name in names if model[name]]
        assert values == pack_hashes(~name for name in hashes_in(found))
        assert len(table) == len(+model)
        assert table.allocated_bytes < 90 * len(table) + 20_000
    assert table.remove(pack_hashes(model.elements())) == model.total()
    assert (len(table), table.export()) == (0, [])
