import msgspec
import pytest

from indexer.events.decode import BadBatch, decode_batch, decode_json_batch
from tests.indexer.rig import Rig, text
from tests.support.events import as_array, batch, cleared, json_batch, removed, stored

A, B = text(1, 4), text(2, 4)
FORMS = {
    "map": lambda event: event,
    "map, keys reversed": lambda event: dict(reversed(event.items())),
    "map, unknown fields": lambda event: {"new": [[1], {"token_ids": 2}], **event, "newer": 1.5},
    "map, no nil fields": lambda event: {k: v for k, v in event.items() if v is not None},
    "array without medium": lambda e: as_array(e, 5 if "token_ids" in e else 1),
    "array of 0.10": lambda event: as_array(event, 6),
    "array of 0.14": lambda event: as_array(event, 7),
    "array of 0.19": as_array,
    "array, unknown fields": lambda event: [*as_array(event), [1, 2], "new", 7],
}
HASHES = [0, 100, -5, -(2**63), 2**63 + 1, 2**64 - 1, bytes(range(32)), "ab" * 32]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("name", HASHES)
def test_every_form_and_hash_stores_chains_removes_and_clears(form, name):
    rig = Rig()
    assert rig.send(form(stored([name], A)), form(stored([7], B, parent=name))) == (2, 0)
    assert (rig.cached(A + B), rig.cached(B)) == (8, 0)
    rig.send(form(removed([name])))
    assert (rig.cached(A + B), rig.index.blocks) == (0, 1)
    rig.send(form(cleared()))
    assert rig.index.blocks == 0


def test_signed_and_unsigned_spellings_name_one_block():
    rig = Rig()
    rig.send(stored([-5], A), stored([1], B, parent=2**64 - 5))
    assert rig.cached(A + B) == 8
    rig.send(removed([2**64 - 5]))
    assert rig.cached(A) == 0


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ({"type": "BlockMoved", "block_hashes": [1]}, "unknown_type"),
        (["BlockMoved", [1]], "unknown_type"),
        (stored([9], B, ownership="somebody"), "unknown_owner"),
        (stored([9], B, medium="TAPE"), "unknown_medium"),
        (stored([9], B, parent=404), "unknown_parent"),
        (stored([9, 10], B, block_size=4), "malformed"),
        (stored([9], B, block_size=-4), "malformed"),
        (stored([9], B, block_size=2**40), "malformed"),
        (stored([9], B, parent=1.5), "malformed"),
        (stored([9], B, parent=True), "malformed"),
        (stored([None], B), "malformed"),
        (stored([9], B, extra_keys="salt"), "malformed"),
        *[(stored([9], [1, 2, 3, bad]), "malformed") for bad in (-1, 2**32, 1.0, "1", None, [1])],
        (stored([9], [[1, 2], [3, 4], [4, 5], [5, 6]]), "malformed"),
        ({"type": "BlockRemoved"}, "malformed"),
        *[(junk, "malformed") for junk in (None, 7, "text", [], {}, ["BlockStored"])],
    ],
)
@pytest.mark.parametrize("wire", ["msgpack", "json"])
def test_a_bad_event_is_counted_and_the_rest_of_its_batch_applies(event, reason, wire):
    events = stored([1], A), event, stored([2], B, parent=1)
    decoded = (
        decode_json_batch(json_batch(*events)) if wire == "json" else decode_batch(batch(*events))
    )
    rig = Rig()
    assert rig.stream.apply(decoded, 0, 0.0) == (2, {reason: 1})
    assert rig.rank.skipped == {reason: 1}
    assert (rig.cached(A + B), rig.index.blocks) == (8, 2)


def test_a_run_of_removals_counts_each_and_keeps_media_apart():
    rig = Rig()
    rig.send(stored([1, 2, 3], text(1, 12)))
    assert rig.send(removed([3]), removed([1], "CPU"), removed([2]), removed([9])) == (4, 0)
    assert rig.cached(text(1, 12)) == 4


@pytest.mark.parametrize(
    ("parts", "rank"), [([1.5, []], None), ([1, [], None], None), ([None, [], 3, "new"], 3)]
)
def test_the_rank_is_optional(parts, rank):
    assert decode_batch(msgspec.msgpack.encode(parts)).rank == rank


@pytest.mark.parametrize("stamp", [float("nan"), float("-inf"), True, "now"])
def test_a_senseless_timestamp_is_none(stamp):
    assert decode_batch(batch(timestamp=stamp)).sent_at is None


@pytest.mark.parametrize("parts", [None, {}, [], [1.0], [1.0, {}], [1.0, [], -1], [1.0, [], "0"]])
def test_what_is_no_batch_is_refused(parts):
    with pytest.raises(BadBatch):
        decode_batch(msgspec.msgpack.encode(parts))
    with pytest.raises(BadBatch):
        decode_json_batch(msgspec.json.encode(parts))


def test_a_batch_cut_short_or_run_on_is_refused():
    payload = batch(stored([1], A), removed([1]), removed([2]))
    for bad in [*(payload[:cut] for cut in range(len(payload))), payload + b"\0"]:
        with pytest.raises(BadBatch):
            decode_batch(bad)


def test_deep_nesting_is_one_bad_event():
    nested = msgspec.Raw(b"\x91" * 100_000 + b"\0")
    assert Rig().send(stored([1], A, extra_keys=nested), stored([2], B)) == (1, 1)


def test_millions_of_tiny_events_are_refused_before_they_fill_memory():
    with pytest.raises(BadBatch, match="more than 1048576 events"):
        decode_batch(batch(*[None] * (2**20 + 1)))
