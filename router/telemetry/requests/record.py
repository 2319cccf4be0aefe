"""What happened to one request, whatever transport carried it. It never holds a prompt or a key."""

from typing import Any, Literal, Protocol

from msgspec import Struct

from router.errors import RouterError
from router.fleet.load.speed import prefill_work
from router.scheduling.decision import Decision, Question
from router.scheduling.history import summary_of
from router.scheduling.tenant import Tenant

CLIENT_LEFT = 499
LONGEST_ID = 200
_LONGEST_DETAIL = 400
_SLOW_HELD_SECONDS, _SLOW_FIRST_TOKEN_SECONDS, _SLOW_REPLY_SECONDS = 1.0, 2.0, 10.0

Ending = Literal["served", "failed", "refused", "abandoned"]
"""`failed` is the fleet's fault, `refused` is the request's, and `abandoned` the client's."""


class RequestTrace(Protocol):
    """A request's open spans."""

    def begin_attempt(self, now: float) -> str:
        """Return the `traceparent` that makes a worker's spans children of this attempt."""

    def end(self, record: "RequestRecord") -> None: ...


class Attempt(Struct, gc=False):
    """One try at one worker."""

    worker: str
    dp_rank: int
    prefill_worker: str | None
    reason: str
    predicted_tokens: int
    began_at: float
    held_seconds: float
    """How long the request waited in the router before this attempt."""
    prefill_pace: float
    """What the prefilling worker takes, as a multiple of the guessed time."""
    ended_at: float | None = None
    failure: str | None = None
    refusal: str | None = None
    """The error that the worker answered, where that was the client's own to read."""


