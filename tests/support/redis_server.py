"""A real redis-server on loopback, which keeps nothing on disk."""

import signal
import subprocess
import time
from contextlib import contextmanager

import redis

from tests.support.router import PATIENCE_SECONDS, free_port
from tests.support.tools import need


class RedisServer:
    def __init__(self, folder, *flags, password=None):
        self._program, self._folder, self.port = need("redis-server"), folder, free_port()
        self._flags = [*flags, *(["--requirepass", password] if password else [])]
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=None)
        self.start()

    def start(self):
        self._process = subprocess.Popen(
            [
                self._program,
                "--bind",
                "127.0.0.1",
                "--port",
                str(self.port),
                "--save",
                "",
                *self._flags,
            ],
            cwd=self._folder,
            stdout=subprocess.DEVNULL,
        )
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                self.client.ping()
                return
            except redis.ConnectionError:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    raise
                time.sleep(0.02)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self.client.close()

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def everything(self):
        """Every key and value, as one string of bytes."""
        readers = {
            b"string": self.client.get,
            b"hash": lambda key: b"".join(self.client.hgetall(key).values()),
            b"list": lambda key: b"".join(self.client.lrange(key, 0, -1)),
            b"stream": lambda key: b"".join(
                v for _, e in self.client.xrange(key) for v in e.values()
            ),
        }
        keys = self.client.keys()
        return b"".join(
            key + (readers.get(self.client.type(key), bytes)(key) or b"") for key in keys
        )
