"""The tokens of recently seen stretches of text, by a hash of the text."""

import threading
from typing import Any

_ENTRY_BYTES = 160  # what Python spends on one entry, besides its tokens


class SegmentCache:
    """Keeps at most `max_bytes` of tokens, and forgets those unused for longest.

    It has two generations, so that a hit costs one look-up. When the young one is full, it
    replaces the old one. Tokenizing threads share it.
    """

    def __init__(self, max_bytes: int) -> None:
        self._generation_bytes = max_bytes // 2
        self._young: dict[int, bytes] = {}
        self._old: dict[int, bytes] = {}
        self._young_bytes = self._old_bytes = 0
        self._lock = threading.Lock()

    @property
    def size_bytes(self) -> int:
        return self._young_bytes + self._old_bytes

    def get_all(self, keys: list[int]) -> tuple[list[bytes], list[int]]:
        """Return each key's tokens, and the places of those keys that it lacks."""
        found: list[Any] = list(map(self._young.get, keys))
        missing = []
        for at in [at for at, tokens in enumerate(found) if tokens is None]:
            found[at] = tokens = self._old.get(keys[at])
            if tokens is None:
                missing.append(at)
            else:
                self.put(keys[at], tokens)
        return found, missing

    def put(self, key: int, tokens: bytes) -> None:
        size = len(tokens) + _ENTRY_BYTES
        with self._lock:
            if size > self._generation_bytes or key in self._young:
                return
            if self._young_bytes + size > self._generation_bytes:
                self._old, self._old_bytes = self._young, self._young_bytes
                self._young, self._young_bytes = {}, 0
            self._young[key] = tokens
            self._young_bytes += size
