"""One HTTP request as Envoy's ext_proc protocol carries it."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import grpc

from api.picker import ext_proc_pb2 as pb
from api.picker.messages import metadata_value, replace_headers, split_headers
from api.server.channel import ClientLeft
from api.server.head import Headers, RequestHead
from router.errors import RouterError

_DESTINATION = "x-gateway-destination-endpoint"
_LB_METADATA = "envoy.lb"
_SUBSET_METADATA = "envoy.lb.subset_hint"
_PIECE_BYTES = 62_000  # Some gateways refuse a piece of 64 KB.
_SLOWEST_BYTES_A_SECOND = 1024


class UnsupportedGateway(RouterError):
    status = 500
    type = "server_error"


class RequestStalled(RouterError):
    status = 408
    type = "invalid_request_error"


class ReplyHead(NamedTuple):
    status: int
    headers: Headers
    served_by: str | None
    """The endpoint that answered, if the gateway tells."""

    @property
    def is_gateways_error(self) -> bool:
        """A gateway's own errors look like replies, but are not JSON and have no upstream time."""
        if self.status < 400:
            return False
        headers = dict(self.headers)
        is_json = b"json" in headers.get(b"content-type", b"")
        return not is_json and b"x-envoy-upstream-service-time" not in headers


class GatewayStream:
    """Owns the order and shape of the messages for one request, in either body mode.

    Call `read_head`, `read_body_piece` and `send_pick`, or else `send_immediate`. Then call
    `read_reply_head`, `send_reply_head` and `relay_reply`, and last `close`.

    Each raises `ClientLeft` if the gateway ends the stream, which it does alike for a departed
    client and a dead worker.
    """

    def __init__(self, context: Any, timeout_seconds: float) -> None:
        self._context = context
        self._timeout_seconds = timeout_seconds
        self._due_at = asyncio.get_running_loop().time() + timeout_seconds
        self._request_mode = pb.FULL_DUPLEX_STREAMED
        self._reply_mode = pb.FULL_DUPLEX_STREAMED
        self._headers: Headers = []
        self._is_reply_empty = False
        self._is_finished = False
        """Whether the client has its whole answer once the message now being sent arrives."""
        self._buffered_body = b""
        self._has_body = False
        self._has_trailers = False
        self._next_message: asyncio.Task[pb.ProcessingRequest | None] | None = None
        self.is_lost = False
        self.on_lost: Callable[[], object] | None = None
        self.subset: list[str] | None = None
        """The only endpoints that the gateway allows, if it limits them."""

    @property
    def shows_chunks(self) -> bool:
        """Whether the gateway passes a reply as it comes, so that its first token can be seen."""
        return self._reply_mode in (pb.FULL_DUPLEX_STREAMED, pb.STREAMED)

    async def read_head(self) -> RequestHead:
        message = await self._read_in_time()
        if not message.HasField("request_headers"):
            advice = "Set the gateway's request_header_mode to SEND."
            await self._context.abort(grpc.StatusCode.FAILED_PRECONDITION, advice)
        if message.HasField("protocol_config"):
            self._request_mode = message.protocol_config.request_body_mode
            self._reply_mode = message.protocol_config.response_body_mode
        self._has_body = not message.request_headers.end_of_stream
        self._note_subset(message)
        pseudo, self._headers = split_headers(message.request_headers)
        path, _, query = pseudo.get(":path", b"").partition(b"?")
        method = pseudo.get(":method", b"").decode("latin-1")
        return RequestHead(
            method, unquote(path.decode("latin-1")), query, self._headers, is_from_gateway=True
        )

    async def read_body_piece(self) -> tuple[bytes, bool]:
        """Returns the next piece of the request's body, and whether more follow."""
        if not self._has_body:
            return b"", False
        if self._request_mode == pb.BUFFERED:
            # In this mode the body comes only once the headers are answered.
            await self._write(pb.ProcessingResponse(request_headers={}))
            self._buffered_body = (await self._read()).request_body.body
            return self._buffered_body, False
        if self._request_mode != pb.FULL_DUPLEX_STREAMED:
            raise UnsupportedGateway(
                "bad_gateway_mode",
                "The picker needs the whole body. Set the gateway's request_body_mode to "
                "FULL_DUPLEX_STREAMED or BUFFERED.",
            )
        message = await self._read_in_time()
        self._has_trailers = message.HasField("request_trailers")
        is_last = self._has_trailers or message.request_body.end_of_stream
        return message.request_body.body, not is_last

    def watch(self, on_lost: Callable[[], object]) -> bool:
        """As on an HTTP connection: call `on_lost` if the client leaves. False if it has left."""
        self.on_lost = on_lost
        # Only a read can notice the stream's end, and nothing else reads while a request is held.
        self._next_message = self._next_message or asyncio.create_task(self._watch_for_end())
        return not self.is_lost

    def mark_lost(self) -> None:
        if not self.is_lost:
            self.is_lost = True
            if self.on_lost:
                self.on_lost()

    async def send_pick(self, endpoint: str, headers: Mapping[bytes, bytes], body: bytes) -> None:
        """Sends the request on to `endpoint`, with these headers in place of the client's."""
        wanted = [*headers.items(), (_DESTINATION.encode(), endpoint.encode())]
        is_buffered = self._request_mode == pb.BUFFERED
        message = pb.ProcessingResponse()
        answer = (message.request_body if is_buffered else message.request_headers).response
        if is_buffered and body != self._buffered_body:
            answer.body_mutation.body = body
        self._buffered_body = b""
        # A gateway that keeps this header must have it right for a body that has gained a salt.
        if any(name == b"content-length" for name, _ in self._headers):
            wanted.append((b"content-length", b"%d" % len(body)))
        replace_headers(answer.header_mutation, self._headers, wanted)
        answer.clear_route_cache = True
        # Some gateways read the header, and others this metadata.
        message.dynamic_metadata.update({_LB_METADATA: {_DESTINATION: endpoint}})
        await self._write(message)
        if not is_buffered:
            await self._return_body("request_body", body, is_last=not self._has_trailers)
            if self._has_trailers:
                await self._write(pb.ProcessingResponse(request_trailers={}))

    async def send_immediate(self, status: int, headers: Headers, body: bytes) -> None:
        """Has the gateway answer the client itself, without a worker."""
        message = pb.ProcessingResponse()
        message.immediate_response.status.code = status
        message.immediate_response.body = body
        replace_headers(message.immediate_response.headers, [], headers)
        self._is_finished = True
        await self._write(message)

    async def read_reply_head(self) -> ReplyHead:
        while not (message := await self._read()).HasField("response_headers"):
            # The buffered mode sends a request's trailers after the pick.
            await self._write(pb.ProcessingResponse(request_trailers={}))
        self._is_reply_empty = message.response_headers.end_of_stream
        pseudo, self._headers = split_headers(message.response_headers)
        served_by = metadata_value(message, _LB_METADATA, f"{_DESTINATION}-served")
        status = pseudo.get(":status", b"")
        return ReplyHead(
            int(status) if status.isdigit() else 502,
            self._headers,
            served_by if isinstance(served_by, str) and served_by else None,
        )

    async def send_reply_head(self, headers: Headers) -> None:
        message = pb.ProcessingResponse()
        answer = message.response_headers.response
        answer.SetInParent()
        replace_headers(answer.header_mutation, self._headers, headers)
        await self._write(message)

    async def relay_reply(
        self, on_chunk: Callable[[bytes], None], on_end: Callable[[], None]
    ) -> None:
        """Returns every chunk to the gateway. Closing the stream sooner would damage the reply.

        `on_end` runs before the last chunk goes, since a client that has it may ask what it
        taught us.
        """
        if self._is_reply_empty:
            self._end_reply(on_end)
            return
        if self._reply_mode == pb.NONE:
            self._end_reply(lambda: None)
            return
        try:
            await self._relay_chunks(on_chunk, on_end)
        except ClientLeft:
            if not self._is_finished:
                raise

    async def _relay_chunks(
        self, on_chunk: Callable[[bytes], None], on_end: Callable[[], None]
    ) -> None:
        while True:
            message = await self._read()
            if message.HasField("response_trailers"):
                self._end_reply(on_end)
                return await self._write(pb.ProcessingResponse(response_trailers={}))
            chunk = message.response_body.body
            is_last = message.response_body.end_of_stream
            if chunk:
                on_chunk(chunk)
            if is_last:
                self._end_reply(on_end)
            if self._reply_mode == pb.FULL_DUPLEX_STREAMED:
                await self._return_body("response_body", chunk, is_last=is_last)
            else:
                await self._write(pb.ProcessingResponse(response_body={}))
            if is_last:
                return None

    async def close(self) -> None:
        """A gateway takes a clean end as leave to go on without us, so an early end is an error."""
        if not self._is_finished:
            await self._context.abort(grpc.StatusCode.ABORTED, "The request did not finish.")

    def _end_reply(self, on_end: Callable[[], None]) -> None:
        # A gateway may cancel the stream as soon as it has the last message, which is no abort.
        if not self._is_finished:
            self._is_finished = True
            self.on_lost = None
            on_end()

    async def _return_body(self, phase: str, body: bytes, *, is_last: bool) -> None:
        for start in range(0, len(body) or 1, _PIECE_BYTES):
            message = pb.ProcessingResponse()
            piece = getattr(message, phase).response.body_mutation.streamed_response
            piece.body = body[start : start + _PIECE_BYTES]
            piece.end_of_stream = is_last and start + _PIECE_BYTES >= len(body)
            await self._write(message)

    def _note_subset(self, message: pb.ProcessingRequest) -> None:
        hint = metadata_value(message, _SUBSET_METADATA, f"{_DESTINATION}-subset")
        if hint is not None:
            is_list = hasattr(hint, "values")
            listed = ",".join(map(str, hint)) if is_list else str(hint)
            self.subset = [endpoint.strip() for endpoint in listed.split(",") if endpoint.strip()]

    async def _read_in_time(self) -> pb.ProcessingRequest:
        """An unfinished request holds memory, so each piece earns it only a little more time."""
        try:
            async with asyncio.timeout_at(self._due_at):
                message = await self._read()
        except TimeoutError:
            raise RequestStalled(
                "request_timeout",
                "The request stopped arriving. Check its Content-Length, or raise "
                "client_timeout_seconds.",
            ) from None
        earned = len(message.request_body.body) / _SLOWEST_BYTES_A_SECOND
        latest = asyncio.get_running_loop().time() + self._timeout_seconds
        self._due_at = min(self._due_at + earned, latest)
        return message

    async def _read(self) -> pb.ProcessingRequest:
        pending = self._next_message
        self._next_message = None
        message = await (pending or self._receive())
        if message is None:
            raise ClientLeft
        return message

    async def _receive(self) -> pb.ProcessingRequest | None:
        with suppress(grpc.aio.BaseError):
            if isinstance(message := await self._context.read(), pb.ProcessingRequest):
                return message
        return None

    async def _watch_for_end(self) -> pb.ProcessingRequest | None:
        message = await self._receive()
        if message is None:
            self.mark_lost()
        return message

    async def _write(self, message: pb.ProcessingResponse) -> None:
        try:
            await self._context.write(message)
        except grpc.aio.BaseError:
            raise ClientLeft from None
