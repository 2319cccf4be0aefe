"""An OTLP receiver on loopback, over HTTP and gRPC, built on OpenTelemetry's own definitions."""

from contextlib import asynccontextmanager
from typing import NamedTuple

import grpc
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.router import eventually


class ReceivedSpan(NamedTuple):
    name: str
    trace_id: str
    id: str
    parent_id: str
    began_ns: int
    ended_ns: int
    is_error: bool
    attributes: dict
    resource: dict


def _as_dict(pairs):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}


class OtlpReceiver(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.raw = b""
        self.url = None

    async def Export(self, request, context=None):
        self.raw += request.SerializeToString()
        self.spans += [
            ReceivedSpan(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                span.status.code == span.status.STATUS_CODE_ERROR,
                _as_dict(span.attributes),
                _as_dict(group.resource.attributes),
            )
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        return messages.ExportTraceServiceResponse()

    async def trace_of(self, request_id):
        """A request's own span, and then its children by their start. Its own is sent last."""
        (root,) = await eventually(
            lambda: [s for s in self.spans if s.attributes.get("kvrouter.request_id") == request_id]
        )
        children = [span for span in self.spans if span.parent_id == root.id]
        return root, *sorted(children, key=lambda span: span.began_ns)

    @asynccontextmanager
    async def over_http(self):
        async def export(request):
            reply = await self.Export(
                messages.ExportTraceServiceRequest.FromString(await request.read())
            )
            return web.Response(
                body=reply.SerializeToString(), content_type="application/x-protobuf"
            )

        app = web.Application()
        app.router.add_post("/v1/traces", export)
        async with Server(app, host="127.0.0.1") as server:
            self.url = f"http://127.0.0.1:{server.port}"
            yield self

    @asynccontextmanager
    async def over_grpc(self):
        server = grpc.aio.server()
        service.add_TraceServiceServicer_to_server(self, server)
        self.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        try:
            yield self
        finally:
            await server.stop(0)
