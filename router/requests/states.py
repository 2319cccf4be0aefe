"""The states of a request, and which may follow which."""

from enum import Enum, auto


class State(Enum):
    PARSED = auto()
    HELD = auto()
    """It waits in the router's queue."""
    SENT = auto()
    """It counts as load on a worker, and that worker has not answered."""
    STREAMING = auto()
    """The worker has answered with success."""
    RETRYING = auto()
    """An attempt has failed. It has no worker, and keeps its tenant's slot."""
    DONE = auto()


NEXT_STATES = {
    State.PARSED: (State.HELD, State.SENT, State.DONE),
    State.HELD: (State.SENT, State.DONE),
    State.SENT: (State.STREAMING, State.RETRYING, State.DONE),
    State.STREAMING: (State.RETRYING, State.DONE),
    State.RETRYING: (State.HELD, State.SENT, State.DONE),
}
