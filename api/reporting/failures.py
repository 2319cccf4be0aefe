"""Whether clients are being served. The dashboard and `kvrouter status` show this first."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from router.fleet.fleet import Fleet
from router.telemetry.requests.record import Ending
from router.telemetry.requests.window import Cause, RequestWindow

_SHOWN_CAUSES = 6
_SHOWN_MODELS = 5
_FEWEST_REQUESTS = 3  # A stray mistake is not news, unless nothing else has come.
# For each ending: its words, the share that is worth a warning, and the share that is an outage.
_LIMITS: dict[Ending, tuple[str, float, float]] = {
    "failed": ("fail", 0.01, 0.05),
    "refused": ("are refused", 0.1, 0.5),
    "abandoned": ("are given up by their clients", 0.5, 0.9),
}


class Outage(BaseModel):
    tone: Literal["bad", "warn"]
    title: str
    detail: str


class OutcomesView(BaseModel):
    """The last minute's requests."""

    requests: int
    errors: int
    """Failed or refused. A client that leaves is no error."""
    causes: list[Cause]
    failures: list[Outage]
    """The worst first."""


def outcomes_view(window: RequestWindow, fleet: Fleet) -> OutcomesView:
    requests, causes = window.requests, window.causes()
    failures = [*_unserved_models(fleet), *_unserved_requests(requests, causes)]
    return OutcomesView(
        requests=requests,
        errors=sum(cause.requests for cause in causes if cause.ending != "abandoned"),
        causes=sorted(causes, key=lambda cause: list(_LIMITS).index(cause.ending))[:_SHOWN_CAUSES],
        failures=sorted(failures, key=lambda failure: failure.tone != "bad"),
    )


def _unserved_requests(requests: int, causes: list[Cause]) -> Iterator[Outage]:
    for ending, (verb, worrying, outage) in _LIMITS.items():
        count = sum(cause.requests for cause in causes if cause.ending == ending)
        share = count / max(1, requests)
        is_stray = count < _FEWEST_REQUESTS and (share < 1 or ending == "abandoned")
        if share >= worrying and not is_stray:
            percent = "All" if share == 1 else f"{min(share, 0.99):.0%} of"
            yield Outage(
                tone="bad" if share >= outage else "warn",
                title=f"{percent} requests {verb}",
                detail=f"{count:,} of {requests:,} in the last minute.",
            )


def _unserved_models(fleet: Fleet) -> Iterator[Outage]:
    names = dict.fromkeys(worker.model for worker in fleet.workers.values() if worker.model)
    unserved = [model for name in names if not (model := fleet.model(name)).servers]
    for model in unserved[:_SHOWN_MODELS]:
        states = Counter(
            "only for prefill" if worker.state == "ready" else worker.state
            for worker in model.workers
        )
        listed = ", ".join(f"{count:,} {state}" for state, count in states.items())
        yield Outage(
            tone="bad",
            title=f"The model {model.name} has no ready worker",
            detail=f"Its requests fail until one is ready: {listed}.",
        )
