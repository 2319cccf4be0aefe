"""Runs the router in this process: listens, serves, and drains on SIGTERM."""

import asyncio
import errno
import gc
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from api.app import create_app, create_metrics_app
from api.picker.start import start_picker
from api.proxy.upstream import Upstream
from api.server.access import Access
from api.server.http_server import BACKLOG, Server
from api.server.settings import Settings, is_loopback
from api.server.sinks import request_sinks
from api.server.tenants_file import TenantsSource
from api.server.tls import load_certificate
from router.engines.addresses import bracketed
from router.errors import BadInput, CannotStart
from router.fleet.spec import WorkerSpec
from router.machine import allow_many_files
from router.service.service import Service

log = logging.getLogger(__name__)
_STDERR = 2


class Running(NamedTuple):
    url: str
    service: Service
    server: Server
    stopped: asyncio.Task[None]


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_STREAM
        )[0]
        both = family == socket.AF_INET6 and address[0] == "::" and socket.has_dualstack_ipv6()
        bound = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        cause = {
            errno.EADDRINUSE: f"the port is already in use. Free it, or give another {flag}",
            errno.EACCES: f"permission is denied. Give a {flag} above 1023",
        }.get(getattr(error, "errno", 0), "--host must be an address or name of this machine")
        raise CannotStart(f"Cannot listen on {host}:{port}: {cause}.") from None
    # Connections inherit it. Only uvloop sets it unasked, and without it replies wait 40 ms.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return bound


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Running]:
    tenants = TenantsSource(settings)
    access = Access(settings, tenants.directory)
    certificate = load_certificate(settings.tls_cert, settings.tls_key)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(settings.host, settings.port))
        host, port = listener.getsockname()[:2]
        vet = partial(_vet_worker, access, host, port)
        service = Service(settings, vet, tenants.directory)
        service.empty_api_key = settings.empty_api_key
        await stack.enter_async_context(request_sinks(settings, service.journal))
        stack.push_async_callback(service.close)
        stack.push_async_callback(tenants.close)
        upstream = stack.enter_context(closing(Upstream()))
        tenants.start()
        await service.start()
        _vet_known_workers(service, vet)
        if why := access.why_admin_is_closed:
            log.warning("%s", why)
        app = create_app(service, access, upstream)
        if settings.metrics_port is not None:
            own = stack.enter_context(
                listen(settings.host, settings.metrics_port, "--metrics-port")
            )
            _start(Server(create_metrics_app(service, access, app), settings), own, stack)
            log.info("Metrics are also on port %d", own.getsockname()[1])
        server = Server(app, settings, certificate)
        server.picker = await start_picker(settings, app, lambda: service.ready, certificate)
        url = f"{server.scheme}://{bracketed(host)}:{port}"
        yield Running(url, service, server, _start(server, listener, stack))


def _start(server: Server, listener: socket.socket, stack: AsyncExitStack) -> asyncio.Task[None]:
    """The server runs until the stack is closed, which waits for its drain."""
    stopped = asyncio.create_task(server.serve([listener]))
    stack.push_async_callback(lambda: stopped)
    stack.callback(server.stop)
    return stopped


async def serve(settings: Settings) -> None:
    allow_many_files()
    async with running(settings) as router:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, router.server.on_signal)
        loop.add_signal_handler(signal.SIGHUP, _on_hangup, router.server, os.isatty(_STDERR))
        gc.freeze()  # or each full collection walks every imported module, for tens of ms
        log.info(
            "Listening on %s; the dashboard is there, and the API's manual at /docs", router.url
        )
        await router.stopped
    log.info("Stopped")


def _on_hangup(server: Server, had_terminal: bool) -> None:
    """Operators send SIGHUP to ask for a reload, and a terminal sends it when it closes."""
    if had_terminal and not os.isatty(_STDERR):
        server.on_signal()
    else:
        log.info("SIGHUP changes nothing: certificates and tenants are read when they change")


def _vet_worker(access: Access, host: str, port: int, spec: WorkerSpec) -> None:
    """The router lists its workers' models, so it would pass a probe and forward to itself."""
    access.vet_worker(spec)
    is_here = (
        spec.host == host
        or (spec.host == "localhost" and host == "127.0.0.1")
        or (host == "0.0.0.0" and spec.host != "::1" and is_loopback(spec.host))
    )
    if is_here and urlsplit(spec.url or "").port == port:
        raise BadInput(
            "bad_worker", f"The worker {spec.url} is the router's own address. Give the engine's."
        )


def _vet_known_workers(service: Service, vet: Callable[[WorkerSpec], None]) -> None:
    try:
        for worker in service.fleet.workers.values():
            vet(worker.spec)
    except BadInput as error:
        raise CannotStart(str(error)) from None
