"""Tells when the router, and not a worker, has run out of something."""

import errno
import math
import os
import resource

from router.errors import Overloaded

# EADDRNOTAVAIL is left out, since dialling an IPv6 address without IPv6 gives it too.
_OWN_ERRNOS = frozenset([errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM])
_SHOWN_SECONDS = 60.0
_SPARE_SHARE = 0.25  # These files are kept for refusals, health checks and event sockets.
_FEW_REQUESTS = 16
_UNCHECKED_SHARE = 0.125


def _file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _lowest_free_file() -> float:
    """The kernel hands out the lowest free descriptor, so all below this one are in use."""
    try:
        descriptor = os.open(os.devnull, os.O_RDONLY)
    except OSError:
        return math.inf
    os.close(descriptor)
    return descriptor


def is_own_limit(error: BaseException) -> bool:
    """Whether a connection failed because this process lacks files or memory."""
    # A resolver that cannot open a file says only that the name is unknown.
    return getattr(error, "errno", None) in _OWN_ERRNOS or _lowest_free_file() == math.inf


class OwnLimits:
    """Owns the router's limit on open files, and remembers when it last ran into any limit."""

    def __init__(self) -> None:
        self._cause = ""
        self._reached_at = -math.inf

    def check_room(self, requests: int, now: float) -> None:
        """Refuse a request while there are still files left to refuse it with."""
        files = _file_limit() if requests > _FEW_REQUESTS else 0
        if not 0 < files * _UNCHECKED_SHARE < requests:
            return
        if _lowest_free_file() > files * (1 - _SPARE_SHARE):
            self.reached("too many open files", now)
            raise self.refusal()

    def reached(self, cause: str, now: float) -> None:
        self._cause = cause
        self._reached_at = now

    def refusal(self) -> Overloaded:
        message = f"The router is at a limit of its own ({self._cause}). Retry later."
        return Overloaded("router_limit", message)

    def problem(self, now: float) -> str | None:
        if now - self._reached_at > _SHOWN_SECONDS:
            return None
        return (
            f"The router ran into a limit of its own ({self._cause}). It may open {_file_limit()} "
            "files, and a proxied request takes two. Raise `ulimit -Hn`, or add replicas."
        )
