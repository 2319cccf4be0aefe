"""What every source of workers offers."""

import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from router.fleet.spec import WorkerSpec

log = logging.getLogger(__name__)


class Found(NamedTuple):
    spec: WorkerSpec
    incarnation: str
    """Changes when the engine behind the name has lost its cache."""


Publish = Callable[[list[Found]], None]


class Discovery(Protocol):
    name: str
    error: str | None
    """What is wrong now, with the fix."""

    async def run(self, publish: Publish) -> None:
        """Runs until cancelled. Each call gives the whole list; none while the source is away."""


def report(source: Discovery, error: str | None) -> None:
    """Sets the source's error, and logs it once however long it lasts."""
    if error and error != source.error:
        log.warning("%s", error)
    elif source.error and not error:
        log.info("Discovery (%s) has no problem now", source.name)
    source.error = error
