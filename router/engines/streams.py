"""Reads a stream's events for its first output, which ends its prefill, and for an error."""

import re
from typing import Any, NamedTuple

import msgspec

_EVENT_END = re.compile(rb"\r?\n\r?\n")
_KEPT_BYTES, _KEPT_ERROR_BYTES = 64 << 10, 1 << 20
_DATA = re.compile(rb"(?:^|[\r\n])data: ?([^\r\n]*)")  # Keep-alive comments start with a colon.
# Quotes and line ends inside JSON strings are escaped, so an echoed prompt cannot match.
_TYPE = rb'(?:(?:^|[\r\n])event: ?|"type": ?")'
# Only an event's own name counts, since a response repeats the client's metadata.
_ERROR = re.compile(
    rb"(?:^|[\r\n])event: ?(?:error|response\.failed)(?![^\r\n])"
    rb'|data: ?\{ ?"(?:error|type": ?"(?:error|response\.failed))"'
)
# SGLang's own route refuses a request with an output that is aborted, and has a status.
_ERRORS = {"sglang_generate": re.compile(_ERROR.pattern + rb'|"status_code": ?[45]\d\d')}
may_hold_error = re.compile(b"err").search  # Such an abort has an `err_type`.
_OUTPUT = {
    "messages": re.compile(_TYPE + rb"(?:content_block_|message_delta|message_stop)"),
    # `response.created` and `response.in_progress` come before the prefill.
    "responses": re.compile(_TYPE + rb"response\.(?:\w+\.|completed|incomplete)"),
}
# Engines send this with their first output. SGLang's has no input tokens if it is about to refuse.
_MESSAGE_START = re.compile(_TYPE + rb'message_start(?!.*"input_tokens": ?0)', re.DOTALL)
_STATUSES = {
    "api_error": 500,
    "server_error": 500,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 503,
}
_FULL_QUEUE = re.compile("queue is full|higher priority request|waiting timeout")  # SGLang's words.


class StreamError(NamedTuple):
    """An error event, as the reply that it would have been without a stream."""

    status: int
    body: bytes


class EventReader:
    """Reads a stream's chunks, however they are split.

    After its first output, a chunk of whole events may be left out unless it `may_hold_error`.
    """

    __slots__ = ("_error", "_output", "error", "has_output", "has_token", "unread")

    def __init__(self, api: str) -> None:
        self._error = _ERRORS.get(api, _ERROR)
        self._output = _OUTPUT.get(api, _DATA)
        self.unread = b""
        """The start of an event that has not ended."""
        self.has_token = self.has_output = False
        self.error: StreamError | None = None

    def feed(self, chunk: bytes) -> None:
        *events, unread = _EVENT_END.split(self.unread + chunk)
        # An event names itself at its start, so the middle of a very long one is not needed.
        # But a failed response gives its cause only after the request's tools.
        most = _KEPT_ERROR_BYTES if self._error.search(unread, 0, 1024) else _KEPT_BYTES
        self.unread = unread if len(unread) < most else unread[:1024] + unread[-3:]
        for event in events:
            if self.error:
                return
            if self._error.search(event):
                self.has_token, self.error = self.has_output, _error_in(event)
            elif not self.has_output:
                self.has_output = self._output.search(event) is not None
                self.has_token |= self.has_output or _MESSAGE_START.search(event) is not None


def _error_in(event: bytes) -> StreamError:
    error = error_of(found[1] if (found := _DATA.search(event)) else b"")
    code = error.get("code") or error.get("status_code")
    if type(code) is int and 400 <= code < 600:
        status = code
    elif _FULL_QUEUE.search(str(error.get("message"))):
        status = 503
    else:
        status = _STATUSES.get(str(code)) or _STATUSES.get(str(error.get("type")), 400)
    return StreamError(status, msgspec.json.encode({"type": "error", "error": error}))


def error_of(body: bytes) -> dict[str, Any]:
    """The error object in any API's error body or error event."""
    try:
        found = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return {"message": body[:1024].decode(errors="replace")}
    for name in ("response", "error", "meta_info", "finish_reason"):
        if isinstance(inner := found.get(name), dict):
            found = inner
    return {"message": found["error"]} if isinstance(found.get("error"), str) else found
