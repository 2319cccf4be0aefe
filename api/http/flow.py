"""The bytes on clients' sockets: when they are written, when they are read, and when they end."""

import asyncio
import socket
import struct
from contextlib import suppress
from functools import partial

_MOST_WAITING_WRITES = 64  # A larger batch saves little more, and its first write waits longer.
_LARGEST_WAITING_BYTES = 16 << 10
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class WriteBatch:
    """Owns the writes to all clients that were made in this turn of the loop, in their order.

    Sending short answers back to back takes less CPU than sending each between reads.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[asyncio.Transport, bytes]] = []

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        waiting = self._waiting
        waiting.append((transport, data))
        if len(waiting) >= _MOST_WAITING_WRITES or len(data) > _LARGEST_WAITING_BYTES:
            self.flush()
        elif len(waiting) == 1:
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for transport, data in waiting:
            if not transport.is_closing():
                transport.write(data)


class ClientFlow:
    """Owns the back-pressure on one client's socket, in both directions, and its closing."""

    def __init__(self, transport: asyncio.Transport, batch: WriteBatch) -> None:
        self.transport = transport
        self.write = partial(batch.add, transport)
        """Every write goes this way, so that none overtakes another."""
        self._batch = batch
        self.is_paused = False
        """Whether the client's bytes are being left unread."""
        self.has_room = True
        """False while the client is behind in reading ours."""
        self._room = asyncio.Event()

    def pause(self) -> None:
        if not (self.is_paused or self.transport.is_closing()):
            self.is_paused = True
            self.transport.pause_reading()

    def resume(self) -> None:
        if self.is_paused and not self.transport.is_closing():
            self.is_paused = False
            self.transport.resume_reading()

    def on_full(self) -> None:
        self.has_room = False
        self._room.clear()

    def on_room(self) -> None:
        self.has_room = True
        self._room.set()

    async def drain(self) -> None:
        if not self.has_room:
            await self._room.wait()

    def unsent_bytes(self) -> int:
        """Those that the client has left no room for."""
        self._batch.flush()
        return self.transport.get_write_buffer_size()

    def stop_writing(self) -> None:
        self._batch.flush()
        if self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()

    def close(self) -> None:
        """Close once all is sent. It may be called again."""
        self._batch.flush()
        transport = self.transport
        if not transport.is_closing():  # A second close breaks asyncio's TLS transport.
            transport.close()
        if transport.get_extra_info("sslcontext") and not transport.get_write_buffer_size():
            # TLS would wait 30 s for the client's own close, which an idle client never sends.
            self._shut_down(socket.SHUT_RD)

    def reset(self) -> None:
        """Drop what is unsent, in a way that no client can take for the end of a reply."""
        self._batch.flush()
        with suppress(OSError):
            if raw := self.transport.get_extra_info("socket"):
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.transport.abort()

    def _shut_down(self, how: int) -> None:
        """uvloop's stand-in for the socket has no `shutdown`, so this goes through a copy."""
        if raw := self.transport.get_extra_info("socket"):
            with suppress(OSError), socket.fromfd(raw.fileno(), raw.family, raw.type) as copy:
                copy.shutdown(how)
