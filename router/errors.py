"""Refusals that reach the caller. Each message says what to change."""

import random
import re
from collections.abc import Iterable, Mapping
from typing import Any

# The least `Retry-After` for each cause. Clients try only a few times, each after exactly that
# long, so it must outlast what usually clears the cause. A timed-out request keeps its place.
_RETRY_SECONDS = {"tenant_limit": 5, "queue_full": 10, "too_many_requests": 5, "no_worker": 5}
_RETRY_SECONDS |= {"memory_full": 2, "router_limit": 2, "home_unavailable": 5}


def retry_after(code: str) -> tuple[bytes, bytes]:
    """The header. Its jitter keeps clients that were refused together from returning together."""
    least = _RETRY_SECONDS.get(code, 1)
    return b"retry-after", b"%d" % random.randint(least, 2 * least)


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


class NoRoute(RouterError):
    status, type = 404, "invalid_request_error"

    def __init__(self, message: str) -> None:
        super().__init__("route_not_found", message)


class WrongMethod(RouterError):
    status, type = 405, "invalid_request_error"

    def __init__(self, allowed: str) -> None:
        super().__init__("method_not_allowed", f"This route takes {allowed}.")
        self.allowed = allowed


class Duplicate(RouterError):
    status, type = 409, "conflict_error"


class TooLarge(RouterError):
    status, type = 413, "invalid_request_error"


class Overloaded(RouterError):
    status, type = 429, "rate_limit_error"


class InternalError(RouterError):
    def __init__(self) -> None:
        super().__init__("internal_error", "The router failed at this request. Its log says why.")


class WorkerFailed(RouterError):
    status, type = 502, "worker_error"


class Unavailable(RouterError):
    status, type = 503, "unavailable_error"


class CannotStart(Exception):
    """A set-up that the router refuses. Printed without a traceback."""


def quoted(text: str) -> str:
    """A caller's text, safe to put in a message."""
    return repr(text if len(text) <= 120 else text[:120] + "…")


def explained(errors: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's findings in one line, without the values: they may be keys or prompts."""
    lines = []
    for error in list(errors)[:5]:
        path = [str(part)[:60] for part in error["loc"] if part != "body"]
        # A union's branches appear in the path under their type names.
        field = ".".join(part for part in path if not re.search(r"[\[\]]", part))
        message = error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            message = "there is no such field"
        elif not path and error["type"] in ("missing", "model_attributes_type"):
            message = "the body must be a JSON object"
        elif error["type"] == "json_invalid":
            field, message = "", f"the body is not JSON: {error.get('ctx', {}).get('error', '')}"
        lines.append(f"`{field}`: {message}." if field else f"{message[0].upper()}{message[1:]}.")
    return " ".join(dict.fromkeys(lines))
