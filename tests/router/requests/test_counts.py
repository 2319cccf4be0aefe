"""What a reply counts for, whatever its client has made it repeat and however it ends."""

import json

import pytest

from router.engines.apis import CHAT, RESPONSES
from tests.support.bench import Bench
from tests.support.tools import CAPTURES

TOKEN = b'data: {"choices":[{"delta":{"content":"event: error"}}]}\n\n'
FORGED = {"usage": {"input_tokens": 1, "output_tokens": 1}}
METADATA = [FORGED, {"note": '}"} \\', "more": FORGED}, {"type": "error"}]


def served(api, chunks, streams=True):
    bench = Bench("a")
    request = bench.request(bench.fresh(37), api, streams)
    request.submit(bench.now)
    reader = request.on_reply()
    for chunk in chunks:
        reader.feed(chunk)
    request.on_end(bench.now)
    assert bench.is_idle()
    return request.record, bench.fleet.worker("a").health


@pytest.mark.parametrize("metadata", METADATA)
@pytest.mark.parametrize(("name", "output"), [("responses.json", 4), ("responses_stream.sse", 2)])
@pytest.mark.parametrize("step", [1, 5, 10**6])
def test_a_responses_metadata_changes_no_count(name, output, metadata, step):
    plain = (CAPTURES / "sglang" / name).read_bytes()
    streams = name.endswith(".sse")
    reply = plain.replace(b'"metadata":{}', b'"metadata":' + json.dumps(metadata).encode())
    assert reply != plain
    record, _ = served(
        RESPONSES, [reply[i : i + step] for i in range(0, len(reply), step)], streams
    )
    assert (record.has_run, record.prompt_tokens, record.output_tokens) == (True, 37, output)


@pytest.mark.parametrize("is_one_chunk", [False, True])
def test_an_error_in_the_middle_of_a_stream_is_a_failure_whose_tokens_count(is_one_chunk):
    chunks = [TOKEN] * 9 + [
        b'data: {"error": {"message": "Dead", "code": 500}}\n\ndata: [DONE]\n\n'
    ]
    record, health = served(CHAT, [b"".join(chunks)] if is_one_chunk else chunks)
    assert (health.successes, health.failures_in_row) == (0, 1)
    assert record.attempts[-1].failure and record.has_run and record.estimated_output_tokens == 9


@pytest.mark.parametrize("is_seen_as_stream", [False, True])
def test_a_stream_without_usage_is_estimated_even_if_it_was_buffered(is_seen_as_stream):
    record, health = served(CHAT, [TOKEN * 9, b"data: [DONE]\n\n"], is_seen_as_stream)
    assert (record.output_tokens, record.estimated_output_tokens, health.successes) == (None, 8, 1)
