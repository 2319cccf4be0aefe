"""`--state-dir`: records and snapshots as files, each replaced whole or not at all."""

import asyncio
import fcntl
import hashlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from indexer import DECODE_ERRORS
from router.errors import CannotStart
from router.state.records import Record, StoreDown, decode_record

T = TypeVar("T")
log = logging.getLogger(__name__)
_READ_BYTES = 1 << 20


class Folder:
    """Owns the state folder's files, and the lock that keeps a second router out."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.error: str | None = None
        self.set_aside_notes: list[str] = []
        self._records = path / "records"
        self._snapshots = path / "snapshots"
        self._has_loaded = False
        try:
            for folder in (path, self._records, self._snapshots):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = os.open(path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise CannotStart(
                f"Another router is using {path}. Give each its own --state-dir; "
                "replicas share state through --redis-url."
            ) from None
        except OSError as error:
            raise CannotStart(f"--state-dir {path} cannot be used: {error.strerror}.") from None
        for unfinished in [*self._records.glob("*.part"), *self._snapshots.glob("*.part")]:
            unfinished.unlink()

    def close(self) -> None:
        os.close(self._lock)

    async def changes(self) -> list[Record] | None:
        if self._has_loaded:
            return None
        records = await self._run(self._load_records)
        self._has_loaded = True
        return records

    async def put(self, record: Record, replaces: int) -> bool:
        await self._run(lambda: _replace(self._file_of(record), [msgspec.json.encode(record)]))
        self.error = None
        return True

    async def drop(self, record: Record) -> None:
        await self._run(lambda: self._file_of(record).unlink(missing_ok=True))

    async def may_write_snapshots(self) -> bool:
        return True

    async def snapshot_names(self) -> set[str]:
        return await self._run(lambda: {file.stem for file in self._snapshots.glob("*.snapshot")})

    async def read_snapshot(self, name: str) -> AsyncIterator[bytes]:
        with await self._run(lambda: self._snapshot(name).open("rb")) as file:
            while chunk := await self._run(lambda: file.read(_READ_BYTES)):
                yield chunk

    async def write_snapshot(self, name: str, chunks: Iterable[bytes]) -> int:
        size = await self._run(lambda: _replace(self._snapshot(name), chunks))
        self.error = None
        return size

    async def set_snapshot_aside(self, name: str) -> str:
        return str(await self._run(lambda: _set_aside(self._snapshot(name))))

    async def delete_snapshot(self, name: str) -> None:
        await self._run(lambda: self._snapshot(name).unlink(missing_ok=True))

    def _snapshot(self, name: str) -> Path:
        return self._snapshots / f"{name}.snapshot"

    def _file_of(self, record: Record) -> Path:
        return self._records / f"{hashlib.sha256(record.key.encode()).hexdigest()[:32]}.json"

    def _load_records(self) -> list[Record]:
        records = []
        for file in self._records.glob("*.json"):
            try:
                records.append(decode_record(file.read_bytes()))
            except (ValueError, *DECODE_ERRORS) as error:
                note = f"A registration cannot be read ({error}). It is kept as {_set_aside(file)}."
                self.set_aside_notes.append(note)
                log.error("%s", note)
        return records

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(work)
        except OSError as error:
            self.error = f"{self.name}: {error.strerror}"
            raise StoreDown(self.error) from None


def _set_aside(file: Path) -> Path:
    return file.rename(file.with_name(f"{file.name}.{time.time_ns()}.bad"))


def _replace(file: Path, chunks: Iterable[bytes]) -> int:
    # Each write has a file of its own, because a cancelled write runs on in its thread.
    part = file.with_name(f"{file.name}.{time.time_ns()}.part")
    try:
        with open(os.open(part, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as out:
            size = sum(map(out.write, chunks))
            out.flush()
            os.fsync(out.fileno())
        part.replace(file)
    finally:
        part.unlink(missing_ok=True)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
    return size