class RequestRecord(Struct, gc=False):
    """Owns the facts of one request, from its arrival to its end. Its times are monotonic.

    Thousands are kept, so it refers to no worker or prompt and the garbage collector skips it.
    """

    id: str = ""
    route: str = ""
    arrived_at: float = 0.0
    tenant: str | None = None
    """None until its key is accepted."""
    tenant_label: str = ""
    model: str | None = None
    """None unless a worker serves it, so a caller cannot invent a metric's label."""
    is_forwarded: bool = False
    """False for a question, whose caller does the forwarding."""
    read_at: float | None = None
    """When its body was whole, and tokenizing began."""
    parsed_at: float | None = None
    held_since: float | None = None
    """Set while it waits, and left set if it ends there."""
    earlier_held_seconds: float = 0.0
    """The sum of the waits that have ended in an attempt."""
    first_token_at: float | None = None
    is_answered: bool = False
    """True where its client left a stream only after the last event."""
    ended_at: float | None = None
    attempts: tuple[Attempt, ...] = ()
    prompt_tokens: int | None = None
    is_prompt_counted: bool = False
    """Whether `prompt_tokens` is the engine's count or exact, and so no estimate."""
    cached_tokens: int | None = None
    """As the engine reported them."""
    output_tokens: int | None = None
    """As the engine reported them."""
    estimated_output_tokens: int | None = None
    """A stream's events, where the engine reported no count."""
    has_run: bool = False
    """Whether a worker worked on it, even if its client left or its reply was cut."""
    status: int | None = None
    error: str | None = None
    detail: str | None = None
    explanation: dict[str, Any] | None = None
    """The last decision's costs, if it was one of those sampled."""
    is_explanation_dropped: bool = False
    trace: RequestTrace | None = None
    traceparent: str | None = None
    """What to send to the worker of the present attempt, while spans are on."""
    trace_id: str | None = None

    def on_accepted(self, tenant: Tenant) -> None:
        self.tenant = tenant.name
        self.tenant_label = tenant.label

    def on_parsed(self, question: Question, now: float) -> None:
        self.model = question.model
        self.prompt_tokens = question.prompt.length + question.batch.tokens
        self.is_prompt_counted = question.prompt.exact and not question.batch.prompts
        self.parsed_at = now

    def on_assigned(self, decision: Decision, now: float) -> None:
        held_seconds = 0.0 if self.held_since is None else now - self.held_since
        leg = decision.first_leg
        attempt = Attempt(
            decision.target.worker.id,
            decision.target.rank,
            leg.target.worker.id if decision.prefill else None,
            decision.reason,
            leg.overlap_tokens,
            now,
            held_seconds,
            leg.context.traffic.pace.prefill * leg.target.speed.prefill,
        )
        self.attempts += (attempt,)
        self.held_since = None
        self.earlier_held_seconds += held_seconds
        self.explanation = summary_of(decision) if leg.costs else None
        if self.trace:
            self.traceparent = self.trace.begin_attempt(now)

    def on_usage(
        self, prompt_tokens: int | None, cached_tokens: int | None, *, is_comparable: bool
    ) -> None:
        """The engine's count replaces the router's, which may be an estimate in other units."""
        self.cached_tokens = cached_tokens
        self.is_prompt_counted |= bool(prompt_tokens)
        if is_comparable and prompt_tokens and self.prompt_tokens:
            attempt = self.attempts[-1]
            attempt.predicted_tokens = (
                attempt.predicted_tokens * prompt_tokens // self.prompt_tokens
            )
        self.prompt_tokens = prompt_tokens or self.prompt_tokens

    def on_attempt_failed(self, why: str, now: float) -> None:
        attempt = self.attempts[-1]
        attempt.ended_at = now
        attempt.failure = why[:_LONGEST_DETAIL]

    def on_error_read(self, worker: str, why: str) -> None:
        """A gateway shows an error's body only after its status has failed the attempt."""
        attempt = self.attempts[-1]
        if attempt.failure:
            attempt.failure = why
        else:
            attempt.refusal = f"{worker} refused it: {why}."

    def on_refused(self, error: RouterError) -> None:
        """The router itself answers with an error."""
        self.error = error.code
        self.detail = str(error)[:_LONGEST_DETAIL].encode(errors="replace").decode()

    def on_end(self, status: int, now: float) -> None:
        self.status = status
        self.ended_at = now
        last = self.attempts[-1] if self.attempts else None
        if self.error or (status < 400 and not (last and last.failure)):
            return
        if status == CLIENT_LEFT:
            self.error = "client_left"
            moment = "before the reply had ended"
            if self.held_since is not None:
                moment = f"after {self.held_seconds(now):.0f} s in the router's queue"
            self.detail = f"The client closed its connection {moment}."
        elif last and last.failure:
            self.error = "worker_failed"
            self.detail = f"{last.worker} failed: {last.failure}."
        elif last and last.refusal:
            self.error = "worker_refused"
            self.detail = last.refusal
        else:
            self.error = "worker_refused" if status < 500 else "worker_failed"
            self.detail = f"{last.worker if last else 'A worker'} answered {status}."

    @property
    def ending(self) -> Ending:
        if self.error is None:
            return "served"
        status = self.status or 0
        if status == CLIENT_LEFT:
            return "abandoned"
        return "refused" if 400 <= status < 500 and status != 429 else "failed"

    @property
    def is_held(self) -> bool:
        return self.held_since is not None and self.ended_at is None

    def is_slow(self, now: float) -> bool:
        """Only a stream shows its first token, so any other reply is judged by its end."""
        end = now if self.ended_at is None else self.ended_at
        if self.held_seconds(end) >= _SLOW_HELD_SECONDS:
            return True
        if self.first_token_at is None:
            return end - self.arrived_at >= _SLOW_REPLY_SECONDS
        return self.first_token_at - self.arrived_at >= _SLOW_FIRST_TOKEN_SECONDS

    def held_seconds(self, now: float) -> float:
        return self.earlier_held_seconds + (0 if self.held_since is None else now - self.held_since)

    def saved_seconds(self) -> float:
        """An estimate of the prefill that its hit spared: the reported hit, else the predicted."""
        attempt = self.attempts[-1]
        tokens = attempt.predicted_tokens if self.cached_tokens is None else self.cached_tokens
        return prefill_work(0, tokens) * attempt.prefill_pace

    def fields(self, now: float) -> dict[str, Any]:
        """Its figures by their public names. None means unknown, or that it never got so far."""
        end = now if self.ended_at is None else self.ended_at
        last = self.attempts[-1] if self.attempts else None
        first_token = self.first_token_at
        return {
            "request_id": self.id,
            "route": self.route,
            "tenant": self.tenant,
            "model": self.model,
            "worker": last and last.worker,
            "prefill_worker": last and last.prefill_worker,
            "reason": last and last.reason,
            "status": self.status,
            "attempts": len(self.attempts),
            "held_seconds": round(self.held_seconds(end), 6),
            "first_token_seconds": first_token and round(first_token - self.arrived_at, 6),
            "duration_seconds": round(end - self.arrived_at, 6),
            "prompt_tokens": self.prompt_tokens if self.is_prompt_counted else None,
            "estimated_prompt_tokens": None if self.is_prompt_counted else self.prompt_tokens,
            "predicted_tokens": last and last.predicted_tokens,
            "cached_tokens": self.cached_tokens,
            "output_tokens": self.output_tokens,
            "estimated_output_tokens": self.estimated_output_tokens,
            "error": self.error,
            "detail": self.detail,
            "trace_id": self.trace_id,
        }
