"""The picker's gRPC ports: ext_proc and health, with TLS, and their drain."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from api.picker import ext_proc_pb2 as pb
from api.picker.stream import GatewayStream
from api.server.settings import Settings
from router.engines.addresses import bracketed
from router.errors import CannotStart

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_EXT_PROC = "envoy.service.ext_proc.v3.ExternalProcessor"
_HEALTH = "grpc.health.v1.Health"
_READINESS_NAMES = ("", "readiness", _EXT_PROC)
_MESSAGE_OVERHEAD_BYTES = 1 << 20
_LARGEST_GRPC_MESSAGE_BYTES = 2**31 - 1


class PickerServer:
    """Owns the gRPC listeners, and hands each ext_proc stream to `process`."""

    def __init__(
        self,
        settings: Settings,
        process: Callable[[GatewayStream], Awaitable[None]],
        is_ready: Callable[[], bool],
    ) -> None:
        self._settings = settings
        self._process = process
        self._is_ready = is_ready
        self._is_draining = False
        self._streams: set[asyncio.Task[Any]] = set()
        self._picker = self._new_server(self._ext_proc_service(), self._health_service())
        # Health has a second server, so that its plaintext port does not serve ext_proc too.
        self._probes = self._new_server(self._health_service())
        self.port = 0

    async def start(self, credentials: grpc.ServerCredentials | None) -> None:
        settings = self._settings
        assert settings.picker_port is not None
        self.port = self._listen(self._picker, "--picker-port", settings.picker_port, credentials)
        if (port := settings.picker_health_port) is not None:
            self._listen(self._probes, "--picker-health-port", port, None)
            await self._probes.start()
        await self._picker.start()
        log.info("The endpoint picker listens on port %d", self.port)

    async def drain(self, is_cut_short: Callable[[], bool]) -> None:
        """Takes no new stream, and gives open ones `drain_seconds` to finish.

        Every chunk of a reply passes through its stream, so ending one early cuts the reply.
        """
        self._is_draining = True
        stopping = asyncio.create_task(self._picker.stop(self._settings.drain_seconds))
        while not stopping.done() and not is_cut_short():
            await asyncio.wait([stopping], timeout=_POLL_SECONDS)
        await self._picker.stop(0)
        await stopping
        # Streams that outlast the grace release their load here, while the service is whole.
        await asyncio.gather(*self._streams, return_exceptions=True)
        await self._probes.stop(0)

    def _new_server(self, *services: grpc.GenericRpcHandler) -> grpc.aio.Server:
        # In the buffered mode a whole body is one message.
        largest = self._settings.max_body_bytes + _MESSAGE_OVERHEAD_BYTES
        options = [
            ("grpc.max_receive_message_length", min(largest, _LARGEST_GRPC_MESSAGE_BYTES)),
            # By default a second router on the same port would silently take half of the streams.
            ("grpc.so_reuseport", 0),
            # Gateways ping to keep their connection, and gRPC would hang up on them for it.
            ("grpc.http2.max_ping_strikes", 0),
        ]
        return grpc.aio.server(handlers=services, options=options)

    def _listen(
        self, server: grpc.aio.Server, flag: str, port: int, tls: grpc.ServerCredentials | None
    ) -> int:
        address = f"{bracketed(self._settings.host.strip('[]'))}:{port}"
        try:
            return (
                server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
            )
        except RuntimeError:
            raise CannotStart(
                f"Cannot listen on {address}: the port is in use or not permitted. "
                f"Free it, or give another {flag}."
            ) from None

    def _ext_proc_service(self) -> grpc.GenericRpcHandler:
        async def process(_: object, context: Any) -> None:
            task = asyncio.current_task()
            assert task is not None
            self._streams.add(task)
            try:
                await self._process(GatewayStream(context, self._settings.client_timeout_seconds))
            finally:
                self._streams.discard(task)

        method: Any = grpc.stream_stream_rpc_method_handler(
            process, pb.ProcessingRequest.FromString, pb.ProcessingResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(_EXT_PROC, {"Process": method})

    def _health_service(self) -> grpc.GenericRpcHandler:
        async def check(request: pb.HealthCheckRequest, context: Any) -> pb.HealthCheckResponse:
            if request.service == "liveness":
                return pb.HealthCheckResponse(status=pb.SERVING)
            if request.service not in _READINESS_NAMES:
                await context.abort(
                    grpc.StatusCode.NOT_FOUND, f"Ask for liveness, readiness or {_EXT_PROC}."
                )
            is_serving = self._is_ready() and not self._is_draining
            return pb.HealthCheckResponse(status=pb.SERVING if is_serving else pb.NOT_SERVING)

        method: Any = grpc.unary_unary_rpc_method_handler(
            check, pb.HealthCheckRequest.FromString, pb.HealthCheckResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(_HEALTH, {"Check": method})
