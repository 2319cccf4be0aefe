"""What has been learnt about media, within a bound and apart for each tenant."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from router.engines.tokenize_routes import WorkerTokens
from router.prompts.media.parts import MediaMessage, MediaPart
from router.prompts.media.splices import Splice

_ENTRY_BYTES = 500  # Python spends about this much on an entry, or on a medium's id and place.
_TURN_MESSAGES = 2  # A reply, and what the client says to it.


class MediaCache:
    """Keeps at most `max_bytes`, and forgets first what has gone unused for longest."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self.size_bytes = 0

    def get(self, key: Hashable) -> Any:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: object, size_bytes: int = 0) -> None:
        self.discard(key)
        if (size_bytes := size_bytes + _ENTRY_BYTES) <= self._max_bytes:
            self._entries[key] = value, size_bytes
            self.size_bytes += size_bytes
        while self.size_bytes > self._max_bytes:
            self.discard(next(iter(self._entries)))

    def discard(self, key: Hashable) -> None:
        self.size_bytes -= self._entries.pop(key, (None, 0))[1]


class Passage(NamedTuple):
    """The splice for some consecutive messages with media, which were rendered together."""

    outlines: list[int]
    splice: Splice


class KnownMedia(NamedTuple):
    """One tenant's view of the cache, for one model and one way of processing media."""

    cache: MediaCache
    tenant: str
    setting: int

    def key(self, kind: str, *digests: int) -> Hashable:
        return self.tenant, self.setting, kind, *digests

    def image_key(self, part: MediaPart) -> Hashable:
        return self.key("image", part.digest, part.number)

    def image(self, part: MediaPart) -> WorkerTokens | None:
        image: WorkerTokens | None = self.cache.get(self.image_key(part))
        return image

    def note_image(self, part: MediaPart, image: WorkerTokens) -> None:
        self.cache.put(self.image_key(part), image, _size_of(image))

    def passage(self, first: MediaMessage) -> Passage | None:
        passage: Passage | None = self.cache.get(self.key("passage", first.outline))
        return passage

    def note_passage(self, passage: Passage) -> None:
        size = len(passage.splice.words) + _size_of(passage.splice.real)
        self.cache.put(self.key("passage", passage.outlines[0]), passage, size)

    def forget(self, messages: Iterable[MediaMessage]) -> None:
        for message in messages:
            self.cache.discard(self.key("passage", message.outline))
            for part in message.parts:
                self.cache.discard(self.image_key(part))

    def may_fetch(self, part: MediaPart, chat_length: int) -> bool:
        """Whether a URL has been served before, so that it cannot be for a single use.

        A reply shows that, and so does the same URL in a chat that has since gained a turn.
        """
        key = self.key("url", part.digest)
        if (first_length := self.cache.get(key)) is None:
            self.cache.put(key, first_length := chat_length)
        return bool(chat_length >= first_length + _TURN_MESSAGES)

    def note_served(self, parts: Sequence[MediaPart]) -> None:
        for part in parts:
            if part.is_remote:
                self.cache.put(self.key("url", part.digest), -_TURN_MESSAGES)


def _size_of(real: WorkerTokens) -> int:
    return len(real.tokens) + sum(_ENTRY_BYTES + len(item.id) for item in real.media)
