"""The one budget for the memory that requests take, whatever transport brought them."""

import io
import math
import time
from collections.abc import Callable
from typing import Any, NoReturn

from router.errors import Overloaded, RouterError, TooLarge

REQUEST_BYTES = 24 << 10
"""What an open request takes besides its body: its task, sockets and bookkeeping."""
_SMALL_BYTES = 128 << 10
_SHARE_FOR_LARGE = 7 / 8
Victim = Callable[[RouterError, float], None]
"""Refuses one held request, which frees its memory at once."""


def default_budget_bytes(memory_bytes: int) -> int:
    """An eighth of the memory. A small process gives up to a quarter, so the largest body fits."""
    return max(memory_bytes // 8, min(memory_bytes // 4, 512 << 20))


class MemoryBudget:
    """Owns the count of bytes in bodies, held requests and reservations, and refuses more.

    The last eighth is kept for small requests, so that a flood of large ones cannot shut them out.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.refused_total = 0
        self.refused_at = -math.inf
        self._limit_for_large = int(limit_bytes * _SHARE_FOR_LARGE)
        self.find_victim: Callable[[Any, int], Victim | None] = lambda tenant, size: None
        """Names a held request that gives way to a tenant's new one of this size."""

    def check_room(self, memory: "RequestMemory", more: int, promised: int) -> None:
        """Raise unless a request may take `more` bytes now, and `promised` ones later."""
        size = memory.size_bytes + more + promised
        limit = self.limit_bytes if size <= _SMALL_BYTES else self._limit_for_large
        if size > limit:
            raise TooLarge(
                "body_too_large",
                f"This request needs {size} bytes of memory, and one may take {limit}. "
                "Give the router more memory, or raise memory_budget_bytes.",
            )
        while self.used_bytes + more + promised > limit:
            victim = self.find_victim(memory.tenant, size) if memory.tenant else None
            if not victim:
                raise self._refusal()
            if self.used_bytes + more <= limit:  # Nobody is refused for bytes that may never come.
                return
            victim(self._refusal(), time.monotonic())

    def check_room_to_reserve(self, tenant: object) -> None:
        """Reservations can last for minutes, so they too leave the last eighth free."""
        while self.used_bytes >= self._limit_for_large:
            if not (victim := self.find_victim(tenant, REQUEST_BYTES)):
                raise self._refusal()
            victim(self._refusal(), time.monotonic())

    def _refusal(self) -> Overloaded:
        self.refused_total += 1
        self.refused_at = time.monotonic()
        return Overloaded(
            "memory_full",
            f"Other requests and reservations fill the router's memory budget "
            f"of {self.limit_bytes} bytes. Retry later, or add memory or replicas.",
        )


class RequestMemory:
    """One request's part of the budget. Its owner must call `release`."""

    __slots__ = ("_budget", "size_bytes", "tenant")

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.size_bytes = 0
        self.tenant: object = None
        """Set once it is known, so that other tenants' held requests can give way."""

    def reserve(self, more: int, promised: int = 0) -> None:
        """Call before taking the memory. Raises `Overloaded`, or `TooLarge` if it can never fit.

        `promised` more bytes must fit too, but are not counted yet.
        """
        self._budget.check_room(self, more, promised)
        self.size_bytes += more
        self._budget.used_bytes += more

    def settle(self, size_bytes: int) -> None:
        """Count exactly this much. It never refuses, as the memory is already taken."""
        self._budget.used_bytes += size_bytes - self.size_bytes
        self.size_bytes = size_bytes

    def release(self) -> None:
        self._budget.used_bytes -= self.size_bytes
        self.size_bytes = 0


class IncomingBody:
    """Collects a body's pieces, within the size limit and the budget.

    Bytes are counted as they arrive, so a caller cannot fill the budget by only promising them.
    """

    __slots__ = ("_buffer", "_first", "_max_bytes", "_memory", "_size")

    def __init__(self, memory: RequestMemory, max_bytes: int, promised_bytes: int = 0) -> None:
        self._memory = memory
        self._max_bytes = max_bytes
        self._size = 0
        self._first = b""
        self._buffer: io.BytesIO | None = None
        if promised_bytes > max_bytes:
            self._refuse()
        # An empty request is never refused, as it may be the one that releases a reservation.
        if promised_bytes:
            memory.reserve(REQUEST_BYTES, promised_bytes)

    def add(self, piece: bytes) -> None:
        if not (size := len(piece)):
            return
        self._size += size
        if self._size > self._max_bytes:
            self._refuse()
        self._memory.reserve(size if self._memory.size_bytes else size + REQUEST_BYTES)
        if self._size == size:  # Most bodies come in one piece, which needs no buffer.
            self._first = piece
            return
        if self._buffer is None:
            self._buffer = io.BytesIO()
            self._buffer.write(self._first)
            self._first = b""
        self._buffer.write(piece)

    def take(self) -> bytes:
        """Return the whole body, without a copy. It stays counted."""
        if self._buffer is None:
            return self._first
        with self._buffer:
            return self._buffer.getvalue()

    def _refuse(self) -> NoReturn:
        raise TooLarge(
            "body_too_large", f"The body is larger than max_body_bytes, {self._max_bytes} bytes."
        )
