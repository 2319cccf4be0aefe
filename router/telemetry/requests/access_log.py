"""`--access-log`: a line for each request."""

import json
import os
import re
import threading
from collections import deque
from datetime import UTC, datetime
from select import PIPE_BUF
from typing import Any

from router.telemetry.requests.record import RequestRecord

_MAX_UNWRITTEN_BYTES = 8 << 20
_WRITE_EVERY_SECONDS = 0.1
_LAST_WRITE_SECONDS = 2.0
_NEEDS_NO_QUOTES = re.compile(r"[\w.:/@+-]+", re.ASCII)


class AccessLog:
    """Owns the lines that are not yet written, and the thread that writes them.

    The event loop only appends. If the reader stalls, lines past the bound are dropped and counted.
    """

    def __init__(self, descriptor: int, *, as_json: bool) -> None:
        self._descriptor = descriptor
        self._format = json.dumps if as_json else _logfmt
        self._lines: deque[bytes] = deque()
        # Each count is changed by one thread only, so none needs a lock.
        self._added_bytes = 0
        self._taken_bytes = 0
        self._refused_lines = 0
        self._failed_lines = 0
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="access-log", daemon=True)
        self._writer.start()

    @property
    def dropped(self) -> int:
        return self._refused_lines + self._failed_lines

    def add(self, record: RequestRecord, now: float) -> None:
        if self._added_bytes - self._taken_bytes > _MAX_UNWRITTEN_BYTES:
            self._refused_lines += 1
            return
        ended = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = f"{self._format({'time': ended, **record.fields(now)})}\n".encode()
        self._added_bytes += len(line)
        self._lines.append(line)

    def close(self) -> None:
        """Write what is left, unless the reader has stalled."""
        self._closing.set()
        self._writer.join(_LAST_WRITE_SECONDS)

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_WRITE_EVERY_SECONDS)
            while self._lines:
                self._write(self._take())

    def _take(self) -> bytes:
        """As many whole lines as a pipe takes at once, so that the other log cannot split one."""
        text = self._lines.popleft()
        while self._lines and len(text) + len(self._lines[0]) <= PIPE_BUF:
            text += self._lines.popleft()
        self._taken_bytes += len(text)
        return text

    def _write(self, text: bytes) -> None:
        try:
            while text:
                text = text[os.write(self._descriptor, text) :]
        except OSError:
            self._failed_lines += text.count(b"\n")


def _logfmt(fields: dict[str, Any]) -> str:
    return " ".join([f"{name}={_quoted(v)}" for name, v in fields.items() if v is not None])


def _quoted(value: object) -> object:
    """JSON's escapes keep a caller's text from starting a line, or steering a terminal."""
    if isinstance(value, str) and not _NEEDS_NO_QUOTES.fullmatch(value):
        return json.dumps(value)
    return value
