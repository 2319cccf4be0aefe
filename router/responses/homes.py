"""Where each Responses API reply was made: only that worker can continue or fetch it."""

import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from msgspec import Struct

from router.core.errors import NotFound, quoted

MAX_RESPONSES = 100_000
_PATH_SAFE_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,199}")


class Home(Struct, array_like=True, frozen=True, gc=False):
    """One response's worker. This is also its stored form, to which fields may be appended."""

    response_id: str
    worker: str
    owner: str | None = None
    """The tenant that made it. None where that is not known, and then anyone may use it."""


async def _found_nowhere(response_id: str) -> str | None:
    return None


class ResponseHomes:
    """Owns the table of the latest responses' homes, and who may reach each."""

    def __init__(self, search: Callable[[str], Awaitable[str | None]] = _found_nowhere) -> None:
        """`search` asks the workers which of them has a response that the table lacks."""
        self._search = search
        self._homes: OrderedDict[str, Home] = OrderedDict()
        self.unknown = 0
        self.listeners: list[Callable[[Home], None]] = []
        """Told of each home that this router makes."""
        self.savers: list[Callable[[Home], None]] = []
        """Told of each home that this router must store."""

    def note(self, response_id: str, worker: str, owner: str | None = None) -> None:
        home = Home(response_id, worker, owner)
        self.learn(home)
        for listener in (*self.listeners, *self.savers):
            listener(home)

    def hear(self, home: Home) -> None:
        """Another replica made this home. A release that names no owner stores none either."""
        self.learn(home)
        for saver in self.savers if home.owner is None else ():
            saver(home)

    def learn(self, home: Home) -> None:
        known = self._homes.get(home.response_id)
        if known is None or home.owner is not None or known.worker != home.worker:
            self._homes[home.response_id] = home
        if len(self._homes) > MAX_RESPONSES:
            self._homes.popitem(last=False)

    async def worker_of(self, response_id: str, owner: str | None = None) -> str | None:
        """None if no worker has it. Another owner's response is refused as if it did not exist."""
        is_missing = response_id not in self._homes and is_path_safe(response_id)
        if is_missing and (worker := await self._search(response_id)):
            self.learn(Home(response_id, worker))
        home = self._homes.get(response_id)
        if home is None:
            self.unknown += 1
            return None
        if home.owner is not None and owner is not None and home.owner != owner:
            raise no_such_response(response_id)
        return home.worker


def is_path_safe(response_id: str) -> bool:
    """An id becomes part of a worker's URL, where it must not lead to any other route."""
    return _PATH_SAFE_ID.fullmatch(response_id) is not None


def no_such_response(response_id: str) -> NotFound:
    return NotFound("response_not_found", f"No worker has the response {quoted(response_id)}.")
