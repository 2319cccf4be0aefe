"""The kernel's parsers against msgspec."""

import json
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from indexer.events.decode import BadBatch, decode_batch
from tests.fuzz.inputs import random_tokens
from tests.fuzz.oracles import (
    check_count_values,
    check_cut_tokens,
    check_segments,
    check_split_batch,
)
from tests.indexer.rig import Rig
from tests.support.events import as_array, batch, removed, stored

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)

token_lists = st.builds(lambda seed: random_tokens(random.Random(seed)), st.integers())
scalars = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text('a"\\,]}é', max_size=8)
)
names = st.sampled_from(["token_ids", "block_hashes", "extra_keys", "type", "x"])
values = st.recursive(
    scalars, lambda x: st.lists(x, max_size=4) | st.dictionaries(names, x), max_leaves=4
)
hashes = st.lists(st.integers(-(2**63), 2**64 - 1) | st.binary(max_size=40), max_size=3)
maps = st.builds(stored, hashes, token_lists, block_size=st.integers(0, 4)) | st.builds(
    removed, hashes, st.sampled_from(["GPU", "CPU"])
)
batches = st.lists(maps | maps.map(as_array) | values, max_size=6).map(lambda x: batch(*x))


@st.composite
def bodies(draw):
    members = [("token_ids", draw(token_lists) or [0]), ("model", draw(values))]
    layout = [{"separators": (",", ":")}, {}, {"indent": 1}, {"separators": ("\t,\r\n", " : ")}]
    body = dict(draw(st.permutations(members)))
    return json.dumps(body, **draw(st.sampled_from(layout))).encode()


@st.composite
def mutated(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        inserts = st.binary(max_size=2) | st.sampled_from([bytes([x]) for x in b'",\\[]{}0-.e '])
        data[at : at + draw(st.integers(0, 2))] = draw(inserts)
    return bytes(data)


@settings(seeded, max_examples=50)
@given(bodies())
def test_tokens_are_cut_out_of_any_layout(body):
    assert check_cut_tokens(body)


@seeded
@given(st.binary() | mutated(bodies()))
def test_cutting_never_changes_what_a_body_means(body):
    check_cut_tokens(body)


@pytest.mark.parametrize(
    "item", ["-1", "1.0", "1e3", "01", "4294967296", "99999999999", "", "1 2", '"1"', "[1]", "null"]
)
@pytest.mark.parametrize("comma", [",", ", "])
def test_what_is_no_token_is_left_for_msgspec(item, comma):
    for before in [*range(17), 100, 1000]:
        body = '{"token_ids":[' + comma.join([*["17"] * before, item, *["17"] * 100]) + "]}"
        assert not check_cut_tokens(body.encode())


@pytest.mark.parametrize("comma", [",", ", "])
@pytest.mark.parametrize("digits", range(1, 11))
def test_tokens_of_every_width_are_read_at_every_place(comma, digits):
    for before in range(17):
        tokens = [*["0"] * before, "4123456789"[:digits], *["7"] * 3000]
        assert check_cut_tokens(f'{{"token_ids":[{comma.join(tokens)}]}}'.encode())


@pytest.mark.parametrize("again", ['"token_ids"', r'"token\u005fids"'])
def test_a_repeated_field_is_left_for_msgspec(again):
    assert not check_cut_tokens(f'{{"token_ids":[1],{again}:[2]}}'.encode())


@seeded
@given(batches)
def test_batches_are_split_as_msgspec_reads_them(payload):
    assert check_split_batch(payload)


@seeded
@given(st.binary() | mutated(batches))
def test_any_bytes_are_split_as_msgspec_reads_them_or_refused(payload):
    check_split_batch(payload)
    try:
        events = decode_batch(payload).events
    except BadBatch:
        return
    assert sum(Rig().send_payload(payload)) == sum(event.count for event in events)


@pytest.mark.parametrize("spelling", [b"\xd0\x07", b"\xd2\0\0\0\7", b"\xcf" + bytes(7) + b"\7"])
def test_a_token_may_be_spelt_wider_than_it_needs(spelling):
    tokens = [*range(500, 700), msgspec.Raw(spelling), *range(500, 700)]
    assert check_split_batch(batch(stored([1], tokens)))


def test_segments_make_up_their_text_and_differ_in_key_where_they_differ():
    rng = random.Random(1)
    for _ in range(2000):
        check_segments(rng)


def test_values_are_counted_at_every_length():
    for size in range(600):
        check_count_values(bytes(range(256)) + b"," * size)
