import pytest

from indexer.events.extra_keys import ExtraKeys, parse_extra_keys

DIGEST = "0123456789abcdef" + "f" * 48
OTHER = "FEDCBA9876543210" + "0" * 48
HASH, OTHER_HASH = 0x0123456789ABCDEF, 0xFEDCBA9876543210
TAG = "dynamo-cache-salt:"

CASES = {
    "no list": (None, None, ExtraKeys()),
    "empty entries": ([None, []], None, ExtraKeys()),
    "the adapter is skipped": ([["a"], ["a"]], "a", ExtraKeys()),
    "only once": ([["a", "a"]], "a", ExtraKeys(untagged_salt="a")),
    "an empty adapter name skips nothing": ([["a"]], "", ExtraKeys(untagged_salt="a")),
    "an adapter named like a digest": ([[DIGEST]], DIGEST, ExtraKeys()),
    "a bare digest": ([[DIGEST]], None, ExtraKeys(media=[[HASH]])),
    "signed and unsigned offsets": (
        [[[DIGEST, 3]], [[DIGEST, -29]], [[DIGEST, 2**63]]],
        None,
        ExtraKeys(media=[[HASH]] * 3),
    ),
    "several in a block": (
        [None, [[DIGEST, -1], [OTHER, 5]]],
        None,
        ExtraKeys(media=[[], [HASH, OTHER_HASH]]),
    ),
    "63 digits": ([[DIGEST[1:]]], None, ExtraKeys(untagged_salt=DIGEST[1:])),
    "65 digits": ([[[DIGEST + "0", 0]]], None, ExtraKeys(untagged_ids={0: [DIGEST + "0"]})),
    "64 digits and a newline": ([[DIGEST + "\n"]], None, ExtraKeys(untagged_salt=DIGEST + "\n")),
    "64 letters": ([["g" * 64]], None, ExtraKeys(untagged_salt="g" * 64)),
    "a tagged salt": ([[TAG + "tenant-a"]], None, ExtraKeys(namespace="tenant-a")),
    "a tagged salt named like the adapter": (
        [["adapter-a", TAG + "adapter-a"]],
        "adapter-a",
        ExtraKeys(namespace="adapter-a"),
    ),
    "an empty name": ([[TAG]], None, ExtraKeys()),
    "a tag after the first block": ([None, [TAG + "late"]], None, ExtraKeys()),
    "an untagged string is no namespace": ([["salt"]], None, ExtraKeys(untagged_salt="salt")),
    "a string after the first block": ([None, ["salt"]], None, ExtraKeys()),
    "bytes are no namespace": (
        [[TAG.encode() + b"x"]],
        None,
        ExtraKeys(untagged_ids={0: [TAG.encode() + b"x"]}),
    ),
    "a caller's uuid": ([None, [["cat", -3]]], None, ExtraKeys(untagged_ids={1: ["cat"]})),
    "a tag in a uuid": ([[[TAG + "x", 0]]], None, ExtraKeys(untagged_ids={0: [TAG + "x"]})),
    "anything else": (
        [[1, True, 2.5, None, {}, [DIGEST], [DIGEST, True], [DIGEST, 1, 2], [1, 2]], 7, "text"],
        None,
        ExtraKeys(),
    ),
    "all at once": (
        [["a", [DIGEST, 3], "salt", b"e"]],
        "a",
        ExtraKeys(media=[[HASH]], untagged_salt="salt", untagged_ids={0: [b"e"]}),
    ),
}


@pytest.mark.parametrize(("entries", "lora_name", "expected"), CASES.values(), ids=CASES)
def test_items_are_told_apart(entries, lora_name, expected):
    assert parse_extra_keys(entries, lora_name) == expected


def test_a_list_with_no_media_in_any_block_gives_no_media_at_all():
    assert parse_extra_keys([["a", "salt"], ["a"], None], "a").media is None


def test_a_bare_string_is_a_salt_only_at_the_start_of_a_prompt():
    assert parse_extra_keys([["salt"]], starts_prompt=False) == ExtraKeys()
