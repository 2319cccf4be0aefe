"""Carries one attempt over HTTP: the body to its worker, and the reply to the client."""

import asyncio
import logging
import time
from typing import NamedTuple

from api.http.call import Call
from api.proxy import handshake
from api.proxy.headers import REQUEST_ID, Forwarded, for_client, for_worker, log_fields
from api.proxy.reply import Reply
from api.proxy.upstream import ConnectTimeout, NotConnected, Upstream, why_failed
from router.fleet.worker import Worker
from router.policy.decision import Decision
from router.scheduling.clock import WorkerLost, WorkerWatch
from router.scheduling.faults import Fault, fault_of_error, fault_of_status
from router.scheduling.misrouting import REFUSALS
from router.scheduling.tracker import RequestTracker

log = logging.getLogger(__name__)
_LARGEST_KEPT_REPLY_BYTES = 16 << 20


class WholeReply(NamedTuple):
    status: int
    body: bytes
    headers: list[tuple[bytes, bytes]]


class AttemptFailed(Exception):
    """The client has seen nothing yet, so another worker may be tried."""

    def __init__(
        self, worker: Worker, why: str, fault: Fault, reply: WholeReply | None = None
    ) -> None:
        super().__init__(why)
        self.worker = worker
        self.fault = fault
        self.reply = reply


