"""Real engines' traffic."""

import base64

import msgspec
import pytest

from indexer.blocks.index import Index
from indexer.events.decode import decode_batch
from indexer.keys.identity import ROOT, key_event
from indexer.keys.prompt import Prompt
from tests.indexer.rig import Rig, as_keys, match, prompt_of
from tests.support.captures import (
    JUDGED_REQUESTS,
    VLLM_CAPTURES,
    Frame,
    frame_of,
    read_capture,
    read_lines,
)


def deliver(rig, frame, as_shared):
    if frame.seq < rig.stream.next_seq:
        rig.stream.restart(0.0)
    batch = decode_batch(frame.payload)
    if as_shared:
        batch.events = as_keys(batch.events, rig.rank)
    rig.stream.apply(batch, frame.seq, 0.0)


@pytest.mark.parametrize("name", VLLM_CAPTURES)
@pytest.mark.parametrize("way", ["as sent", "as keys", "through snapshots"])
def test_predictions_equal_what_vllm_reported(name, way):
    capture, index = read_capture(name), Index()
    rigs = [Rig(index) for _ in range(capture.ranks)]
    for step in capture.steps:
        rig = rigs[step.rank]
        if isinstance(step, Frame):
            deliver(rig, step, way == "as keys")
            continue
        if way == "through snapshots":
            rig = Rig().load(rig.saved())
        said = match(rig.index, rig.stream, prompt_of(**step.body))[2]
        assert said == step.cached_tokens, step.note
    assert not any(rig.rank.skipped["malformed"] for rig in rigs)


def test_all_the_requests_are_judged():
    assert sum(len(read_capture(name).questions) for name in VLLM_CAPTURES) == JUDGED_REQUESTS


def test_embeddings_never_match_the_zeros_that_stand_for_them():
    rig = Rig()
    for frame in read_capture("prompt_embeds").steps:
        assert rig.send_payload(frame.payload) == (1, 0)
    assert rig.index.blocks == 3
    assert rig.cached([0] * 64) == 0
    assert rig.cached([0] * 32, lora_name="adapter-a", cache_salt="tenant-a") == 0


def test_embeddings_are_keyed_by_their_digests():
    first = read_capture("prompt_embeds").steps[0]
    rig = Rig()
    rig.send_payload(first.payload)
    (event,) = decode_batch(first.payload).events
    other = msgspec.structs.replace(event, extra_keys=[event.extra_keys[0], [bytes(32)]])
    prompts = [Prompt.from_keys(key_event(e, ROOT)[0], rig.rank.shape) for e in (event, other)]
    assert [match(rig.index, rig.stream, prompt)[0] for prompt in prompts] == [64, 32]


def test_a_recorded_replay_that_starts_late_gives_exactly_the_prompts_in_it():
    lines = read_lines("vllm/replay.jsonl")
    rig = Rig()
    for reply in lines[-1]["reply_messages_b64"][:-1]:
        seq, payload = map(base64.b64decode, reply[-2:])
        rig.send_payload(payload, int.from_bytes(seq, "big"))
    prompts = [line["prompt_token_ids"] for line in lines if line["kind"] == "request"]
    assert [rig.cached(tokens) for tokens in prompts] == [0, 0, 32, 32, 32, 32]


SGLANG = [frame_of(line) for line in read_lines("other/sglang.jsonl")[1:]]
TWELVE = list(range(1, 13))


def sglang(*numbers):
    rig = Rig()
    for number in numbers:
        rig.send_payload(SGLANG[number].payload)
    return rig


def test_sglang_pages_chain_and_move_to_the_host():
    assert sglang(0, 1).tiers(TWELVE) == (8, 8, 8)
    assert sglang(0, 1, 2).tiers(TWELVE) == (12, 12, 12)
    assert sglang(0, 1, 2, 3).tiers(TWELVE) == (8, 12, 12)


def test_sglang_clears_every_tier():
    assert sglang(1, 2, 3, 0).index.blocks == 0


@pytest.mark.parametrize(
    ("number", "identity"),
    [
        (4, {"cache_salt": "tenant-a"}),
        (5, {"lora_name": "sql-adapter"}),
        (14, {"cache_salt": "tenant-a"}),
    ],
)
def test_sglang_salts_and_adapters_match_only_their_own(number, identity):
    rig = sglang(number)
    assert rig.cached(TWELVE, **identity) == 4
    assert rig.cached(TWELVE) == rig.cached(TWELVE, **dict.fromkeys(identity, "other")) == 0


def test_sglang_keeps_a_page_whose_twin_was_evicted():
    rig = sglang(*range(8))
    assert rig.tiers(TWELVE) == (8, 12, 12)
    assert not rig.rank.skipped


def test_sglang_pages_under_an_unnamed_key_look_plain():
    assert sglang(6).cached(TWELVE) == sglang(8).cached(TWELVE) == 4


def test_sglang_page_size_one():
    assert [sglang(9).cached([21, 22, 23][:length]) for length in (1, 2, 3)] == [1, 2, 3]


def test_sglang_eagle_pages_need_the_next_token():
    rig, tokens = sglang(10), list(range(31, 40))
    assert match(rig.index, rig.stream, prompt_of(tokens))[0] == 8
    assert rig.cached(tokens[:8]) == 4


def test_sglang_short_tail_leaves_the_page_size_alone():
    rig = sglang(11)
    assert (rig.cached(range(41, 47)), rig.rank.shape.block_size) == (4, 4)


def test_sglang_arrays():
    assert [decode_batch(frame.payload).rank for frame in SGLANG] == [0] * 12 + [1] * 3
    assert sglang(12).tiers(TWELVE) == (4, 4, 4)
    assert sglang(12, 13).tiers(TWELVE) == (0, 4, 4)
