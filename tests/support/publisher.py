"""An engine's event publisher and replay socket, on real ZeroMQ, with faults to order.

One thread owns the sockets. Every method returns at once, or after a few milliseconds, so sync and
async tests can both call them; only `wait_for_subscriber` blocks.
"""

import contextlib
import queue
import socket
import threading
import time
from collections import deque
from concurrent.futures import Future

import zmq

from tests.support.events import batch

_END = b"\xff" * 8
_ANY_PORT = "tcp://127.0.0.1:*"
_PATIENCE_SECONDS = 10


class Publisher:
    """Binds a free loopback port, or with `connect_to` dials a subscriber that has bound.

    Attributes that a test may set at any time:
      replay_topic   whether replies carry a topic frame (vLLM 0.32) or not (0.24)
      replay_delay   seconds between two replies
      stall_after    replays fall silent after so many batches; None lets them finish
      replay_skips   numbers that the next replay to reach them leaves out, once each
    """

    def __init__(
        self, *, connect_to=None, replay=True, replay_topic=True, buffer=10_000, rank=0, topic=b""
    ):
        self.rank, self.topic = rank, topic
        self.replay_topic, self.replay_delay = replay_topic, 0.0
        self.stall_after, self.replay_skips = None, set()
        self.replay_requests = []
        self.next_seq = 0
        self.subscribed = threading.Event()
        self.endpoint = connect_to or _ANY_PORT
        self.replay_endpoint = _ANY_PORT if replay else None
        self._connects = connect_to is not None
        self._buffer, self._replies = deque(maxlen=buffer), deque()
        self._context = self._events = self._replay = None
        self._calls = queue.SimpleQueue()
        self._bell, self._ear = socket.socketpair()
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def last_seq(self):
        return self.next_seq - 1 if self.next_seq else None

    def publish(self, *events, drop=False):
        """Number and send a batch; return its number. A dropped one reaches only the buffer."""
        return self.publish_payload(
            batch(*events, rank=self.rank, timestamp=time.time()), drop=drop
        )

    def publish_payload(self, payload, seq=None, *, drop=False):
        return self._call(self._publish, payload, seq, drop)

    def send_late(self, seq):
        """Put a dropped batch on the live socket after all."""
        self._call(lambda: self._send(seq, dict(self._buffer)[seq]))

    def send_frames(self, frames):
        self._call(lambda: self._events.send_multipart(frames))

    def forget(self, before=None):
        """Empty the replay buffer up to a number, so that replays silently start late."""
        self._call(self._forget, self.next_seq if before is None else before)

    def stop(self):
        """Close the sockets. What is published meanwhile reaches only the buffer."""
        self._call(self._close_sockets)

    def start(self):
        """Open the sockets, at the same addresses as before."""
        self._call(self._open_sockets)

    def restart(self, *, start=True):
        """Become a new process: numbers begin at 0, the buffer is empty, nothing is announced."""
        self.stop()
        self.forget()
        self.next_seq = 0
        if start:
            self.start()

    def wait_for_subscriber(self):
        """In an async test, poll `subscribed.is_set` instead."""
        assert self.subscribed.wait(_PATIENCE_SECONDS), f"nobody subscribed to {self.endpoint}"

    def close(self):
        if not self._closed:
            self.stop()
            self._call(setattr, self, "_closed", True)
            self._thread.join()
            self._bell.close()
            self._ear.close()

    def _call(self, function, *args):
        result = Future()
        self._calls.put((result, function, args))
        self._bell.send(b"!")
        return result.result(_PATIENCE_SECONDS)

    def _run(self):
        while not self._closed:
            sockets = filter(None, (self._ear.fileno(), self._events, self._replay))
            wait = max(0, self._replies[0][0] - time.monotonic()) if self._replies else None
            ready, _, _ = zmq.select(list(sockets), [], [], wait)
            if self._events in ready:
                self._note_subscription(self._events.recv())
            if self._replay in ready:
                self._queue_replay(self._replay.recv_multipart())
            while self._replies and self._replies[0][0] <= time.monotonic():
                self._replay.send_multipart(self._replies.popleft()[1])
            if self._ear.fileno() in ready:
                self._ear.recv(1)
                self._answer(*self._calls.get())

    def _answer(self, result, function, args):
        try:
            result.set_result(function(*args))
        except (zmq.ZMQError, LookupError, AttributeError) as error:
            result.set_exception(error)

    def _note_subscription(self, message):
        if message[:1] == b"\x01":
            self.subscribed.set()
        elif message[:1] == b"\x00":
            self.subscribed.clear()

    def _publish(self, payload, seq, drop):
        seq = self.next_seq if seq is None else seq
        self.next_seq = seq + 1
        self._buffer.append((seq, payload))
        if not drop:
            self._send(seq, payload)
        return seq

    def _send(self, seq, payload):
        if self._events:
            self._events.send_multipart([self.topic, seq.to_bytes(8, "big"), payload])

    def _forget(self, before):
        while self._buffer and self._buffer[0][0] < before:
            self._buffer.popleft()

    def _queue_replay(self, request):
        client, start = request[0], int.from_bytes(request[-1], "big")
        found = [(seq, payload) for seq, payload in self._buffer if seq >= start]
        skips = self.replay_skips & {seq for seq, _ in found}
        self.replay_skips -= skips
        replies = [(seq.to_bytes(8, "big"), payload) for seq, payload in found if seq not in skips]
        replies = [*replies, (_END, b"")][: self.stall_after]
        head = [client, b"", self.topic] if self.replay_topic else [client, b""]
        for number, reply in enumerate(replies, 1):
            self._replies.append((time.monotonic() + number * self.replay_delay, [*head, *reply]))
        self.replay_requests.append(start)

    def _open_sockets(self):
        self._context = zmq.Context()
        self._events = self._socket(zmq.XPUB)
        self._events.xpub_verbose = True
        if self._connects:
            self._events.connect(self.endpoint)
        else:
            self.endpoint = _bind(self._events, self.endpoint)
        if self.replay_endpoint:
            self._replay = self._socket(zmq.ROUTER)
            self.replay_endpoint = _bind(self._replay, self.replay_endpoint)

    def _socket(self, kind):
        opened = self._context.socket(kind)
        opened.linger, opened.sndhwm = 0, 0
        return opened

    def _close_sockets(self):
        if self._context:
            self._context.destroy(0)  # unlike closing a socket, this waits until the port is free
        self._context = self._events = self._replay = None
        self._replies.clear()
        self.subscribed.clear()


def _bind(opened, endpoint):
    """A port just given up may be in brief use as some connection's source port."""
    deadline = time.monotonic() + _PATIENCE_SECONDS / 2
    while time.monotonic() < deadline:
        with contextlib.suppress(zmq.ZMQError):
            opened.bind(endpoint)
            break
        time.sleep(0.02)
    else:
        opened.bind(endpoint)
    return opened.last_endpoint.decode()