class Relay:
    """Owns one request's connections to workers, and tells its tracker what happens on them."""

    def __init__(
        self,
        upstream: Upstream,
        call: Call,
        headers: Forwarded,
        tracker: RequestTracker,
    ) -> None:
        self._upstream = upstream
        self._call = call
        self._headers = headers
        self._tracker = tracker

    async def attempt(self) -> int:
        """Serve the tracker's present assignment. Return the status that the client got."""
        tracker = self._tracker
        decision = tracker.assignment.decision
        try:
            try:
                with WorkerWatch(tracker, self._call.channel.task):
                    if decision.prefill:
                        return await self._split(decision, decision.prefill)
                    return await self._relay(decision, self._call.body)
            except WorkerLost as lost:
                raise AttemptFailed(lost.worker, str(lost), Fault.LOST) from None
        except AttemptFailed as failure:
            if not tracker.has_reply_begun:
                raise
            tracker.on_cut(str(failure), time.monotonic(), failure.fault, failure.worker)
            return 502  # The reply is never ended, so the client can tell that it was cut.

    async def _split(self, decision: Decision, prefill: Decision) -> int:
        # Each leg's body is a copy of the client's, and lives only until that leg is answered.
        self._call.keep_only(self._tracker.request.memory_bytes + len(self._call.utf8))
        if decision.target.worker.needs_prefiller:
            return await self._split_at_once(decision, prefill)
        return await self._split_in_turn(decision, prefill)

    async def _split_in_turn(self, decode: Decision, prefill: Decision) -> int:
        """vLLM's prefill worker answers with what the decoder needs to fetch its blocks."""
        reply = await self._prefill(prefill, handshake.prefill_body(self._call.utf8))
        if reply.status >= 300:
            return self._call.channel.send(*reply)
        return await self._relay(decode, self._body_for_decoder(reply.body))

    async def _split_at_once(self, decode: Decision, prefill: Decision) -> int:
        """SGLang's workers wait for each other for minutes, so they start and fail together."""
        body = handshake.paired_body(self._call.utf8, prefill)
        prefilling = asyncio.create_task(self._prefill(prefill, body))
        decoding = asyncio.create_task(self._relay(decode, body))
        del body
        try:
            await asyncio.wait((prefilling, decoding), return_when=asyncio.FIRST_COMPLETED)
            if decoding.done() or (reply := prefilling.result()).status < 300:
                return await decoding
        finally:
            for leg in (prefilling, decoding):
                if not leg.cancel() and not leg.cancelled():
                    leg.exception()  # Reading it keeps the second failure out of the log.
        if self._tracker.has_reply_begun:
            raise AttemptFailed(prefill.target.worker, f"it answered {reply.status}", Fault.FAILED)
        return self._call.channel.send(*reply)

    async def _prefill(self, leg: Decision, body: bytes) -> WholeReply:
        with await self._post(leg, body) as response:
            reply = await self._read_whole(response, leg)
        if reply.status < 300:
            self._tracker.on_prefill_reply(reply.body, time.monotonic())
        return reply

    def _body_for_decoder(self, prefill_reply: bytes) -> bytes:
        handed_over = handshake.decode_body(self._call.utf8, prefill_reply)
        if handed_over is None:
            self._tracker.on_no_handover(time.monotonic())
        return handed_over or self._call.body

    async def _post(self, leg: Decision, body: bytes) -> Reply:
        worker = leg.target.worker
        headers = for_worker(self._headers, worker, leg.rank_header)
        request = (worker.spec.url or "", self._call.head, headers, body)
        try:
            try:
                return await self._upstream.request(*request)
            except ConnectTimeout:
                if not self._tracker.may_reconnect(worker):
                    raise
                return await self._upstream.request(*request)
        except OSError as error:
            cause = error.cause if isinstance(error, NotConnected) else error
            fault = fault_of_error(cause, was_sent=not isinstance(error, NotConnected))
            raise AttemptFailed(worker, why_failed(error), fault) from None

    def _reply_headers(self, response: Reply) -> list[tuple[bytes, bytes]]:
        decision = self._tracker.assignment.decision
        held_seconds = self._tracker.record.earlier_held_seconds
        return for_client(response.headers, decision, self._headers[REQUEST_ID], held_seconds)

    async def _read_whole(self, response: Reply, leg: Decision) -> WholeReply:
        """Raises `AttemptFailed`, with the reply, if it is not one for the client."""
        worker = leg.target.worker
        try:
            body = await response.read(_LARGEST_KEPT_REPLY_BYTES)
        except OSError as error:
            raise AttemptFailed(worker, why_failed(error), Fault.FAILED) from None
        reply = WholeReply(response.status, body, self._reply_headers(response))
        fault = fault_of_status(reply.status)
        if reply.status in REFUSALS:
            fault = self._tracker.fault_of_refusal(leg, reply.status, body)
        if fault:
            raise AttemptFailed(worker, f"it answered {response.status}", fault, reply)
        return reply

    async def _relay(self, decision: Decision, body: bytes) -> int:
        tracker = self._tracker
        channel = self._call.channel
        # Leaving this block early closes the connection, which is what stops the engine.
        with await self._post(decision, body) as response:
            status = response.status
            if status in REFUSALS or fault_of_status(status):
                refusal = await self._read_whole(response, decision)
                tracker.on_status(status)
                return self._call.channel.send(*refusal)
            del body  # The client is about to get this reply, so there will be no retry.
            self._call.drop_body(tracker.request.memory_bytes)
            headers = self._reply_headers(response)
            tracker.on_status(status)
            if is_whole := response.is_whole:
                last = response.take()
            else:
                channel.begin(status, headers)
                last = await self._pass_chunks(response, decision)
        # The last chunk goes last, since a client that has it may ask what the reply taught us.
        if last:
            tracker.on_chunk(last)
        tracker.on_end(time.monotonic())
        if is_whole:
            channel.send(status, last, headers)
        else:
            channel.end(last)
        if log.isEnabledFor(logging.DEBUG):
            worker_id = decision.target.worker.id
            fields = {"worker": worker_id, "status": status, "reason": decision.reason}
            extra = log_fields(self._headers) | fields
            log.debug("Proxied %s", tracker.request.api.name, extra=extra)
        return status

    async def _pass_chunks(self, response: Reply, decision: Decision) -> bytes:
        """Return the last chunk unsent."""
        on_chunk = self._tracker.on_chunk
        write = self._call.channel.write

        def pass_on(chunk: bytes) -> bool:
            on_chunk(chunk)
            return write(chunk)

        try:
            return await response.stream(pass_on, self._call.channel.drain)
        except OSError as error:
            raise AttemptFailed(decision.target.worker, why_failed(error), Fault.FAILED) from None
