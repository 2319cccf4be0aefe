"""Translates between workers and the `ip:port` endpoints that a gateway knows them by."""

import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from router.engines.addresses import bracketed
from router.fleet.worker import Worker

_DEFAULT_PORTS = {"http": 80, "https": 443}
_CACHED_ADDRESSES = 16_384


class GatewayEndpoint(NamedTuple):
    ip: str
    port: int | None
    """None in a subset hint that allows every port of the address."""

    def __str__(self) -> str:
        return f"{bracketed(self.ip)}:{self.port}"


def endpoint_of(worker: Worker) -> GatewayEndpoint | None:
    """None for a worker that a gateway cannot be sent to: its URL has a host name or a path."""
    return _parse(worker.spec.url) if worker.spec.url else None


@dataclass(frozen=True, slots=True)
class EndpointSubset:
    """The workers that a gateway allows. Equal subsets compare equal, so admission groups them."""

    allowed: frozenset[GatewayEndpoint | None] | None

    @classmethod
    def of(cls, addresses: Iterable[str] | None) -> Self:
        return cls(None if addresses is None else frozenset(map(_parse, addresses)))

    def __call__(self, worker: Worker) -> str | None:
        """Says why the worker cannot be picked, or None if it can."""
        endpoint = endpoint_of(worker)
        if endpoint is None:
            return "not at a URL of the form http://IP:PORT, which a gateway needs"
        if worker.needs_prefiller:
            return "a decode worker that only the proxy can pair with a prefill worker"
        allowed = self.allowed
        if allowed is None or endpoint in allowed or (endpoint.ip, None) in allowed:
            return None
        return "outside the gateway's subset"


@lru_cache(_CACHED_ADDRESSES)
def _parse(address: str) -> GatewayEndpoint | None:
    """Reads a URL, `ip:port` or a bare IP address."""
    try:
        if "/" not in address and "[" not in address and address.count(":") > 1:
            return GatewayEndpoint(str(ipaddress.IPv6Address(address)), None)
        parts = urlsplit(address if "://" in address else f"//{address}")
        ip = str(ipaddress.ip_address(parts.hostname or ""))
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return None
    return None if parts.path else GatewayEndpoint(ip, port)
