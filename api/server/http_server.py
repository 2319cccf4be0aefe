"""The HTTP server: accepts connections, and drains them when it is told to stop."""

import asyncio
import logging
import socket
import time
from functools import partial
from typing import TYPE_CHECKING

from api.config.settings import Settings
from api.http.application import Application
from api.http.connection import Connection
from api.http.flow import WriteBatch
from api.http.watchdog import CONNECTION_BYTES, SWEEP_SECONDS, TLS_CONNECTION_BYTES, Watchdog
from api.server.tls import Certificate
from router.core.machine import most_files
from router.core.tasks import Tasks, repeat

if TYPE_CHECKING:
    from api.picker.server import PickerServer

log = logging.getLogger(__name__)
BACKLOG = 4096
_CERTIFICATE_SECONDS = 1.0
_DRAIN_POLL_SECONDS = 0.02
_LEAST_IDLE_ALLOWANCE_BYTES = 16 << 20


class Server:
    """Owns the listening socket and its connections, from the first accept to the drain."""

    picker: "PickerServer | None" = None

    def __init__(
        self,
        app: Application,
        settings: Settings,
        budget_bytes: int,
        certificate: Certificate | None,
    ) -> None:
        self.scheme = "https" if certificate else "http"
        self._app = app
        self._certificate = certificate
        self._drain_seconds = settings.drain_seconds
        self._watchdog = Watchdog(
            settings.client_timeout_seconds,
            settings.keep_alive_seconds,
            max(_LEAST_IDLE_ALLOWANCE_BYTES, budget_bytes // 4),
            most_files() // 2,  # Each request may need a second descriptor, for its worker.
            TLS_CONNECTION_BYTES if certificate else CONNECTION_BYTES,
            app.closed_connections,
        )
        self._serving = Tasks()
        self._chores = Tasks()
        self._stopping = asyncio.Event()
        self._is_drain_cut_short = False

    async def serve(self, listener: socket.socket) -> None:
        """Return after `stop` and the drain, by when every request has ended."""
        tls = self._certificate.context if self._certificate else None
        server = await asyncio.get_running_loop().create_server(
            partial(Connection, self._app, self._watchdog, self._serving, WriteBatch()),
            sock=listener,
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=self._watchdog.timeout_seconds if tls else None,
        )
        self._chores.start(repeat(self._sweep, SWEEP_SECONDS))
        if self._certificate:
            refresh = partial(asyncio.to_thread, self._certificate.refresh)
            self._chores.start(repeat(refresh, _CERTIFICATE_SECONDS))
        try:
            await self._stopping.wait()
            server.close()
            log.info("Stopping. Open requests may run for %d s more", self._drain_seconds)
            picker = [self.picker.drain(lambda: self._is_drain_cut_short)] if self.picker else []
            await asyncio.gather(self._drain(), *picker)
        finally:
            self._watchdog.close_all_when_idle()
            await self._serving.close()
            await self._chores.close()

    def stop(self) -> None:
        self._stopping.set()

    def on_signal(self) -> None:
        """A second signal cuts the drain short."""
        self._is_drain_cut_short = self._stopping.is_set()
        self.stop()

    async def _drain(self) -> None:
        ends_at = time.monotonic() + self._drain_seconds
        while self._serving or self._watchdog:
            # This repeats, since a connection may still finish its TLS handshake.
            self._watchdog.close_all_when_idle()
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            if self._is_drain_cut_short or time.monotonic() >= ends_at:
                break
        if self._serving:
            log.warning("The drain is over, and cuts %d requests", len(self._serving))

    async def _sweep(self) -> None:
        self._watchdog.sweep(time.monotonic())
