"""Replies that a real SGLang gave on /generate."""

import pytest

from router.engines.apis import APIS
from router.engines.streams import EventReader
from tests.support.tools import CAPTURES

API = APIS["/generate"]


def captured(name):
    return (CAPTURES / f"sglang/generate_{name}").read_bytes()


@pytest.mark.parametrize(
    ("name", "usage"),
    [("stream.sse", (20, 19, 3)), ("batch.json", (30, 28, 6)), ("batch.sse", (30, 28, 6))],
)
def test_each_reply_counts_once_wherever_the_bytes_are_split(name, usage):
    reply = captured(name)
    for size in (1, 7, 300, len(reply)):
        reader = API.usage_reader()
        for at in range(0, len(reply), size):
            reader.feed(reply[at : at + size])
        assert reader.usage == usage
        assert reader.has_read_last_event(API.name) == name.endswith(".sse")


def test_a_full_queue_is_a_refusal_and_no_first_token():
    served, refused = EventReader(API.name), EventReader(API.name)
    served.feed(captured("stream.sse"))
    refused.feed(captured("refused.sse"))
    assert served.has_output and not refused.has_output
    assert (served.has_token, served.error) == (True, None)
    assert (refused.has_token, refused.error.status) == (False, 503)
