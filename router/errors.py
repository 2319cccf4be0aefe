"""Refusals that reach the caller. Each message says what to change."""


class RouterError(Exception):
    status = 500
    type = "server_error"

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class BadInput(RouterError):
    status, type = 400, "invalid_request_error"


class Unauthorized(RouterError):
    status, type = 401, "authentication_error"


class Forbidden(RouterError):
    status, type = 403, "permission_error"


class NotFound(RouterError):
    status, type = 404, "not_found_error"


class Duplicate(RouterError):
    status, type = 409, "conflict_error"


class TooLarge(RouterError):
    status, type = 413, "invalid_request_error"


class Overloaded(RouterError):
    status, type = 429, "rate_limit_error"


class WorkerFailed(RouterError):
    status, type = 502, "worker_error"


class Unavailable(RouterError):
    status, type = 503, "unavailable_error"


class CannotStart(Exception):
    """A set-up that the router refuses. Printed without a traceback."""


def quoted(text: str) -> str:
    """A caller's text, safe to put in a message."""
    return repr(text if len(text) <= 120 else text[:120] + "…")
