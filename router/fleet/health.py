"""Whether a worker should get traffic, from its health checks and from the requests it fails."""

from collections.abc import Callable

_FAILED_CHECKS_TO_EJECT = 2
_FAILED_REQUESTS_TO_EJECT = 3
_FIRST_BAN_SECONDS = 2.0
_LONGEST_BAN_SECONDS = 30.0


class Health:
    """Owns whether one worker is up. It calls `on_change` when that may have changed."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.up = False
        self.error: str | None = None
        self.key_refused = self.request_refused = False
        self.ejections = 0
        self._failed_checks = self._failed_requests = 0
        self._banned_until = 0.0
        self._ban_seconds = _FIRST_BAN_SECONDS

    @property
    def passed_last_check(self) -> bool:
        return not self._failed_checks

    def check_passed(self, now: float) -> None:
        self._failed_checks = 0
        if now >= self._banned_until:
            self._set(True, None)

    def check_failed(self, why: str) -> None:
        self._failed_checks += 1
        if not self.up or self._failed_checks >= _FAILED_CHECKS_TO_EJECT:
            self._eject(why)

    def request_succeeded(self) -> None:
        self._failed_requests, self._ban_seconds = 0, _FIRST_BAN_SECONDS
        self.request_refused = False

    def request_failed(self, why: str, now: float, *, is_last: bool) -> None:
        """One request that breaks every engine must not take the last of them out as well."""
        self._failed_requests += 1
        if self.up and not is_last and self._failed_requests >= _FAILED_REQUESTS_TO_EJECT:
            self._eject(f"{self._failed_requests} requests in a row failed; the last: {why}")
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
