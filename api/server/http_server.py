"""uvicorn's server, with the router's deadlines, TLS and drain."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Protocol, cast

import uvicorn

from api.server.application import Application
from api.server.protocol import Connection
from api.server.settings import Settings
from api.server.tls import Certificate
from router.tasks import Tasks, repeat

log = logging.getLogger(__name__)
BACKLOG = 4096
_DEADLINE_SECONDS = 0.5
_CERTIFICATE_SECONDS = 1.0
_DRAIN_POLL_SECONDS = 0.02
# The default of 30 s would cut a slow reader's reply. `ClientSocket` ends the wait instead.
_TLS_CLOSE_SECONDS = 7 * 24 * 3600.0


class Picker(Protocol):
    async def drain(self, is_cut_short: Callable[[], bool]) -> None: ...


class Server(uvicorn.Server):
    """`serve([listener])` returns after `stop` and the drain, by when every request has ended."""

    picker: Picker | None = None

    def __init__(
        self, app: Application, settings: Settings, certificate: Certificate | None = None
    ) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            workers=1,
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive_seconds,
        )
        super().__init__(config)
        self.scheme = "https" if certificate else "http"
        self._settings = settings
        self._certificate = certificate
        self._connections = cast(set[Connection], self.server_state.connections)
        self._chores = Tasks()
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self._stopping.set()

    def on_signal(self) -> None:
        """A second signal cuts the drain short."""
        self.force_exit = self._stopping.is_set()
        if not self.force_exit:
            log.info("Stopping. Open requests may run for %d s more", self._settings.drain_seconds)
        self.stop()

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """The command that runs the router owns the signals."""
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn cannot pass on the timeouts of TLS, so the listeners are started here."""
        await super().startup(sockets=[])
        await self.on_tick(0)  # This sets the Date header.
        timeout = self._settings.client_timeout_seconds
        tls = self._certificate.context if self._certificate else None
        for listener in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                partial(Connection, self.config, self.server_state, timeout),
                sock=listener,
                backlog=BACKLOG,
                ssl=tls,
                ssl_handshake_timeout=timeout if tls else None,
                ssl_shutdown_timeout=_TLS_CLOSE_SECONDS if tls else None,
            )
            self.servers.append(server)

    async def main_loop(self) -> None:
        """The chores outlast this loop, since the drain needs them too."""
        self._chores.start(super().main_loop())
        self._chores.start(repeat(self._check_deadlines, _DEADLINE_SECONDS))
        if self._certificate:
            refresh = partial(asyncio.to_thread, self._certificate.refresh)
            self._chores.start(repeat(refresh, _CERTIFICATE_SECONDS))
        await self._stopping.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Unlike uvicorn's own, this waits until the requests that it cuts have ended."""
        for server in self.servers:
            server.close()
        picker = [self.picker.drain(lambda: self.force_exit)] if self.picker else []
        await asyncio.gather(self._drain(), *picker)
        if tasks := self.server_state.tasks:
            log.warning("The drain is over, and cuts %d requests", len(tasks))
        while tasks:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.1)
        for connection in list(self._connections):
            connection.socket.abort()
        await self._chores.close()

    async def _drain(self) -> None:
        ends_at = time.monotonic() + self._settings.drain_seconds
        while self._connections or self.server_state.tasks:
            # This repeats, since a connection may still finish its TLS handshake.
            for connection in list(self._connections):
                connection.shutdown()
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            if self.force_exit or time.monotonic() >= ends_at:
                break

    async def _check_deadlines(self) -> None:
        now = time.monotonic()
        for connection in list(self._connections):
            connection.check_deadlines(now)
