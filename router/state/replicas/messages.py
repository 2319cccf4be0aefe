"""What replicas tell each other. None of it is stored, and any of it may be lost.

A replica drops a whole envelope that has a message it does not know, but ignores trailing fields.
So that releases can run side by side, add fields rather than messages, and keep every tag.
"""

from msgspec import Raw, Struct, field, msgpack

from router.scheduling.policy.prediction import Prediction


class UntrackedLoad(Struct, tag="Charged", array_like=True, gc=False):
    """Work that no reservation stands for. The tag is the one that released replicas know."""

    worker: str
    rank: int
    seconds: float
    prediction: Prediction | None


class Opened(Struct, tag=True, array_like=True, gc=False):
    id: str
    worker: str
    rank: int
    tokens: int
    seconds: float
    watched: bool
    started: bool
    prediction: Prediction | None
    sampled_keys: bytes = b""
    """Older replicas neither send nor read these, and count a shared prefix once a request."""
    streamed: bool = False
    reserved: bool = True
    """From an older replica, any request is taken for one that may never reach its worker."""
    adapter: str | None = None
    marks: bytes = b""


class Started(Struct, tag=True, array_like=True, gc=False):
    id: str


class Closed(Struct, tag=True, array_like=True, gc=False):
    id: str
    failed: bool


class Listing(Struct, tag=True, array_like=True, gc=False):
    """All of a replica's reservations: its heartbeat, which also makes up for lost messages."""

    reservations: list[Opened]


class Responded(Struct, tag=True, array_like=True, gc=False):
    response_id: str
    worker: str
    owner: str | None = None


class Written(Struct, tag="Stored", array_like=True, gc=False):
    """There is something new in Redis: a worker's pushed batch, or with no worker a record."""

    worker: str | None = None
    stamp: int = 0
    identity: str = ""


class Overlooked(Struct, tag=True, array_like=True, gc=False):
    """A batch was appended by a replica that had not seen this one. Others may not have either."""

    worker: str
    identity: str
    stamp: int


class Wanted(Struct, tag=True, array_like=True, gc=False):
    """The sender has missed some of a worker's pushed batches, and Redis no longer has them."""

    worker: str
    identity: str


class Offered(Struct, tag=True, array_like=True):
    to: str
    worker: str
    identity: str
    names: dict[int, str]
    """Where in Redis each rank's index waits."""
    gaps: dict[int, tuple[float, str]] = field(default_factory=dict)
    """The age and cause of each rank's last gap, which whoever takes the index then reports too."""


Message = (
    UntrackedLoad
    | Opened
    | Started
    | Closed
    | Listing
    | Responded
    | Written
    | Overlooked
    | Wanted
    | Offered
)


class Envelope(Struct, array_like=True):
    replica: str
    messages: list[Message]


def encode_envelope(sender: str, encoded_messages: list[bytes]) -> bytes:
    """The bytes of an `Envelope`, from messages that were encoded when they were queued."""
    return msgpack.encode((sender, list(map(Raw, encoded_messages))))
