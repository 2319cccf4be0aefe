"""An engine's release, and those of its flags that would undo a `cache_salt`."""

import re
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from router.engines.client import CallFailed, WorkerClient

T = TypeVar("T")
_NUMBERS = re.compile(r"v?(\d{1,6})\.(\d{1,6})(?:\.(\d{1,6}))?")


@dataclass(frozen=True, slots=True)
class EngineBuild:
    """What an engine says of its release and its flags."""

    version: str | None = None
    unsalted_tier: str | None = None
    """An offload tier that looks prompts up by their tokens alone."""

    def is_at_least(self, release: str) -> bool:
        return _numbers_of(self.version or "") >= _numbers_of(release)

    def is_before(self, release: str) -> bool:
        """False for an unknown release, and for a build from source, which calls itself 0.1."""
        return (0, 2) <= _numbers_of(self.version or "") < _numbers_of(release)


def _numbers_of(version: str) -> tuple[int, ...]:
    found = _NUMBERS.match(version)
    return tuple(map(int, found.groups("0"))) if found else ()


async def unknown_build(client: WorkerClient, seconds: float) -> EngineBuild:
    return EngineBuild()


async def if_offered(asking: Awaitable[T], default: T) -> T:
    """Raises `CallFailed` only if asking again may help."""
    try:
        return await asking
    except CallFailed as error:
        if error.is_passing:
            raise
        return default
