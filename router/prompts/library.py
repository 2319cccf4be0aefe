"""Loads and runs local tokenizers without stalling the event loop."""

import asyncio
import logging
import math
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from router.engines.rendering.common import Rendered
from router.engines.rendering.rules import RenderingRules
from router.engines.text import PromptText, TooMuchNewText
from router.machine import memory_bytes
from router.prompts.segment_cache import SegmentCache
from router.tasks import in_daemon_thread

if TYPE_CHECKING:
    from router.prompts.local import LocalTokenizer

log = logging.getLogger(__name__)
_MAX_TOKENIZERS = 64
_FIRST_RETRY_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 60.0
_INLINE_SECONDS = 0.005
_INLINE_NEW_BYTES = 32 << 10
_INLINE_BYTES = 1 << 20
_MAX_QUEUED = 64
# Tokenizing takes up to 60 times a text's size in memory, and cannot be interrupted.
_MAX_TEXT_BYTES = min(4 << 20, memory_bytes() // 1000)
_SizeClass = tuple[int, int]


def _size_class(text: PromptText) -> _SizeClass:
    """Rendering takes time by the byte and by the message. Each doubling of either is a class."""
    messages = text.chat.get("messages")
    count = len(messages) if isinstance(messages, list) else 0
    return (text.size_bytes >> 11).bit_length(), count.bit_length()


class TokenizerSlot:
    """One tokenizer, which is loaded again until all of its files have been read."""

    def __init__(self, name: str, library: "TokenizerLibrary") -> None:
        self.name = name
        self._library = library
        self.tokenizer: LocalTokenizer | None = None
        self.error: str | None = None
        self.started_at = time.monotonic()
        self._seconds_by_size: dict[_SizeClass, float] = {}
        """What recent texts took to render."""
        self._retry_at: float | None = None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.loading = asyncio.create_task(self._load())
        """The first attempt. No request waits for a later one."""
        self._attempt = self.loading

    def retry_if_due(self, now: float) -> None:
        if self._retry_at is not None and now >= self._retry_at:
            self._retry_at = None
            self._attempt = asyncio.create_task(self._load())

    def close(self) -> None:
        self._attempt.cancel()

    async def encode(self, text: PromptText, rules: RenderingRules, seconds: float) -> bytes | None:
        """None if it cannot be done, or not in time."""
        tokenizer = self.tokenizer
        if tokenizer is None or text.size_bytes > _MAX_TEXT_BYTES or not tokenizer.can_encode(text):
            return None
        size = _size_class(text)
        usual_seconds = self._seconds_by_size.get(size, math.inf)
        rendered = None
        try:
            # A thread costs more than most prompts do, so it is kept for those that could stall.
            if usual_seconds < _INLINE_SECONDS and text.size_bytes < _INLINE_BYTES:
                started = time.perf_counter()
                rendered = tokenizer.render(text, rules)
                self._note_rendering(size, time.perf_counter() - started)
                return tokenizer.encode(text, rules, rendered, _INLINE_NEW_BYTES)
        except TooMuchNewText:
            pass
        except Exception:  # noqa: BLE001  (a template can raise anything at a malformed chat)
            return None
        job = partial(self._encode_in_thread, tokenizer, text, rules, rendered, size)
        return await self._library.in_thread(job, seconds)

    def _encode_in_thread(
        self,
        tokenizer: "LocalTokenizer",
        text: PromptText,
        rules: RenderingRules,
        rendered: Rendered | None,
        size: _SizeClass,
    ) -> bytes | None:
        try:
            if rendered is None:
                started = time.thread_time()
                rendered = tokenizer.render(text, rules)
                self._note_rendering(size, time.thread_time() - started)
            if sum(map(len, rendered.pieces)) > _MAX_TEXT_BYTES:  # A text may outgrow its body.
                return None
            return tokenizer.encode(text, rules, rendered)
        except Exception:  # noqa: BLE001  (a template can raise anything at a malformed chat)
            return None

    def _note_rendering(self, size: _SizeClass, seconds: float) -> None:
        self._seconds_by_size[size] = 0.5 * (seconds + self._seconds_by_size.get(size, seconds))

    async def _load(self) -> None:
        try:
            self.tokenizer = await in_daemon_thread(self._read_files) or self.tokenizer
        except Exception as error:  # noqa: BLE001  (files, the hub and Jinja each have their own)
            self._failed((str(error).strip() or type(error).__name__).splitlines()[0][:200])
            return
        assert self.tokenizer is not None
        if not self.tokenizer.unreachable:
            self.error = None
        elif self.tokenizer.renderers:  # it has a template, so it serves while the rest is fetched
            self.error = None
            self._plan_retry()
        else:
            self._failed("the model hub cannot be reached for its chat template")

    def _read_files(self) -> "LocalTokenizer | None":
        """None if the hub still withholds the same files, so that loading again is no use."""
        from router.prompts.files import ModelFiles
        from router.prompts.local import LocalTokenizer

        if self.tokenizer:
            files = ModelFiles(self.name)
            for file in self.tokenizer.unreachable:
                files.find(file)
            if files.unreachable == self.tokenizer.unreachable:
                return None
        return LocalTokenizer(self.name, self._library.cache)

    def _failed(self, error: str) -> None:
        if error != self.error:
            log.warning("Cannot load the tokenizer %s: %s", self.name, error)
        self.error = error
        self._plan_retry()

    def _plan_retry(self) -> None:
        self._retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)


class TokenizerLibrary:
    """Owns the local tokenizers, and the threads and the token cache that they share."""

    def __init__(self, cache_bytes: int) -> None:
        self._threads = ThreadPoolExecutor(2, "tokenize")
        self.cache = SegmentCache(cache_bytes)
        self._queued = 0
        self._slots: dict[str, TokenizerSlot] = {}

    def slot(self, name: str) -> TokenizerSlot:
        slot = self._slots.get(name)
        if slot is None:
            if len(self._slots) >= _MAX_TOKENIZERS:
                del self._slots[next(iter(self._slots))]
            slot = self._slots[name] = TokenizerSlot(name, self)
        return slot

    async def in_thread(self, job: Callable[[], bytes | None], seconds: float) -> bytes | None:
        """None if too many jobs are waiting, or this one does not end in time."""
        if self._queued >= _MAX_QUEUED:
            return None
        self._queued += 1
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(self._threads.submit(job))
        except TimeoutError:
            return None
        finally:
            self._queued -= 1

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for slot in self._slots.values():
            slot.close()


def could_be_tokenizer(name: str) -> bool:
    """A served alias such as `default` is not worth a trip to the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) or os.path.isdir(name)
