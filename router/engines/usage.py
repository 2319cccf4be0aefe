"""Reads a reply's usage and id from its bytes as they pass, however they are split."""

import re
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from indexer import DECODE_ERRORS

# Quotes inside JSON strings are escaped, so a model's own words cannot match.
_NAME = b'"usage"'
_has_name = re.compile(_NAME).search  # This takes half the time of `in`.
_USAGE = re.compile(rb'"usage"\s*:\s*(\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\})')
_UNFINISHED = re.compile(rb'(?:\\|"(?:u|us|usa|usag|usage)?)\Z')
_ID = re.compile(rb'"id"\s*:\s*"([ !#-\[\]-~]{1,200})"')
_LAST_EVENT = re.compile(rb'(?:data: ?\[DONE\]|"message_stop" ?\})\r?\n\r?\n\Z')
_TAIL_BYTES = 24  # Enough for the above, and for a `"usage"` that is split between chunks.
_LONGEST_USAGE_BYTES = 4096
_ID_WITHIN_BYTES = 4096
_Count = Annotated[int, Meta(ge=0, le=2**40)] | None


class Usage(NamedTuple):
    """A reply's token counts. None means unknown, not zero."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


NO_USAGE = Usage()


class _Details(Struct):
    cached_tokens: _Count = None


class _Reported(Struct):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens: _Count = None
    output_tokens: _Count = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None

    def as_usage(self) -> Usage:
        details = self.prompt_tokens_details or self.input_tokens_details
        cached = details.cached_tokens if details else self.cache_read_input_tokens
        prompt = self.prompt_tokens or self.input_tokens
        if prompt is not None:  # the Messages API counts cached tokens apart
            prompt += (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return Usage(prompt, cached, self.completion_tokens or self.output_tokens)


_reports = msgspec.json.Decoder(_Reported)


class UsageReader:
    """Finds the latest token counts in a reply, and counts its server-sent events."""

    __slots__ = ("_carried", "events", "usage")

    def __init__(self) -> None:
        self.usage = NO_USAGE
        self.events = 0
        self._carried = b""

    def feed(self, chunk: bytes) -> None:
        self.events += chunk.count(b"data:")
        data, read_to = self._carried + chunk, 0
        if _has_name(data):
            for found in _USAGE.finditer(data):
                self._note(found[1])
                read_to = found.end()
            unfinished = data.rfind(_NAME, max(read_to, len(data) - _LONGEST_USAGE_BYTES))
            if unfinished >= 0:
                self._carried = data[unfinished:]
                return
        self._carried = data[-_TAIL_BYTES:]

    def has_read_last_event(self, api: str) -> bool:
        if api == "responses":  # Only its last event has counts, and that names itself far back.
            has_counts = bool(self.usage.output_tokens)
            return has_counts and self._carried.endswith((b"\n\n", b"\r\n\r\n"))
        return _LAST_EVENT.search(self._carried) is not None

    def _note(self, text: bytes) -> None:
        try:
            new = _reports.decode(text).as_usage()
        except DECODE_ERRORS:
            return
        # One that counts the prompt is whole, and an earlier one may have been in a tool's input.
        if self.usage is not NO_USAGE and not new.prompt_tokens:
            new = Usage(*(old if n is None else n for old, n in zip(self.usage, new, strict=True)))
        self.usage = new


class ResponseUsageReader(UsageReader):
    """A response repeats its request's tools and metadata, so a `usage` there is the client's."""

    __slots__ = ("_depth", "_held", "_is_in_string", "_own_depth")

    def __init__(self) -> None:
        super().__init__()
        self._held = b""
        self._depth = self._own_depth = self._is_in_string = 0

    def feed(self, chunk: bytes) -> None:
        # Without its escapes, every quote opens or closes a string.
        data = (self._held + chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if not self._own_depth and (start := data.lstrip()):
            self._own_depth = 1 if start[:1] == b"{" else 2  # An event wraps the response.
        *pieces, last = data.split(_NAME)
        unfinished = _UNFINISHED.search(last, len(last) - len(_NAME))
        self._held = unfinished[0] if unfinished else b""
        for number, piece in enumerate([*pieces, last.removesuffix(self._held)]):
            is_own = number and self._depth == self._own_depth
            super().feed(_NAME + piece if is_own else piece)
            parts = piece.split(b'"')
            structure = b"".join(parts[self._is_in_string :: 2])
            self._depth += structure.count(b"{") - structure.count(b"}")
            self._is_in_string ^= (len(parts) - 1) % 2


class IdReader:
    def __init__(self) -> None:
        self._head: bytes | None = b""

    def feed(self, chunk: bytes) -> str | None:
        """The reply's id, once."""
        if self._head is None:
            return None
        head = self._head + chunk[:_ID_WITHIN_BYTES]
        found = _ID.search(head)
        self._head = None if found or len(head) >= _ID_WITHIN_BYTES else head
        return found[1].decode() if found else None
