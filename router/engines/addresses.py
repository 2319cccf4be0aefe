"""Turns the addresses that an engine gives into ones that others can reach."""

import re

from indexer import Source

TCP_ENDPOINT = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[A-Za-z0-9._*-]+|::):(\d{1,5})")
WILDCARD_HOSTS = frozenset(["*", "0.0.0.0", "::", "[::]", ""])


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def with_host(endpoint: str, host: str, *, also_loopback: bool = False) -> str:
    """An engine names its sockets as it sees them, which is not where we reach them."""
    found = TCP_ENDPOINT.fullmatch(endpoint)
    if not found or not host:
        return endpoint
    is_loopback = found[1] in ("localhost", "[::1]") or found[1].startswith("127.")
    if found[1] in WILDCARD_HOSTS or (also_loopback and is_loopback):
        return f"tcp://{bracketed(host)}:{found[2]}"
    return endpoint


def event_source(rank: int, host: str, events: str, replay: str | None) -> Source:
    return Source(
        with_host(events, host, also_loopback=True),
        with_host(replay, host, also_loopback=True) if replay else None,
        rank,
    )
