"""Carries one request through a gateway: names its worker, and watches the reply go by."""

import time
from functools import partial

from msgspec.structs import replace

from api.picker.endpoints import EndpointSubset, endpoint_of
from api.picker.stream import GatewayStream, ReplyHead
from api.proxy.body import body_for
from api.proxy.headers import REQUEST_ID, Forwarded, for_client, for_worker
from api.server.call import Call
from router.requests.driver import AttemptFailed, WorkerWatch, until_sent
from router.requests.faults import fault_of_status
from router.requests.parsed import ParsedRequest
from router.requests.request import Request
from router.scheduling.decision import Decision

_REFUSAL_BYTES = 2048


class GatewayRelay:
    """Owns one request's pick, and tells the request what the gateway reports of the reply."""

    _request: Request

    def __init__(self, stream: GatewayStream, call: Call, headers: Forwarded) -> None:
        self._stream = stream
        self._call = call
        self._headers = headers
        self._is_buffered_stream = False

    def adapt(self, parsed: ParsedRequest) -> ParsedRequest:
        """A gateway sends a request to one worker of its own list, and may buffer the reply."""
        why_unfit = EndpointSubset.of(self._stream.subset)
        question = replace(parsed.question, why_unfit=why_unfit, may_split=False)
        streams = parsed.streams and self._stream.shows_chunks
        self._is_buffered_stream = parsed.streams and not streams
        return replace(parsed, question=question, streams=streams)

    async def serve(self, request: Request) -> int:
        """Retries are the gateway's, so there is only one attempt."""
        self._request = request
        try:
            await until_sent(request)
            if traceparent := request.record.traceparent:
                self._headers[b"traceparent"] = traceparent.encode()
            with WorkerWatch(request, self._call.channel.task):
                return await self._relay()
        except AttemptFailed as lost:
            note = request.on_cut if request.reply else request.on_failure
            note(lost.worker, str(lost), lost.fault, time.monotonic())
            # An immediate response makes the gateway drop the worker, and cut a begun reply.
            raise request.error() from None
        finally:
            request.finish(time.monotonic())

    async def _relay(self) -> int:
        stream, request = self._stream, self._request
        endpoint = str(endpoint_of(request.decision.target.worker))
        headers = self._worker_headers(request.decision)
        pinned = partial(request.parsed.api.with_rank, rank=request.decision.rank_header)
        await stream.send_pick(endpoint, headers, pinned(body_for(request, self._call)))
        self._call.drop_body(request.parsed.memory_bytes)
        head = await stream.read_reply_head()
        if not self._is_workers_reply(head):
            await stream.send_reply_head(head.headers)
            await stream.relay_reply(lambda chunk: None, lambda: None)
            return head.status
        decision, status, now = request.decision, head.status, time.monotonic()
        reader = None
        if status < 300:
            reader = request.on_reply(is_buffered_stream=self._is_buffered_stream)
        if fault := fault_of_status(status):
            request.on_failure(decision.target.worker, f"it answered {status}", fault, now)
        elif reader is None:
            request.on_refusal(status, now)
        request_id, held_seconds = self._headers[REQUEST_ID], request.record.held_seconds(now)
        await stream.send_reply_head(for_client(head.headers, decision, request_id, held_seconds))
        if reader is None:
            await self._relay_refusal(decision, status)
            return status
        await stream.relay_reply(reader.feed, lambda: request.on_end(time.monotonic()))
        return reader.error.status if reader.error else status

    async def _relay_refusal(self, decision: Decision, status: int) -> None:
        """This client gets the refusal even if the pick caused it, but later picks are mended."""
        opening = bytearray()

        def keep(chunk: bytes) -> None:
            opening.extend(chunk[: _REFUSAL_BYTES - len(opening)])

        def judge() -> None:
            request, body = self._request, bytes(opening)
            request.on_error_read(decision.target.worker, status, body, time.monotonic())
            request.attempts.fault_of_reply(decision, status, body)

        await self._stream.relay_reply(keep, judge)

    def _worker_headers(self, decision: Decision) -> Forwarded:
        """A worker's key is never given out, since any caller of the picker could read it."""
        worker = decision.target.worker
        headers = for_worker(self._headers, worker, decision.rank_header)
        if worker.client and worker.client.key:
            workers_key = headers.pop(b"authorization")
            own = self._headers.get(b"authorization")
            if own or self._call.head.header(b"authorization") == workers_key:
                headers[b"authorization"] = own or workers_key
        return headers

    def _is_workers_reply(self, head: ReplyHead) -> bool:
        """Moves the load to the worker that answered. False if that is none of ours."""
        request = self._request
        if head.is_gateways_error:
            request.on_unattributed("gateway_error", time.monotonic())
            return False
        if head.served_by is None:
            return True
        why_not = EndpointSubset.of([head.served_by])
        is_as_picked = why_not(request.decision.target.worker) is None
        return is_as_picked or request.on_rerouted(why_not, time.monotonic())
