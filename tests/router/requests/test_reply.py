"""What a reply shows does not depend on where its bytes are split."""

import pytest

from router.engines.streams import EventReader
from router.engines.usage import UsageReader
from router.fleet.progress import Progress
from router.requests.reply import ReplyReader

TOKEN = b'data: {"choices":[{"delta":{"content":"an \\"error\\""}}]}\n\n'
FAILURE = b'data: {"error":{"message":"The engine died.","code":500}}\n\n'
DONE = b"data: [DONE]\n\n"


def read(chunks):
    first_tokens = []
    reader = ReplyReader(Progress(), EventReader("chat"), UsageReader(), first_tokens.append, None)
    for chunk in chunks:
        reader.feed(chunk)
    return len(first_tokens), reader.error and reader.error.status


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("stream", "shown"),
    [
        (TOKEN * 2 + DONE, (1, None)),
        (TOKEN * 2 + FAILURE + DONE, (1, 500)),
        (FAILURE + DONE, (0, 500)),
    ],
)
def test_a_first_token_and_an_error_are_seen_wherever_the_bytes_are_split(stream, shown, line_end):
    stream = stream.replace(b"\n", line_end)
    assert {read([stream[:at], stream[at:]]) for at in range(len(stream))} == {shown}
    assert read(stream[at : at + 1] for at in range(len(stream))) == shown
