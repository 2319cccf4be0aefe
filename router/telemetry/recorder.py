"""`--record`: live traffic as a trace for `kvrouter simulate`, with no text or tokens in it."""

import asyncio
import os
import secrets
import time
from pathlib import Path

import msgspec

from indexer import Prompt, Shape
from indexer.kernel import HASH_BYTES, TOKEN_BYTES, xxh3
from router.errors import CannotStart
from router.telemetry.sessions import SessionFinder
from router.telemetry.trace import TRACE_BLOCK, TraceRequest

_MAX_UNWRITTEN_BYTES = 16 << 20
_SPARE_BITS = 11  # so that ids survive readers whose numbers are doubles


class Recorder:
    def __init__(self, path: Path) -> None:
        try:
            self._file = open(os.open(path, os.O_CREAT | os.O_APPEND | os.O_RDWR, 0o600), "a+b", 0)  # noqa: SIM115
            if self._file.seekable() and self._file.seek(0, os.SEEK_END):
                self._file.seek(-1, os.SEEK_END)
                if self._file.read(1) != b"\n":
                    self._file.write(b"\n")
        except OSError as error:
            raise CannotStart(f"--record {path} cannot be written: {error.strerror}.") from None
        # Ids are salted, so that a trace cannot confirm a guess at a prompt.
        self._salt = secrets.randbits(64)
        self._sessions = SessionFinder()
        self._unwritten = bytearray()
        self.dropped = 0
        self.error: str | None = None

    def note(self, prompt: Prompt, arrived_at: float, output_tokens: int) -> None:
        """Call when the reply has ended. `arrived_at` is in seconds since the epoch."""
        if not prompt.tokens or len(self._unwritten) > _MAX_UNWRITTEN_BYTES:
            self.dropped += 1
            return
        keys = prompt.keys(Shape(TRACE_BLOCK))
        names = [keys[at : at + HASH_BYTES] for at in range(0, len(keys), HASH_BYTES)]
        if tail := prompt.tokens[len(names) * TRACE_BLOCK * TOKEN_BYTES :]:
            names.append(keys[-HASH_BYTES:] + tail)
        ids = [xxh3(name, self._salt) >> _SPARE_BITS for name in names]
        session, pause = self._sessions.place(prompt, arrived_at, time.time())
        line = TraceRequest(
            round(1000 * arrived_at),
            prompt.length,
            output_tokens,
            ids,
            session,
            round(1000 * pause),
            estimated=not prompt.exact,
        )
        self._unwritten += msgspec.json.encode(line) + b"\n"

    async def flush(self) -> None:
        lines, self._unwritten = bytes(self._unwritten), bytearray()
        if lines:
            try:
                written = await asyncio.to_thread(self._file.write, lines)
                self.error = None
            except OSError as error:
                written, self.error = 0, error.strerror
            self._unwritten[:0] = lines[written:]

    async def close(self) -> None:
        await self.flush()
        self._file.close()
