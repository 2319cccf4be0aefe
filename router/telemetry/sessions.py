"""Tells which recorded requests are turns of one session, with no id from the client."""

import itertools
import secrets
from collections import OrderedDict

from indexer import Prompt, Shape
from indexer.kernel import hashes_in

_SHAPE = Shape(64)
_TEMPLATE_TOKENS = 16  # A chat's prompt ends in a cue for the reply, which a next turn may lack.
_OPEN_SESSIONS = 100_000


class SessionFinder:
    """Owns the last prompt of each recent session. A prompt that extends one is its next turn."""

    def __init__(self) -> None:
        # Several runs of the router may append to one file.
        run = secrets.token_hex(4)
        self._names = (f"{run}-{number}" for number in itertools.count())
        self._by_last_key: OrderedDict[int, tuple[str, float]] = OrderedDict()

    def place(self, prompt: Prompt, arrived_at: float, ended_at: float) -> tuple[str, float]:
        """Return the request's session, and the seconds since that session's previous reply."""
        keys = hashes_in(prompt.keys(_SHAPE))
        known = next(filter(self._by_last_key.__contains__, reversed(keys)), None)
        # A request that did not wait for the previous reply is a sibling, and starts a session.
        if known is not None and self._by_last_key[known][1] <= arrived_at:
            session, replied_at = self._by_last_key.pop(known)
        else:
            session, replied_at = next(self._names), arrived_at
        depth = min(len(keys), (prompt.length - _TEMPLATE_TOKENS) // _SHAPE.block_size)
        if depth > 0:
            self._by_last_key[keys[depth - 1]] = (session, ended_at)
            if len(self._by_last_key) > _OPEN_SESSIONS:
                self._by_last_key.popitem(last=False)
        return session, arrived_at - replied_at
