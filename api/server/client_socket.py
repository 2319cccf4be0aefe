"""A client's socket, closed in a way that loses none of the last reply."""

import asyncio
import fcntl
import socket
import struct
import termios
import time
from collections.abc import Callable
from contextlib import suppress

_LINGER_SECONDS = 1.0
_READER_PATIENCE = 3  # A reply may go unread for this many times the timeout.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class ClientSocket:
    """The transport that uvicorn writes to and closes. Call `check` a few times a second."""

    def __init__(
        self, transport: asyncio.Transport, timeout_seconds: float, is_sending: Callable[[], bool]
    ) -> None:
        self._transport = transport
        self._socket = transport.get_extra_info("socket")
        self._timeout_seconds = timeout_seconds
        self._is_client_sending = is_sending
        self._corked: list[bytes] | None = None
        self._lingers_until = 0.0
        self._unsent_bytes: int | None = None
        self._moved_at = 0.0

    def is_closing(self) -> bool:
        return bool(self._lingers_until) or self._transport.is_closing()

    def write(self, data: bytes) -> None:
        if self._corked is not None:
            self._corked.append(data)
        elif not (self._lingers_until or self._transport.is_closing()):
            self._transport.write(data)

    def cork(self) -> None:
        """Keep writes until `uncork`. One write then wakes the client once, and not for each."""
        self._corked = self._corked or []

    def uncork(self) -> None:
        pieces, self._corked = self._corked, None
        if pieces:
            self.write(b"".join(pieces))

    def buffered_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    def close(self) -> None:
        """Closing with bytes unread would reset the connection, so a sender may finish first."""
        self.uncork()
        if self.is_closing():
            return
        if not self._is_client_sending():
            self._transport.close()
            return
        self._lingers_until = time.monotonic() + self._timeout_seconds
        if self._transport.can_write_eof():
            with suppress(OSError):
                self._transport.write_eof()

    def reset(self) -> None:
        """Drop what is unsent, in a way that no client can take for the end of a reply."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.abort()

    def abort(self) -> None:
        self._transport.abort()

    def check(self, now: float, heard_at: float, is_full: bool) -> bool:
        """Finish a close that is due. Return False if the client has stopped reading."""
        transport = self._transport
        is_due = now > min(self._lingers_until, heard_at + _LINGER_SECONDS)
        if self._lingers_until and is_due and not transport.is_closing():
            transport.close()
        if not (is_full or transport.is_closing() or self.buffered_bytes()):
            self._unsent_bytes = None
            return True
        unsent = self.buffered_bytes() + self._bytes_in_kernel()
        if unsent != self._unsent_bytes:
            self._unsent_bytes = unsent
            self._moved_at = now
        elif not unsent and transport.is_closing():
            # TLS would wait for the client's own close, which an idle client never sends.
            self.abort()
        return now - self._moved_at <= _READER_PATIENCE * self._timeout_seconds

    def _bytes_in_kernel(self) -> int:
        """Only this count shows a slow reader's progress, and what TLS has yet to deliver."""
        try:
            return int(*struct.unpack("i", fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))))
        except (OSError, ValueError):
            return 1  # Where the system does not tell, some may be left.
