"""A worker for each address of a name: a Compose service, or a headless Service."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable

from router.engines.addresses import bracketed
from router.errors import CannotStart
from router.fleet.spec import WorkerSpec
from router.membership.discovery.source import Found, Publish, report
from router.options import RouterOptions
from router.tasks import repeat

_NO_SUCH_NAME = {socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)}


async def system_lookup(host: str) -> list[str]:
    answers = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(answer[4][0]) for answer in answers]


class DnsDiscovery:
    """Owns the polling of one DNS name, and publishes a worker for each of its addresses."""

    name = "dns"

    def __init__(
        self,
        options: RouterOptions,
        lookup: Callable[[str], Awaitable[list[str]]] = system_lookup,
        *,
        poll_seconds: float = 2.0,
        linger_seconds: float = 30.0,
    ) -> None:
        self.error: str | None = None
        self._host, _, port = (options.discover_dns or "").rpartition(":")
        self._port = int(port)
        if not 0 < self._port < 65536:
            raise CannotStart(f"--discover-dns names the port {port}; ports run from 1 to 65535.")
        if not all(0 < len(label) < 64 for label in self._host.removesuffix(".").split(".")):
            raise CannotStart(f"--discover-dns needs a host name, and {self._host!r} is none.")
        self._options = options
        self._lookup = lookup
        self._poll_seconds = poll_seconds
        self._linger_seconds = linger_seconds
        self._seen_at: dict[str, float] = {}
        self._listed: set[str] = set()
        self._published: dict[str, bool] | None = None

    async def run(self, publish: Publish) -> None:
        await repeat(lambda: self._poll(publish), self._poll_seconds)

    async def _poll(self, publish: Publish) -> None:
        addresses = await self._addresses()
        if addresses is None:
            return
        # An address that drops out drains first, so that a failed probe costs it no cache. A name
        # that vanishes whole may be the resolver's fault, and drains nobody.
        now = time.monotonic()
        self._listed = addresses or self._listed
        lingering = {a: at for a, at in self._seen_at.items() if now - at < self._linger_seconds}
        self._seen_at = lingering | dict.fromkeys(addresses, now)
        draining = {address: address not in self._listed for address in sorted(self._seen_at)}
        if draining != self._published:
            publish([self._found(*entry) for entry in draining.items()])
            self._published = draining

    async def _addresses(self) -> set[str] | None:
        """Returns None while the resolver cannot be reached."""
        try:
            addresses = set(await self._lookup(self._host))
        except OSError as error:
            if error.errno not in _NO_SUCH_NAME:
                report(
                    self,
                    f"Looking up {self._host} failed: {error.strerror or error}. "
                    "Known workers are kept. Check the name and the DNS server.",
                )
                return None
            addresses = set()
        no_address = f"{self._host} has no address. Check the name, and that a worker is up."
        report(self, None if addresses else no_address)
        # A dual-stack worker has an address of each family, and must not count twice.
        return {address for address in addresses if ":" not in address} or addresses

    def _found(self, address: str, draining: bool) -> Found:
        host = bracketed(address.partition("%")[0])
        events = self._options.discover_events_port
        replay = self._options.discover_replay_port
        spec = WorkerSpec(
            id=f"{host}:{self._port}",
            url=f"http://{host}:{self._port}",
            events=f"tcp://{host}:{events}" if events else None,
            replay=f"tcp://{host}:{replay}" if replay else None,
            draining=draining,
        )
        return Found(spec, address)
