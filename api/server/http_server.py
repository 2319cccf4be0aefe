"""uvicorn's server, with our connections, their watchdog, and our way of stopping."""

import asyncio
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import uvicorn

from api.config.settings import Settings
from api.http.application import Application
from api.http.fast_path import fast_path_protocol
from api.http.watchdog import CONNECTION_BYTES, SWEEP_SECONDS, TLS_CONNECTION_BYTES, Watchdog
from api.server.tls import Certificate
from router.core.machine import most_files
from router.core.tasks import Tasks, repeat

if TYPE_CHECKING:
    from api.picker.server import PickerServer

BACKLOG = 4096
_CERTIFICATE_SECONDS = 1.0
_LEAST_IDLE_ALLOWANCE_BYTES = 16 << 20


class Server(uvicorn.Server):
    """Owns the listening socket and its connections, from the first accept to the drain."""

    picker: "PickerServer | None" = None

    def __init__(
        self,
        app: Application,
        settings: Settings,
        budget_bytes: int,
        certificate: Certificate | None,
    ) -> None:
        super().__init__(_configuration(app, settings))
        self.scheme = "https" if certificate else "http"
        self._certificate = certificate
        self._protocol = fast_path_protocol(app.fast_paths, settings.max_body_bytes)
        self._watchdog = Watchdog(
            settings.client_timeout_seconds,
            max(_LEAST_IDLE_ALLOWANCE_BYTES, budget_bytes // 4),
            most_files() // 2,  # Each request may need a second descriptor, for its worker.
            TLS_CONNECTION_BYTES if certificate else CONNECTION_BYTES,
            app.closed_connections,
        )
        self._chores = Tasks()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours: uvicorn would raise them again before the last snapshot is saved."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own has no deadline for a TLS handshake, and no way to pass the watchdog."""
        (listener,) = sockets or []
        new_connection = partial(
            self._protocol,
            self._watchdog,
            config=self.config,
            server_state=self.server_state,
            app_state={},
        )
        tls = self._certificate.context if self._certificate else None
        server = await asyncio.get_running_loop().create_server(
            new_connection,
            sock=listener,
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=self._watchdog.timeout_seconds if tls else None,
        )
        self.servers = [server]
        self.started = True
        self._chores.start(repeat(self._sweep, SWEEP_SECONDS))
        if self._certificate:
            refresh = partial(asyncio.to_thread, self._certificate.refresh)
            self._chores.start(repeat(refresh, _CERTIFICATE_SECONDS))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain end here, while the service is still whole."""
        picker = [self.picker.drain(lambda: self.force_exit)] if self.picker else []
        await asyncio.gather(super().shutdown(sockets), *picker)
        left = list(self.server_state.tasks)
        for task in left:
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)
        await self._chores.close()

    def stop(self) -> None:
        """A second call cuts the drain short."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def _sweep(self) -> None:
        self._watchdog.sweep(time.monotonic())


def _configuration(app: Application, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        interface="asgi3",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=settings.keep_alive_seconds,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
