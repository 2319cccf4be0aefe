"""A ZeroMQ SUB socket on the event loop, which also says when its publisher was replaced."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import zmq
import zmq.asyncio

BIND_PREFIX = "bind:"
_TURN_SECONDS = 0.0005  # one socket's share of the loop before requests and other sockets run
_HEARTBEAT_MS = 4_000
_HEARTBEAT_TIMEOUT_MS = 6_000
_EVENTS, _READABLE, _NO_WAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
_WATCHED = zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_BIND_RETRIES = 10


class BadEndpoint(ValueError):
    pass


def new_context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    return context


class Subscriber:
    """Owns one SUB socket, and hands on its messages in turns short enough to share the loop."""

    def __init__(
        self,
        context: zmq.asyncio.Context,
        endpoint: str,
        max_bytes: int,
        on_message: Callable[[list[bytes]], None],
        on_reconnect: Callable[[], None],
    ) -> None:
        self._on_message = on_message
        self._on_reconnect = on_reconnect
        self._binds = endpoint.startswith(BIND_PREFIX)
        self._address = endpoint.removeprefix(BIND_PREFIX)
        self._loop = asyncio.get_running_loop()
        self._scheduled: asyncio.Handle | None = None
        self._handshakes = 0
        self._links = 0  # counts a bound socket's connections, since anything may connect to it
        self._must_redial = False
        self._has_old_messages = False
        self._reconnect_pending = False
        self.connected = False
        self._socket: zmq.Socket[bytes] = zmq.Socket(context, zmq.SUB)
        try:
            self._monitor = self._open(context, max_bytes)
        except zmq.ZMQError as error:
            self._socket.close(0)
            verb = "bind" if self._binds else "connect to"
            raise BadEndpoint(f"Cannot {verb} {self._address}: {error.strerror}.") from None
        for socket in (self._socket, self._monitor):
            self._loop.add_reader(socket.FD, self._wake)
        self._wake()

    def _open(self, context: zmq.asyncio.Context, max_bytes: int) -> "zmq.Socket[bytes]":
        socket = self._socket
        socket.linger = 0
        socket.maxmsgsize = max_bytes
        socket.ipv6 = "[" in self._address
        socket.heartbeat_ivl = _HEARTBEAT_MS
        socket.heartbeat_timeout = _HEARTBEAT_TIMEOUT_MS
        socket.subscribe(b"")
        watch_at = f"inproc://monitor-{id(self)}-{time.monotonic_ns()}"
        socket.monitor(watch_at, _WATCHED)
        monitor: zmq.Socket[bytes] = zmq.Socket(context, zmq.PAIR)
        try:
            monitor.connect(watch_at)
            if self._binds:
                _bind(socket, self._address)
            else:
                socket.connect(self._address)
        except zmq.ZMQError:
            socket.disable_monitor()
            monitor.close(0)
            raise
        return monitor

    def close(self) -> None:
        if self._socket.closed:
            return
        if self._scheduled:
            self._scheduled.cancel()
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            self._loop.remove_reader(socket.FD)
            socket.close(0)

    def _wake(self) -> None:
        if self._scheduled is None:
            self._scheduled = self._loop.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        # The descriptors signal only changes, so a turn either empties both or books another.
        self._scheduled = None
        self._read_monitor()
        socket = self._socket
        deadline = time.perf_counter() + _TURN_SECONDS
        while _is_readable(socket):
            try:
                self._on_message(socket.recv_multipart(_NO_WAIT))
            except BaseException:
                self._wake()
                raise
            if time.perf_counter() > deadline:
                self._wake()
                return
        self._has_old_messages = False
        if self._reconnect_pending:
            self._reconnect_pending = False
            self._on_reconnect()
        if self._must_redial:
            # ZeroMQ gives up for good on a peer that sent too large a message.
            self._must_redial = False
            with suppress(zmq.ZMQError):  # it may have forgotten the address too
                socket.disconnect(self._address)
            socket.connect(self._address)
            self._wake()

    def _read_monitor(self) -> None:
        while _is_readable(self._monitor):
            event = int.from_bytes(self._monitor.recv_multipart(_NO_WAIT)[0][:2], "little")
            if event == zmq.EVENT_ACCEPTED:
                self._links += 1
            elif event == zmq.EVENT_DISCONNECTED:
                self._note_disconnect()
            else:
                self._note_handshake()

    def _note_disconnect(self) -> None:
        self._links = max(0, self._links - 1)
        if self.connected and not self._links:
            self.connected = False
            self._has_old_messages = True
            self._must_redial = not self._binds

    def _note_handshake(self) -> None:
        self.connected = True
        self._must_redial = False
        self._handshakes += 1
        # Queued messages are delivered first, or they would pass for the new publisher's.
        if self._has_old_messages:
            self._reconnect_pending = True
        elif self._handshakes > 1:
            self._on_reconnect()


def _bind(socket: "zmq.Socket[bytes]", address: str) -> None:
    """Retry briefly, because a socket just closed frees its port on another thread."""
    for _ in range(_BIND_RETRIES):
        try:
            socket.bind(address)
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE:
                raise
            time.sleep(0.001)
        else:
            return
    socket.bind(address)


def _is_readable(socket: "zmq.Socket[bytes]") -> bool:
    return bool(int(socket.get(_EVENTS)) & _READABLE)
