"""The load that one request puts on one rank."""

from msgspec import Struct

from indexer.blocks.predictions import Claim
from router.fleet.worker import Target
from router.load.traffic import Traffic
from router.policy.prediction import Prediction
from router.tenants.tenant import Tenant


class Reservation(Struct, eq=False):
    """A request in flight on one rank. It keeps no prompt, since a caller may hold it for long."""

    id: str
    target: Target
    tokens: int
    seconds: float
    """Its expected prefill time."""
    watched: bool
    """Whether its first token will be reported."""
    opened_at: float
    traffic: Traffic | None = None
    """Its model's traffic, or None if another replica made the reservation."""
    work: float = 0.0
    """Its prefill in guessed seconds, before any measured speed is applied."""
    sampled_keys: bytes = b""
    """Some of its block keys, by which `Load` counts a shared prefix once."""
    tenant: Tenant | None = None
    """None for a lease, and for a reservation that another replica made."""
    prediction: Prediction | None = None
    claim: Claim | None = None
    """The prediction's entry in the index."""
    lease: "Reservation | None" = None
    """The prefill worker's share, held until the decode side has pulled its blocks."""
    due_at: float = 0.0
    """When its prefill should end, if no first token will be reported."""
    first_token_at: float | None = None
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
