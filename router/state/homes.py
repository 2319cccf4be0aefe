"""Stores responses' homes, so that a restarted router or a later replica knows them."""

import asyncio
import logging
import os
from collections import deque
from pathlib import Path
from typing import Protocol

import msgspec

from indexer import DECODE_ERRORS
from router.requests.responses.homes import MAX_RESPONSES, Home, ResponseHomes
from router.state.records import StoreDown

log = logging.getLogger(__name__)
SAVE_SECONDS = 0.1
_LINES_AT_ONCE = 2000
_homes = msgspec.json.Decoder(Home)


class HomeLog(Protocol):
    """At least the latest `MAX_RESPONSES` homes, each as a JSON array. Calls raise `StoreDown`."""

    async def read(self) -> list[bytes]: ...
    async def append(self, lines: list[bytes]) -> None: ...


class HomeKeeper:
    """Owns the copying of homes between the table and one log, off the path of any request."""

    def __init__(self, homes: ResponseHomes, home_log: HomeLog) -> None:
        self._homes = homes
        self._log = home_log
        self._unsaved: deque[Home] = deque(maxlen=MAX_RESPONSES)
        self.has_tried = False
        self._is_restored = False
        self._is_failing = False
        homes.savers.append(self._unsaved.append)

    async def sync(self) -> None:
        """Read the log if that is still to do, and write what is new. A failure is tried again."""
        try:
            if not self._is_restored:
                await self._restore()
            while self._unsaved:
                await self._save_some()
        except StoreDown as error:
            if not self._is_failing:
                log.warning("Responses' homes are only in memory for now: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False
        self.has_tried = True

    async def _save_some(self) -> None:
        batch = [self._unsaved.popleft() for _ in range(min(len(self._unsaved), _LINES_AT_ONCE))]
        try:
            await self._log.append(list(map(msgspec.json.encode, batch)))
        except BaseException:
            self._unsaved.extendleft(reversed(batch))
            raise

    async def _restore(self) -> None:
        lines, unreadable = (await self._log.read())[-MAX_RESPONSES:], 0
        for number, line in enumerate(lines, 1):
            try:
                self._homes.learn(_homes.decode(line))
            except DECODE_ERRORS:
                unreadable += 1
            if number % _LINES_AT_ONCE == 0:
                await asyncio.sleep(0)
        if unreadable:
            log.warning("%d stored homes cannot be read, and will be searched for", unreadable)
        self._is_restored = True


class HomeFile:
    """The log in the state folder: a file of lines, and the full one that came before it."""

    def __init__(self, folder: Path) -> None:
        self._current = folder / "responses.jsonl"
        self._earlier = folder / "responses.earlier.jsonl"
        self._lines = 0

    async def read(self) -> list[bytes]:
        try:
            earlier = await asyncio.to_thread(_lines_of, self._earlier)
            current = await asyncio.to_thread(_lines_of, self._current)
        except OSError as error:
            raise StoreDown(f"{self._current}: {error.strerror}") from None
        self._lines = len(current)
        return earlier + current

    async def append(self, lines: list[bytes]) -> None:
        try:
            await asyncio.to_thread(self._write, lines)
        except OSError as error:
            raise StoreDown(f"{self._current}: {error.strerror}") from None

    def _write(self, lines: list[bytes]) -> None:
        if self._lines >= MAX_RESPONSES:
            self._lines = 0
            self._current.replace(self._earlier)
        with open(os.open(self._current, os.O_CREAT | os.O_APPEND | os.O_WRONLY, 0o600), "ab") as f:
            # Each line begins with its line break, so a write that was cut spoils no later one.
            f.write(b"".join(b"\n" + line for line in lines))
        self._lines += len(lines)


def _lines_of(file: Path) -> list[bytes]:
    return list(filter(None, file.read_bytes().splitlines())) if file.exists() else []
