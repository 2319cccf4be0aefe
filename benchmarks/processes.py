"""Starts a server, loads it with wrk, and reads what that cost it from /proc."""

import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SCRIPT = """
local requests, sent = {}, 0
function init()
  for line in io.lines("%s") do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, line)
  end
end
function request() sent = sent + 1 return requests[sent %% #requests + 1] end
function done(summary, latency)
  print("RESULT", summary.requests, latency:percentile(50), latency:percentile(99))
end
"""


class Load(NamedTuple):
    cpu_us: float
    per_second: float
    p50_ms: float
    p99_ms: float


def wait_until(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except OSError:
            pass
        time.sleep(0.05)
    raise SystemExit(f"Gave up waiting for {what}.")


class Server:
    def __init__(self, process, port, folder):
        self._process, self.url, self._folder = process, f"http://127.0.0.1:{port}", Path(folder)

    def call(self, path, body=None):
        data = None if body is None else msgspec.json.encode(body)
        request = urllib.request.Request(
            self.url + path, data, {"content-type": "application/json"}
        )
        with _DIRECT.open(request, timeout=30) as reply:
            content = reply.read()
        return json.loads(content) if content.startswith((b"{", b"[")) else content.decode()

    def _stat(self):
        """Every contender is one process, and its threads are counted with it."""
        return Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()

    @property
    def cpu_seconds(self):
        return sum(map(int, self._stat()[11:13])) / os.sysconf("SC_CLK_TCK")

    @property
    def rss_bytes(self):
        return int(self._stat()[21]) * os.sysconf("SC_PAGE_SIZE")

    def load(self, path, bodies, seconds=3, connections=16):
        (self._folder / "bodies").write_bytes(msgspec.json.Encoder().encode_lines(bodies))
        (script := self._folder / "load.lua").write_text(_SCRIPT % (self._folder / "bodies"))
        before = self.cpu_seconds
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s"]
        report = subprocess.check_output([*command, "-s", script, self.url + path], text=True)
        if re.search("Non-2xx|Socket errors", report):
            raise SystemExit(f"Requests failed, so there is no figure:\n{report}")
        served, p50, p99 = map(int, report.rpartition("RESULT")[2].split())
        return Load(
            1e6 * (self.cpu_seconds - before) / served, served / seconds, p50 / 1e3, p99 / 1e3
        )


@contextmanager
def serving(command, port, **variables):
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            cwd=folder,
            env=os.environ | variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            server = Server(process, port, folder)
            wait_until(lambda: server.call("/health") is not None, " ".join(map(str, command[:3])))
            yield server
        finally:
            process.kill()
            process.wait()
