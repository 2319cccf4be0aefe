import json

import pytest

from router.simulation.sessions import sessions_of
from router.simulation.traces.lines import BadTrace
from router.simulation.traces.reader import read_trace
from router.simulation.workload import arrivals_of


@pytest.fixture
def read(tmp_path):
    def read(lines, **options):
        path = tmp_path / "trace.jsonl"
        path.write_text("\n".join(map(json.dumps, lines)))
        return read_trace(path, **options)

    return read


def turn(session, length, ids, **fields):
    line = {"session_id": session, "input_length": length, "output_length": 100}
    return line | {"hash_ids": list(ids)} | fields


def aiperf(session, own):
    return [
        turn(session, 1500, [0, 1, own], timestamp=0.0),
        turn(session, 600, [own + 1, own + 2], delay=2000.5),
        turn(session, 900, [own + 3, own + 4], delay=10),
    ]


def whole(session):
    return [turn(session, 1024, [1, 2]), turn(session, 1536, [1, 2, 3], delay=5)]


def chat(name, parent, seconds, ids):
    line = {"chat_id": name, "parent_chat_id": parent, "timestamp": seconds, "type": "text"}
    return line | {"input_length": 16 * len(ids), "output_length": 9, "hash_ids": list(ids)}


def lengths(trace):
    return [request.input_length for request in trace.requests]


def test_turns_of_only_new_tokens_follow_the_earlier_prompts_and_replies(read):
    trace = read(aiperf("a", 10) + aiperf("b", 20))
    for session in sessions_of(trace.requests):
        assert [(t.length, t.pause, t.shared_blocks, t.known_blocks) for t in session] == [
            (1500, 0, 2, 2),
            (2200, 2.0005, 2, 2),
            (3200, 0.01, 2, 4),
        ]
    assert ["only the new tokens" in warning for warning in trace.warnings] == [True]


def test_whole_prompts_stay_as_they_are_though_a_session_starts_afresh(read):
    trace = read([*whole("a"), turn("a", 700, [8, 9])])
    assert (lengths(trace), trace.warnings) == ([1024, 1536, 700], [])


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("message_array_with_responses", [1500, 600, 900]),
        ("deltas_with_responses", [1500, 2100, 3000]),
        ("deltas_without_responses", [1500, 2200, 3200]),
    ],
)
def test_a_declared_context_mode_is_believed(read, mode, expected):
    trace = read([line | {"context_mode": mode} for line in aiperf("a", 10)])
    assert (lengths(trace), trace.warnings) == (expected, [])


@pytest.mark.parametrize(
    "lines",
    [
        [turn("a", 300, [1]), turn("a", 400, [2], delay=1)],
        [turn("a", 2000, []), turn("a", 3000, [], delay=1)],
        aiperf("a", 10) + whole("b"),
    ],
    ids=["under a block", "no ids", "both kinds"],
)
def test_turns_that_could_be_read_either_way_need_the_option(read, lines):
    with pytest.raises(BadTrace, match=r"line 2, .* Give --turns whole or --turns new"):
        read(lines)
    first, second = (line["input_length"] for line in lines[:2])
    assert lengths(read(lines, later_turns="whole"))[1] == second
    assert lengths(read(lines, later_turns="new"))[1] == first + 100 + second


@pytest.mark.parametrize(
    "later_ids", [([5, 6], [7], [7], [8]), ([0, 1], [0], [0], [0])], ids=["repeat", "renumbered"]
)
def test_new_tokens_whose_ids_recur_are_not_taken_for_whole_in_silence(read, later_ids):
    later = zip((900, 300, 300, 100), later_ids, strict=True)
    lines = [turn("a", 1500, [0, 1, 2]), *(turn("a", *each, delay=1) for each in later)]
    assert ["--turns new" in warning for warning in read(lines).warnings] == [True]
    assert read(lines, later_turns="whole").warnings == []


def test_a_recording_of_short_chats_needs_no_option(read):
    lines = [
        turn("a", 520, [1, 2], timestamp=1, delay=0),
        turn("a", 600, [3], timestamp=9, delay=4),
    ]
    assert lengths(read(lines)) == [520, 600]


def test_turns_that_add_up_past_any_context_are_refused(read):
    with pytest.raises(BadTrace, match="At line 2"):
        read([turn("a", 2**24, [])] * 2, later_turns="new")


def test_bailians_times_blocks_and_parents_are_read(read):
    lines = [
        chat(7, 5, 64.0, range(140)),
        chat(3, -1, 1.5, range(70)),
        chat(4, -1, 2.0, [*range(63), 999, *range(64, 70)]),
        chat(5, 3, 31.5, range(100)),
    ]
    trace = read(lines, is_closed_loop=True)
    arrivals = arrivals_of(trace.requests, None)
    assert [(a.at, a.known_tokens) for a in arrivals] == [
        (0, 0),
        (0.5, 512),
        (30, 1024),
        (62.5, 1536),
    ]
    assert [[t.pause for t in turns] for turns in sessions_of(trace.requests)] == [
        [0, 30, 32.5],
        [0],
    ]
    blocks, pauses = trace.warnings
    assert "up to 33 percentage points more" in blocks
    assert "2 turns have no `delay`" in pauses


def test_a_first_turn_of_bailians_need_not_name_a_parent(read):
    trace = read([chat(1, None, 0, range(40)), chat(2, 1, 3, range(50))])
    assert [(r.session_id, r.timestamp) for r in trace.requests] == [(1, 0), (1, 3000)]


def test_two_formats_in_one_file_are_refused(read):
    with pytest.raises(BadTrace, match=r"line 1 has a `parent_chat_id`.* line 2"):
        read([chat(1, -1, 0, [1]), turn(None, 5, [1], timestamp=3)])


@pytest.mark.parametrize("size", [64, 100, 1024])
def test_another_block_size_is_never_taken_for_512_in_silence(read, size):
    lines = [turn(None, 2048, range(-(-2048 // size)), timestamp=at) for at in (0, 1)]
    if size < 512:
        with pytest.raises(BadTrace, match="--block-size"):
            read(lines)
    else:
        assert "--block-size" in read(lines).warnings[0]
    assert arrivals_of(read(lines, block_size=size).requests, None)[1].known_tokens == 2048
