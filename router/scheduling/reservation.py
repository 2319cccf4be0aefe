"""The load that one request puts on one rank."""

from collections.abc import Callable

from indexer import Claim
from router.fleet.load.backlog import Work
from router.fleet.load.traffic import Traffic
from router.fleet.peering import Pull
from router.fleet.worker import Target
from router.scheduling.policy.prediction import Prediction


class Reservation(Work, eq=False, kw_only=True):
    """A request in flight on one rank. It keeps no prompt, since a caller may hold it for long."""

    id: str
    target: Target
    traffic: Traffic | None = None
    """Its model's traffic, or None if another replica made the reservation."""
    guessed_seconds: float = 0.0
    """Its prefill before any measured speed is applied, or 0 if its timing would mislead."""
    last_key: int | None = None
    """The key of its last full block, whose event ends its prefill."""
    prediction: Prediction | None = None
    claim: Claim | None = None
    """The prediction's entry in the index."""
    lease: "Reservation | None" = None
    """The prefill worker's share, held until the decode side has pulled its blocks."""
    finish: Callable[[float], None] | None = None
    """Ends the request that owns it, when its caller says so or it expires."""
    pull: Pull | None = None
    marks: bytes = b""
    """A few of its keys, by which its session is known again. Only peers have them."""
    prefilled_mark: float = 0.0
    """The rank's total prefill seconds when this request began to decode."""
    kv_tokens_mark: int = 0
    """The rank's tokens in flight at that moment."""
    memory_bytes: int = 0
    """What it counts for in the memory budget."""

    def predict(self, prediction: Prediction | None, now: float) -> None:
        self.prediction = prediction
        self.claim = prediction.enter(self.target, now) if prediction else None

    def retract_prediction(self) -> None:
        """The request failed, so it is no reason to expect its blocks."""
        if self.claim and not self.target.worker.removed:
            self.target.index.predictions.release(self.claim)
        self.claim = None
