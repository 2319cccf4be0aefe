"""What the router keeps about a worker that can serve and pull KV."""

import math
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from router.fleet.load.backlog import Work
from router.fleet.load.sessions import RecentSessions

if TYPE_CHECKING:
    from router.fleet.worker import Target


class Pull(Struct, eq=False):
    """One request's fetch of a prefix from another rank's CPU tier."""

    source: "Target"
    puller: "Target"
    start: int
    """The puller has the tokens up to here, and fetches those from here to `end`."""
    end: int
    seconds: float
    """The time that it should spend on the network."""
    cached_tokens: int
    """What the reply will report, which can be a block more than `end`."""
    last_key: bytes = b""
    """This and the fields below are set as its request is sent."""
    sent_at: float = 0.0
    work: Work | None = None
    """None after a plain question, whose caller may never send the request."""
    prefilled_mark: float = 0.0
    """The puller's total prefill seconds when the request was sent."""
    was_queued: bool = False
    """Whether it may have waited in the puller's queue, so that its time gives no price."""
    stuck_seconds: float = 0.0
    """How long its request has been seen to wait for the source alone."""
    has_failed: bool = False

    @property
    def tokens(self) -> int:
        return self.end - self.start


class Avoidance(NamedTuple):
    """How long a worker pulls nothing from one source, after a pull that failed."""

    until: float
    seconds: float
    cause: str


class Peering:
    """Owns one worker's pulls in both directions, and the sessions that it has lately served."""

    def __init__(self) -> None:
        self.serving: dict[tuple[Target, bytes], Pull] = {}
        """The pulls from it that have not been seen to end, by puller and last key."""
        self.avoided: dict[str, Avoidance] = {}
        """By the source's id."""
        self.sessions = RecentSessions()
        self.asked_elsewhere_at = -math.inf
        """When another replica last named it to a plain question, whose session is not shared."""
        self.pulls = self.pulled_tokens = 0
        self.failures: Counter[str] = Counter()
