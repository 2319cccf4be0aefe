"""Traces that `--record` has written must open in every later release."""

from router.simulation.traces.reader import read_trace
from tests.support.tools import ROOT

SAMPLES = ROOT / "tests" / "samples"


def test_a_trace_recorded_by_the_first_release_opens():
    trace = read_trace(SAMPLES / "trace-1.jsonl").requests
    assert [(r.timestamp, r.input_length, r.output_length) for r in trace] == [
        (1798219258114, 1102, 5),
        (1798219258398, 1605, 7),
        (1798219258435, 602, 3),
    ]
    assert trace[2].hash_ids == [6128432658645028, 5836147375376433]
    assert {(r.session_id, r.delay, r.estimated) for r in trace} == {(None, None, False)}


def test_a_recorded_trace_with_sessions_opens():
    trace = read_trace(SAMPLES / "trace-1-sessions.jsonl").requests
    assert [(r.session_id, r.delay, r.estimated, r.input_length) for r in trace] == [
        ("d2cfac1d-0", 0, False, 1102),
        ("d2cfac1d-0", 257, False, 1605),
        ("d2cfac1d-1", 0, True, 724),
    ]
    assert trace[2].hash_ids == [1748491556762314, 5880317332173376]
