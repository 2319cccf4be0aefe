"""Loads and runs local tokenizers without stalling the event loop."""

import asyncio
import logging
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from router.core.tasks import in_daemon_thread
from router.prompts.text import Text

if TYPE_CHECKING:
    from router.prompts.local import LocalTokenizer

log = logging.getLogger(__name__)
_MAX_TOKENIZERS = 64
_RETRY_SECONDS = 300.0
_INLINE_SECONDS = 0.003
_INLINE_BYTES = 128 << 10
_OVERHEAD_BYTES = 2048  # what an empty request costs, in bytes of text
_MAX_QUEUED = 64


class TokenizerSlot:
    """One tokenizer: loading, loaded, or failed."""

    def __init__(self, name: str, library: "Library") -> None:
        self.name, self._library = name, library
        self.tokenizer: LocalTokenizer | None = None
        self.error: str | None = None
        self.started_at = time.monotonic()
        self.loading = asyncio.create_task(self._load())
        self._seconds_per_byte: float | None = None

    async def encode(self, text: Text, seconds: float) -> bytes | None:
        """None if it cannot be done, or not in time."""
        if self.tokenizer is None or not self.tokenizer.can_encode(text):
            return None
        rate, size = self._seconds_per_byte, text.size_bytes + _OVERHEAD_BYTES
        # A thread costs more than most prompts do, so it is kept for those that could stall.
        if rate is not None and size < _INLINE_BYTES and rate * size < _INLINE_SECONDS:
            return self._encode(self.tokenizer, text)
        library = self._library
        if not library.places:
            return None
        library.places -= 1
        try:
            async with asyncio.timeout(seconds):
                job = library.threads.submit(self._encode, self.tokenizer, text)
                return await asyncio.wrap_future(job)
        except TimeoutError:
            return None
        finally:
            library.places += 1

    def _encode(self, tokenizer: "LocalTokenizer", text: Text) -> bytes | None:
        started = time.thread_time()
        try:
            tokens = tokenizer.encode(text)
        except Exception:  # noqa: BLE001  (a template can raise anything at a malformed chat)
            return None
        rate = (time.thread_time() - started) / (text.size_bytes + _OVERHEAD_BYTES)
        self._seconds_per_byte = 0.5 * (rate + (self._seconds_per_byte or rate))
        return tokens

    async def _load(self) -> None:
        def load() -> "LocalTokenizer":
            from router.prompts.local import LocalTokenizer

            return LocalTokenizer(self.name)

        try:
            self.tokenizer = await in_daemon_thread(load)
        except Exception as error:  # noqa: BLE001  (files, the hub and Jinja each have their own)
            self.error = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            log.warning("Cannot load the tokenizer %s: %s", self.name, self.error)


class Library:
    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(2, "tokenize")
        self.places = _MAX_QUEUED
        self._slots: dict[str, TokenizerSlot] = {}

    def slot(self, name: str) -> TokenizerSlot:
        slot = self._slots.get(name)
        if slot is None or (slot.error and time.monotonic() - slot.started_at > _RETRY_SECONDS):
            if slot is None and len(self._slots) >= _MAX_TOKENIZERS:
                del self._slots[next(iter(self._slots))]
            slot = self._slots[name] = TokenizerSlot(name, self)
        return slot

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for slot in self._slots.values():
            slot.loading.cancel()


def could_be_tokenizer(name: str) -> bool:
    """A served alias such as `default` is not worth a trip to the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) or os.path.isdir(name)
