"""Watches the bytes of the reply that a client gets."""

import time
from collections.abc import Callable

from router.engines.streams import EventReader, StreamError, may_hold_error
from router.engines.usage import IdReader, UsageReader
from router.fleet.progress import Progress

_FRAMING_EVENTS = 2  # A stream opens with the role and closes with [DONE].
_EVENT_END = b"\n\n"
_COMMENT = b":"  # An engine's web server sends these even while the engine is stuck.


class ReplyReader:
    """Owns what one successful reply shows: its first token, its id, its usage, or an error."""

    __slots__ = ("_ids", "_on_id", "_on_token", "_progress", "_stream", "counts", "is_opening")

    def __init__(
        self,
        progress: Progress,
        stream: EventReader | None,
        counts: UsageReader,
        on_first_token: Callable[[float], None] | None,
        on_id: Callable[[str], None] | None,
    ) -> None:
        """A stream with no `on_first_token` is read only for an error."""
        self._progress = progress
        self._on_token = on_first_token
        self._on_id = on_id
        self._ids = IdReader() if on_id else None
        self._stream = stream
        self.is_opening = bool(stream and on_first_token)
        """Whether it is a stream that has shown neither output nor an error."""
        self.counts = counts

    @property
    def error(self) -> StreamError | None:
        return self._stream.error if self._stream else None

    @property
    def has_output(self) -> bool:
        return bool(self._stream and self._stream.has_output)

    @property
    def estimated_output_tokens(self) -> int | None:
        """An event has at least one token, and often several. A gateway may buffer a stream."""
        events = self.counts.events
        return max(0, events - _FRAMING_EVENTS) if events or self.is_opening else None

    def feed(self, chunk: bytes) -> None:
        """This runs for every streamed token, so an ordinary one is looked at only briefly."""
        stream = self._stream
        if stream and self.is_opening:
            self._feed_opening(stream, chunk)
        else:
            if chunk[:1] != _COMMENT:
                self._progress.outputs += 1
            if stream and (stream.unread or chunk[-2:] != _EVENT_END or may_hold_error(chunk)):
                stream.feed(chunk)
        if self._ids and self._on_id and (id := self._ids.feed(chunk)):
            self._on_id(id)
        self.counts.feed(chunk)

    def _feed_opening(self, stream: EventReader, chunk: bytes) -> None:
        stream.feed(chunk)
        self.is_opening = not (stream.has_output or stream.error)
        if stream.has_token and (on_token := self._on_token):
            self._on_token = None
            on_token(time.monotonic())
