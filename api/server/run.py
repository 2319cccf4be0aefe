"""Runs the router in this process: listens, serves, and drains on SIGTERM."""

import asyncio
import errno
import gc
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

import uvicorn

from api.config.settings import Settings, is_loopback
from api.config.tenants_file import TenantsSource
from api.http.access import Access
from api.http.application import Application
from api.http.fast_path import fast_path_protocol
from api.proxy.upstream import Upstream
from api.server.app import create_app
from api.server.gateway import start_picker
from router.core.errors import BadInput, CannotStart
from router.core.machine import allow_many_files
from router.fleet.spec import WorkerSpec, bracketed
from router.service.service import Service

if TYPE_CHECKING:
    from api.picker.server import PickerServer

log = logging.getLogger(__name__)
_BACKLOG = 4096


class Server(uvicorn.Server):
    picker: "PickerServer | None" = None

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours: uvicorn would raise them again before the last snapshot is saved."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain end here, while the service is still whole."""
        picker = [self.picker.drain(lambda: self.force_exit)] if self.picker else []
        await asyncio.gather(super().shutdown(sockets), *picker)
        left = list(self.server_state.tasks)
        for task in left:
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    def stop(self) -> None:
        """A second call cuts the drain short."""
        self.force_exit, self.should_exit = self.should_exit, True


class Running(NamedTuple):
    url: str
    service: Service
    server: Server
    stopped: asyncio.Task[None]


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_STREAM
        )[0]
        both = family == socket.AF_INET6 and address[0] == "::" and socket.has_dualstack_ipv6()
        bound = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        cause = {
            errno.EADDRINUSE: "the port is already in use. Free it, or give another --port",
            errno.EACCES: "permission is denied. Give a --port above 1023",
        }.get(getattr(error, "errno", 0), "--host must be an address or name of this machine")
        raise CannotStart(f"Cannot listen on {host}:{port}: {cause}.") from None
    # Connections inherit it. Only uvloop sets it unasked, and without it replies wait 40 ms.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return bound


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Running]:
    tenants = TenantsSource(settings)
    access = Access(settings, tenants.directory)
    with listen(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        vet = partial(_vet_worker, access, host, port)
        service = Service(settings, vet)
        upstream = Upstream()
        try:
            tenants.start()
            await service.start()
            _vet_known_workers(service, vet)
            app = create_app(service, access, upstream)
            server = Server(_configuration(app, settings))
            server.picker = await start_picker(settings, app, lambda: service.ready)
            stopped = asyncio.create_task(server.serve([listener]))
            try:
                yield Running(f"http://{bracketed(host)}:{port}", service, server, stopped)
            finally:
                server.should_exit = True
                await stopped
        finally:
            upstream.close()
            await tenants.close()
            await service.close()


async def serve(settings: Settings) -> None:
    allow_many_files()
    async with running(settings) as router:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, router.server.stop)
        gc.freeze()  # or each full collection walks every imported module, for tens of ms
        log.info(
            "Listening on %s; the dashboard is there, and the API's manual at /docs", router.url
        )
        await router.stopped
    log.info("Stopped")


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


def _configuration(app: Application, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=fast_path_protocol(app.fast_paths, settings.max_body_bytes),
        ws="none",
        interface="asgi3",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=settings.keep_alive_seconds,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
