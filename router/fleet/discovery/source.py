"""What every source of workers offers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from router.fleet.spec import WorkerSpec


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
