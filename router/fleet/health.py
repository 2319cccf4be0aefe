"""Whether a worker should get traffic. docs/failures.md has the rules as a table."""

from collections.abc import Callable
from enum import Enum, auto

from router.fleet.progress import Progress

_FAILED_CHECKS_TO_EJECT = 2
_STRIKES_TO_EJECT = 3
_FAILURES_TO_SUSPECT = 3
_FIRST_BAN_SECONDS = 2.0
_LONGEST_BAN_SECONDS = 30.0
_QUIET_SHARE_BEFORE_TRIAL = 1 / 3


class Check(Enum):
    """What one round of health checks found."""

    PASSED = auto()
    SLOW = auto()
    """The health route did not answer in time, but the server answered another."""
    FAILED = auto()
    """The worker answered with an error."""
    REFUSED = auto()
    """The connection failed at once. A server that is finishing its last replies does this."""
    SILENT = auto()
    """Nothing answered, so its open connections cannot be trusted to end either."""


class Health:
    """Owns whether one worker is up. It calls `on_change` when that may have changed.

    A failure may be the request's fault. A strike is a failure shown to be the worker's.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.up = False
        self.error: str | None = None
        self.key_refused = False
        self.request_refused = False
        self.is_stalled = False
        self.is_paused = False
        self.is_resuming = False
        """Whether its pause has ended, and it only waits for its peers' to end too."""
        self.progress = Progress()
        self.ejections = 0
        self.successes = 0
        self.failures_in_row = 0
        self.strikes = 0
        self.last_strike = ""
        self.last_error: tuple[str, float] | None = None
        """How it last failed or refused a request, and when."""
        self.avoided_until = 0.0
        """Until then it is chosen only if no other worker can serve."""
        self._last_check = Check.PASSED
        self._failed_checks = 0
        self._banned_until = 0.0
        self._ban_seconds = _FIRST_BAN_SECONDS

    @property
    def passed_last_check(self) -> bool:
        return not self._failed_checks

    @property
    def answers(self) -> bool:
        """Whether its last check got an answer, though that may have been an error."""
        return self._last_check in (Check.PASSED, Check.FAILED)

    @property
    def is_suspect(self) -> bool:
        return self.failures_in_row >= _FAILURES_TO_SUSPECT

    @property
    def is_broken(self) -> bool:
        return self.strikes >= _STRIKES_TO_EJECT

    def on_check(self, check: Check, why: str, now: float, *, has_work: bool = False) -> None:
        """`has_work` says that the engine itself counts requests, whoever sent them."""
        progress = self.progress
        self._last_check = check
        has_moved = progress.observe(now, has_work or self.is_stalled or check is Check.SLOW)
        self.is_stalled &= not has_moved
        if check is Check.PASSED:
            self._failed_checks = 0
            if now >= self._banned_until and not self.is_stalled:
                self._set(True, None)
        elif check is Check.SLOW or (check is Check.SILENT and has_moved):
            self._failed_checks = 0
            if not self.up:
                self._set(False, self.error or why)
        else:
            self._failed_checks += 1
            if not self.up or self._failed_checks >= _FAILED_CHECKS_TO_EJECT:
                self._eject(why)
            if check is Check.SILENT and self._failed_checks >= _FAILED_CHECKS_TO_EJECT:
                progress.abandon_all(f"it stopped answering ({why})")

    def review_silence(self, now: float, stall_seconds: float, *, is_last: bool) -> None:
        """Stop traffic to a worker that gives no output, and later give up its requests."""
        quiet = self.progress.quiet_seconds(now)
        if quiet < stall_seconds:
            return
        why = f"it has work, but has generated nothing for {quiet:.0f} s"
        # Without counters, a server that is taken up by one long reply looks just the same.
        has_counters = self.progress.counters is not None
        is_certain = has_counters or self._last_check in (Check.SLOW, Check.FAILED)
        if self.passed_last_check:
            self.is_stalled = True
            if is_certain or not is_last:
                self._eject(why)
        if is_certain and quiet >= 2 * stall_seconds:
            self.progress.abandon_all(why)

    def wants_trial(self, now: float, stall_seconds: float) -> bool:
        """Whether only a request of the router's own can show that the worker works."""
        is_quiet = self.progress.quiet_seconds(now) >= _QUIET_SHARE_BEFORE_TRIAL * stall_seconds
        return self.passed_last_check and (is_quiet or (self.up and self.is_suspect))

    def note_paused(self, is_paused: bool) -> None:
        self.is_resuming = False
        if is_paused != self.is_paused:
            self.is_paused = is_paused
            self._on_change()

    def trial_passed(self) -> None:
        self.progress.outputs += 1
        self.failures_in_row = 0

    def request_succeeded(self) -> None:
        self.progress.outputs += 1
        self.successes += 1
        self.failures_in_row = 0
        self.strikes = 0
        self.avoided_until = 0.0  # A request that has ended has made room for another.
        self.request_refused = False
        self._ban_seconds = _FIRST_BAN_SECONDS

    def strike(self, why: str, now: float, *, may_eject: bool) -> None:
        self.strikes += 1
        self.last_strike = why
        if self.up and may_eject and self.is_broken:
            self._eject(f"{self.strikes} requests in a row failed; the last: {why}")
            # Its health check may pass all along, so that alone does not bring it back.
            self._banned_until = now + self._ban_seconds
            self._ban_seconds = min(2 * self._ban_seconds, _LONGEST_BAN_SECONDS)

    def _eject(self, why: str) -> None:
        self.ejections += self.up
        self._set(False, why)

    def _set(self, up: bool, error: str | None) -> None:
        self.up = up
        self.error = error
        self._on_change()
