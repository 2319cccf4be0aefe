"""Closes connections that stall, and sheds idle ones when they take too much."""

import time
from collections import Counter
from typing import Protocol

SWEEP_SECONDS = 0.5
CONNECTION_BYTES = 16 << 10
"""What an idle connection takes, here and in the kernel."""
TLS_CONNECTION_BYTES = 128 << 10


class Watched(Protocol):
    active_at: float
    head_cost: int

    @property
    def is_idle(self) -> bool: ...
    def overdue(self, now: float) -> str | None: ...
    def drop(self, cause: str) -> None: ...
    def close_when_idle(self) -> None: ...


class Watchdog:
    """Owns the limits on connections. One sweep serves them all, so no request pays for a timer.

    Anybody can open a connection, so idle ones have an allowance apart from the memory budget:
    a caller without a key cannot use up what requests need.
    """

    def __init__(
        self,
        timeout_seconds: float,
        keep_alive_seconds: float,
        allowance_bytes: int,
        most_connections: int,
        connection_bytes: int,
        closed: Counter[str],
    ) -> None:
        """`closed` is counted up by cause."""
        self.timeout_seconds = timeout_seconds
        self._keep_alive_seconds = keep_alive_seconds
        self.closed = closed
        self._allowance_bytes = allowance_bytes
        self._most_connections = most_connections
        self._connection_bytes = connection_bytes
        self._connections: set[Watched] = set()
        self._grown_bytes = 0

    def __len__(self) -> int:
        return len(self._connections)

    def close_all_when_idle(self) -> None:
        for connection in list(self._connections):
            connection.close_when_idle()

    def add(self, connection: Watched) -> None:
        if len(self._connections) >= self._most_connections:
            # Descriptors run out long before bytes do, so sweep after fewer new connections.
            self.note_growth(self._allowance_bytes * 4 // self._most_connections)
        self.note_growth(self._connection_bytes)
        self._connections.add(connection)

    def remove(self, connection: Watched) -> None:
        self._connections.discard(connection)

    def note_growth(self, size: int) -> None:
        """A burst must not outrun the periodic sweep."""
        self._grown_bytes += size
        if self._grown_bytes > self._allowance_bytes // 8:
            self.sweep(time.monotonic())

    def sweep(self, now: float) -> None:
        self._grown_bytes = 0
        idle = []
        for connection in list(self._connections):
            if cause := connection.overdue(now):
                self._drop(connection, cause)
            elif not connection.is_idle:
                continue
            elif now - connection.active_at > self._keep_alive_seconds:
                connection.close_when_idle()
            else:
                idle.append(connection)
        self._shed(idle, now)

    def _shed(self, idle: list[Watched], now: float) -> None:
        """Those with large headers go first, and then those that have been idle longest."""
        excess = sum(self._connection_bytes + c.head_cost for c in idle) - self._allowance_bytes
        if excess <= 0 and len(self._connections) <= self._most_connections:
            return
        for connection in sorted(idle, key=lambda c: (not c.head_cost, c.active_at)):
            is_too_many = len(self._connections) > self._most_connections
            # A connection that has just opened is most likely about to send its request.
            if excess > 0 or (is_too_many and now - connection.active_at > SWEEP_SECONDS):
                excess -= self._connection_bytes + connection.head_cost
                self._drop(connection, "shed")

    def _drop(self, connection: Watched, cause: str) -> None:
        self.closed[cause] += 1
        self._connections.discard(connection)
        connection.drop(cause)
