"""What every source of workers offers."""

import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from router.fleet.spec import WorkerSpec

log = logging.getLogger(__name__)


class Found(NamedTuple):
    """A worker that a source of discovery lists."""

    spec: WorkerSpec
    incarnation: str
    """A value that changes whenever the worker's engine has lost its cache."""
    is_unready: bool = False
    """Whether it drains only because its Pod fails its readiness probe."""
    is_follower: bool = False
    """Whether it is a further node of a multi-node engine, and so may have no server."""


Publish = Callable[[list[Found]], None]


class Discovery(Protocol):
    name: str
    error: str | None
    """What is wrong now, with the fix."""

    async def run(self, publish: Publish) -> None:
        """Publishes the whole list at each change, until cancelled. An outage is no change."""


def report(source: Discovery, error: str | None) -> None:
    """Sets the source's error, and logs it once however long it lasts."""
    if error and error != source.error:
        log.warning("%s", error)
    elif source.error and not error:
        log.info("Discovery (%s) has no problem now", source.name)
    source.error = error
