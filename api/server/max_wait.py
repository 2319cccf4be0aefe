"""How long one request may wait in the router."""

import re

from api.server.head import RequestHead
from router.errors import BadInput
from router.options import RouterOptions

_HEADER = "x-kvrouter-max-wait-seconds"
_SECONDS = re.compile(rb"\d+\.?\d*|\.\d+")


def max_wait_of(head: RequestHead, options: RouterOptions) -> float:
    """A client's header can only shorten the setting."""
    given = head.header(_HEADER.encode(), b"").strip()
    if not given:
        return options.max_wait_seconds
    if not _SECONDS.fullmatch(given):
        raise BadInput("bad_header", f"`{_HEADER}` must be a number of seconds, such as 30 or 0.5.")
    return min(float(given), options.max_wait_seconds)
