"""What a request's headers give away about who sent it. This can close a route, never open one."""

import ipaddress

from api.server.head import RequestHead
from api.server.settings import is_loopback

_PROXY_HEADERS = (
    b"forwarded",
    b"via",
    b"x-forwarded-",
    b"x-original-forwarded-",
    b"x-real-ip",
    b"x-client-ip",
    b"x-envoy-",
    b"true-client-ip",
    b"cf-connecting-ip",
    b"cdn-loop",
)


def origin_of(head: RequestHead) -> str:
    return head.header(b"origin", b"").decode("latin-1").lower()


def is_local(head: RequestHead) -> bool:
    """Whether a request to a loopback port shows no sign of a proxy or of another site's page."""
    return (
        is_loopback(_without_port(head.header(b"host", b"localhost").decode("latin-1")))
        and not any(name.startswith(_PROXY_HEADERS) for name, _ in head.headers)
        and not is_from_other_site(head)
    )


def is_from_other_site(head: RequestHead) -> bool:
    """Whether a browser sent this for a page that is not known to be the router's own."""
    relation = head.header(b"sec-fetch-site")
    if head.header(b"origin") is None:
        return relation in (b"cross-site", b"same-site")
    scheme, _, authority = origin_of(head).partition("://")
    if relation:  # The browser's own verdict survives a proxy that rewrites Host.
        is_same = relation == b"same-origin"
    else:
        is_same = authority == head.header(b"host", b"").decode("latin-1").lower()
    # A site can point its own name at the router, but not with a certificate for that name.
    return not (is_same and (scheme == "https" or _is_address(_without_port(authority))))


def _without_port(authority: str) -> str:
    return authority if authority.endswith("]") else authority.rpartition(":")[0] or authority


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    return True
