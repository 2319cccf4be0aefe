"""Finds the event in a stream which shows that the prefill has ended."""

import re

_CARRIED_BYTES = 64
_ANY_EVENT = re.compile(rb"[\r\n]data:")  # Keep-alive comments start with a colon.
# Quotes and line ends inside JSON strings are escaped, so an echoed prompt cannot match.
_TYPE = rb'(?:[\r\n]event: ?|"type": ?")'
_SIGNS = {
    # Engines send `message_start` with their first output. A `ping` may come before it.
    "messages": re.compile(_TYPE + rb"(?:message_|content_block_)"),
    # `response.created` and `response.in_progress` come before the prefill.
    "responses": re.compile(_TYPE + rb"response\.(?:\w+\.|completed|incomplete)"),
}


class FirstTokenReader:
    """Reads a stream's chunks, however they are split, until its first token."""

    __slots__ = ("_carried", "_sign")

    def __init__(self, api: str) -> None:
        self._sign = _SIGNS.get(api, _ANY_EVENT)
        self._carried = b"\n"

    def feed(self, chunk: bytes) -> bool:
        data = self._carried + chunk
        self._carried = data[-_CARRIED_BYTES:]
        return self._sign.search(data) is not None
