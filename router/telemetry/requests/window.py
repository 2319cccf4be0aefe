"""How the last minute's requests ended, and how each tenant fared."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

from router.scheduling.history import HISTORY_STEP_SECONDS
from router.telemetry.requests.record import Ending, RequestRecord

WINDOW_SECONDS = 60


@dataclass(slots=True)
class Cause:
    """Requests that ended with one status and error code."""

    status: int
    code: str
    ending: Ending
    detail: str
    """The latest one's."""
    last_at: float = 0.0
    requests: int = 0


@dataclass(slots=True)
class TenantFigures:
    requests: int = 0
    """Those that have ended. The waits are also of the `open_requests`."""
    open_requests: int = 0
    errors: int = 0
    held_seconds: float = 0.0
    longest_held_seconds: float = 0.0
    prompt_tokens: int = 0
    predicted_tokens: int = 0
    checked_prompt_tokens: int = 0
    cached_tokens: int = 0

    def add(self, record: RequestRecord, now: float) -> None:
        self.requests += 1
        self._add_wait(record, now)
        if record.error:
            self.errors += record.ending != "abandoned"
        elif record.attempts and record.prompt_tokens:
            self.prompt_tokens += record.prompt_tokens
            self.predicted_tokens += record.attempts[-1].predicted_tokens
            if record.cached_tokens is not None:
                self.checked_prompt_tokens += record.prompt_tokens
                self.cached_tokens += record.cached_tokens

    def add_open(self, record: RequestRecord, now: float) -> None:
        self.open_requests += 1
        self._add_wait(record, now)

    def _add_wait(self, record: RequestRecord, now: float) -> None:
        if held := record.held_seconds(now):
            self.held_seconds += held
            self.longest_held_seconds = max(self.longest_held_seconds, held)


@dataclass(slots=True)
class _Step:
    prefill_before: Mapping[str, float] = field(default_factory=dict)
    """Each tenant's total prefill seconds when the step began."""
    requests: int = 0
    causes: dict[tuple[int, str], Cause] = field(default_factory=dict)
    tenants: dict[str, TenantFigures] = field(default_factory=dict)


class RequestWindow:
    """Owns a minute of counts, in steps. Its keys are statuses, error codes and listed tenants."""

    def __init__(self) -> None:
        self.step = _Step()
        self._steps = deque([self.step], maxlen=round(WINDOW_SECONDS / HISTORY_STEP_SECONDS))

    def add(self, record: RequestRecord, status: int, now: float) -> None:
        step = self.step
        step.requests += 1
        if code := record.error:
            cause = step.causes.setdefault((status, code), Cause(status, code, record.ending, ""))
            cause.requests += 1
            cause.detail, cause.last_at = record.detail or "", now
        if label := record.tenant_label:
            figures = step.tenants.get(label) or step.tenants.setdefault(label, TenantFigures())
            figures.add(record, now)

    def advance(self, prefill_seconds: Mapping[str, float]) -> None:
        """Begin the next step. `prefill_seconds` is each tenant's total so far."""
        self.step = _Step(prefill_seconds)
        self._steps.append(self.step)

    @property
    def requests(self) -> int:
        return sum(step.requests for step in self._steps)

    def causes(self) -> list[Cause]:
        """The most common first."""
        counts: Counter[tuple[int, str]] = Counter()
        latest: dict[tuple[int, str], Cause] = {}
        for step in self._steps:
            latest |= step.causes
            counts.update({key: cause.requests for key, cause in step.causes.items()})
        return [replace(latest[key], requests=count) for key, count in counts.most_common()]

    def tenant_labels(self) -> set[str]:
        return {label for step in self._steps for label in step.tenants}

    def tenant(self, label: str) -> TenantFigures:
        parts = [step.tenants[label] for step in self._steps if label in step.tenants]
        sums = {f.name: sum(getattr(part, f.name) for part in parts) for f in fields(TenantFigures)}
        longest = max((part.longest_held_seconds for part in parts), default=0.0)
        return replace(TenantFigures(**sums), longest_held_seconds=longest)

    def prefill_seconds(self, label: str, total: float) -> float:
        """The part of a tenant's `total` that falls within the window."""
        return max(0.0, total - self._steps[0].prefill_before.get(label, 0.0))
