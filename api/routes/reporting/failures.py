"""Whether clients are being served. The dashboard and `kvrouter status` show this first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Literal

from pydantic import BaseModel

from router.fleet.fleet import Fleet
from router.scheduling.pressure import Pressure
from router.service.service import Service
from router.telemetry.requests.record import Ending
from router.telemetry.requests.window import Cause

_SHOWN_CAUSES = 6
_SHOWN_MODELS = 5
LONG_WAIT_SECONDS = 10.0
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


class CauseView(BaseModel):
    status: int
    code: str
    ending: Ending
    detail: str
    requests: int
    seconds_ago: float


class OutcomesView(BaseModel):
    """The last minute's requests."""

    requests: int
    errors: int
    """Failed or refused. A client that leaves is no error."""
    causes: list[CauseView]
    failures: list[Outage]
    """The worst first."""


def outcomes_view(service: Service, pressures: list[Pressure], now: float) -> OutcomesView:
    window = service.journal.window
    requests, causes = window.requests, window.causes()
    failures = [
        *_unserved_models(service.fleet, holds=service.options.hold),
        *_unserved_requests(requests, causes),
        *_long_waits(service, pressures, now),
    ]
    shown = sorted(causes, key=lambda cause: list(_LIMITS).index(cause.ending))[:_SHOWN_CAUSES]
    return OutcomesView(
        requests=requests,
        errors=sum(cause.requests for cause in causes if cause.ending != "abandoned"),
        causes=[CauseView(**asdict(cause), seconds_ago=now - cause.last_at) for cause in shown],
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


def _long_waits(service: Service, pressures: list[Pressure], now: float) -> Iterator[Outage]:
    """A request that waits has not ended, so no share of outcomes shows it."""
    tenants, still_open = service.tenants, service.journal.recent.open
    waiting = [r for r in still_open if r.is_held and r.held_seconds(now) >= LONG_WAIT_SECONDS]
    if not waiting:
        return

    def priority_of(name: str | None) -> int:
        return tenant.priority if (tenant := tenants.listed.get(name or "")) else 0

    longest = max(waiting, key=lambda record: record.held_seconds(now))
    fleet, model = service.fleet, longest.model or ""
    if not (fleet.serves(model) and fleet.model(model).servers):
        return  # `_unserved_models` names that cause.
    rivals = {record.tenant for record in still_open if record.model == model}
    first = min(rivals, key=priority_of)
    if priority_of(first) < priority_of(longest.tenant):
        cause = f"The tenant {first} goes first, by its priority. Add workers, or even that out."
    elif any(p.is_oversubscribed and p.model == model for p in pressures):
        return  # That problem's message has the wait, and its cause.
    else:
        cause = f"No worker of {model} has been open to it."
    whose = f"The tenant {longest.tenant}" if tenants.is_shared else "A request"
    yield Outage(
        tone="warn",
        title=f"{whose} is kept waiting",
        detail=f"{len(waiting):,} request(s) have been held for {LONG_WAIT_SECONDS:.0f} s or "
        f"more, the longest for {longest.held_seconds(now):.0f} s. {cause}",
    )


def _unserved_models(fleet: Fleet, *, holds: bool) -> Iterator[Outage]:
    names = dict.fromkeys(worker.model for worker in fleet.workers.values() if worker.model)
    unserved = [model for name in names if not (model := fleet.model(name)).servers]
    for model in unserved[:_SHOWN_MODELS]:
        states = Counter(
            "only for prefill" if worker.state == "ready" else worker.state
            for worker in model.workers
        )
        listed = ", ".join(f"{count:,} {state}" for state, count in states.items())
        waits = holds and bool(model.resting)
        yield Outage(
            tone="warn" if waits else "bad",
            title=f"The model {model.name} has no ready worker",
            detail=f"Its requests {'wait' if waits else 'fail'} until one is ready: {listed}.",
        )
