"""Where each Responses API reply was made: only that worker can continue or fetch it."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from msgspec import Struct

from router.errors import NotFound, quoted
from router.requests.tenants.directory import TenantDirectory
from router.scheduling.tenant import DEFAULT_TENANT

MAX_RESPONSES = 100_000
_HEARING_PAUSES = (0.02, 0.08, 0.4)  # Another replica's word of a new response may be on its way.
_PATH_SAFE_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,199}")


class Home(Struct, array_like=True, frozen=True, gc=False):
    """One response's worker. This is also its stored form, to which fields may be appended."""

    response_id: str
    worker: str
    owner: str | None = None
    """The tenant that made it. None if it was made without tenants, and so is `default`'s."""

    def belongs_to(self, tenant_name: str) -> bool:
        return (self.owner or DEFAULT_TENANT.name) == tenant_name


async def _found_nowhere(response_id: str) -> str | None:
    return None


class ResponseHomes:
    """Owns the table of the latest responses' homes, and who may reach each."""

    def __init__(
        self,
        search: Callable[[str], Awaitable[str | None]] = _found_nowhere,
        tenants: TenantDirectory | None = None,
    ) -> None:
        """`search` asks the workers which of them has a response that the table lacks."""
        self._search = search
        self._tenants = tenants or TenantDirectory()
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

    async def worker_of(self, response_id: str, owner: str = DEFAULT_TENANT.name) -> str | None:
        """None if no worker has it. Another owner's response is refused as if it did not exist."""
        if self._tenants.is_shared:
            return await self._worker_of_own(response_id, owner)
        is_missing = response_id not in self._homes and is_path_safe(response_id)
        if is_missing and (worker := await self._search(response_id)):
            self.learn(Home(response_id, worker))
        home = self._homes.get(response_id)
        if home is None:
            self.unknown += 1
            return None
        if not home.belongs_to(owner):
            raise no_such_response(response_id)
        return home.worker

    async def _worker_of_own(self, response_id: str, owner: str) -> str:
        """The workers are not searched, because they cannot say whose a response is."""
        for pause in (*_HEARING_PAUSES, 0):
            home = self._homes.get(response_id)
            if home and home.belongs_to(owner):
                return home.worker
            await asyncio.sleep(pause)
        self.unknown += response_id not in self._homes
        raise no_such_response(response_id)


def is_path_safe(response_id: str) -> bool:
    """An id becomes part of a worker's URL, where it must not lead to any other route."""
    return _PATH_SAFE_ID.fullmatch(response_id) is not None


def no_such_response(response_id: str) -> NotFound:
    return NotFound("response_not_found", f"No worker has the response {quoted(response_id)}.")
