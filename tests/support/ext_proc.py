"""A gateway's side of the picker's protocols, for what a real Envoy cannot be made to send."""

import json

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from api.picker import ext_proc_pb2 as pb

EXT_PROC = "envoy.service.ext_proc.v3.ExternalProcessor"


def channel(port):
    return grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])


async def health(port, service):
    """Asks with gRPC's own messages, which checks the picker's copy of them."""
    async with channel(port) as open_channel:
        request = health_pb2.HealthCheckRequest(service=service)
        reply = await health_pb2_grpc.HealthStub(open_channel).Check(request)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def _headers(fields):
    listed = [{"key": name, "raw_value": value.encode()} for name, value in fields.items()]
    return {"headers": {"headers": listed}}


class Exchange:
    """One request's stream. It sends no `protocol_config`, as older gateways do not."""

    def __init__(self, open_channel):
        self.call = open_channel.stream_stream(
            f"/{EXT_PROC}/Process",
            pb.ProcessingRequest.SerializeToString,
            pb.ProcessingResponse.FromString,
        )()
        self.status = self.error = self.metadata = None
        self.set_headers = {}
        self.removed_headers = set()
        self.pieces = []

    async def send(self, **fields):
        await self.call.write(pb.ProcessingRequest(**fields))

    async def send_head(self, path, headers=None, subset=None):
        head = {":method": "POST", ":path": path} | (headers or {})
        message = pb.ProcessingRequest(request_headers=_headers(head))
        if subset is not None:
            hint = message.metadata_context.filter_metadata["envoy.lb.subset_hint"]
            hint.update({"x-gateway-destination-endpoint-subset": subset})
        await self.call.write(message)

    async def request(self, path, body, headers=None, subset=None, trailers=False):
        """Sends a request, and reads the pick with the body, or else the refusal."""
        await self.send_head(path, headers, subset)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        await self.send(request_body={"body": data, "end_of_stream": not trailers})
        if trailers:
            await self.send(request_trailers={})
        return await self.read_pick()

    async def read_pick(self):
        answer = await self.call.read()
        if answer.HasField("immediate_response"):
            self.status = answer.immediate_response.status.code
            self.error = json.loads(answer.immediate_response.body)["error"]
            return self
        mutation = answer.request_headers.response.header_mutation
        self.set_headers = {o.header.key: o.header.raw_value.decode() for o in mutation.set_headers}
        self.removed_headers = set(mutation.remove_headers)
        self.metadata = answer.dynamic_metadata
        while (answer := await self.call.read()).HasField("request_body"):
            self.pieces.append(answer.request_body.response.body_mutation.streamed_response)
            if self.pieces[-1].end_of_stream:
                break
        return self

    async def reply_head(self, status=200):
        head = {":status": str(status), "content-type": "application/json"}
        await self.send(response_headers=_headers(head))
        assert (await self.call.read()).HasField("response_headers")

    async def reply_chunk(self, chunk):
        await self.send(response_body={"body": chunk})
        await self.call.read()

    async def reply(self, body, status=200):
        await self.reply_head(status)
        await self.send(response_body={"body": json.dumps(body).encode(), "end_of_stream": True})
        while await self.call.read() is not grpc.aio.EOF:
            pass

    @property
    def destination(self):
        return self.set_headers["x-gateway-destination-endpoint"]

    @property
    def body(self):
        return b"".join(piece.body for piece in self.pieces)
