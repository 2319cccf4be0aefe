"""Carries one attempt over HTTP: the body to its worker, and the reply to the client."""

import asyncio
import logging
import time
from contextlib import suppress

from api.proxy.body import body_for
from api.proxy.headers import REQUEST_ID, Forwarded, for_client, for_worker, log_fields
from api.proxy.keep_alive import KeepAlive
from api.proxy.reply import Reply
from api.proxy.upstream import ConnectTimeout, NotConnected, Upstream, why_failed
from api.server.call import Call
from api.server.head import JSON_TYPE
from router.engines import handshake
from router.engines.streams import EventReader, StreamError
from router.errors import retry_after
from router.requests.driver import AttemptFailed, WholeReply, WorkerWatch, with_retries
from router.requests.faults import Fault, fault_of_error
from router.requests.parsed import ParsedRequest
from router.requests.reply import ReplyReader
from router.requests.request import Request
from router.scheduling.decision import Decision

log = logging.getLogger(__name__)
_LARGEST_KEPT_REPLY_BYTES = 16 << 20
# A stream's 200 is kept back this long, in case its first event is a refusal.
_OPENING_SECONDS = 1.0
_OPENING_BYTES = 2 << 20  # A response repeats its tools in each of three events before it fails.


class Relay:
    """Owns one request's connections to workers, and tells the request what happens on them."""

    _request: Request

    def __init__(self, upstream: Upstream, call: Call, headers: Forwarded) -> None:
        self._upstream = upstream
        self._call = call
        self._headers = headers
        self._keep_alive: KeepAlive | None = None
        self._has_reply_begun = False

    def adapt(self, parsed: ParsedRequest) -> ParsedRequest:
        """The request as this front end can carry it."""
        return parsed

    async def serve(self, request: Request) -> int:
        """Return the status that the client got, or the one that its stream's error stands for."""
        self._request = request
        try:
            outcome = await with_retries(request, self._attempt, self._on_held)
        finally:
            if self._keep_alive:
                self._keep_alive.stop()
        if isinstance(outcome, int):
            return outcome
        if outcome.status in (429, 503) and b"retry-after" not in dict(outcome.headers):
            outcome.headers.append(retry_after("worker_busy"))
        return self._call.channel.send(*outcome)

    def _on_held(self) -> None:
        request = self._request
        if request.parsed.streams and not self._keep_alive:
            waited = time.monotonic() - request.arrived_at
            api = request.parsed.api.name
            self._keep_alive = KeepAlive(self._call, api, self._headers[REQUEST_ID], waited)

    async def _attempt(self) -> int | WholeReply:
        request = self._request
        decision = request.decision
        if traceparent := request.record.traceparent:
            self._headers[b"traceparent"] = traceparent.encode()
        try:
            with WorkerWatch(request, self._call.channel.task):
                if decision.prefill:
                    return await self._split(decision, decision.prefill)
                return await self._relay(decision, body_for(request, self._call))
        except AttemptFailed as failure:
            if not self._has_reply_begun:
                raise
            request.on_cut(failure.worker, str(failure), failure.fault, time.monotonic())
            return 502  # The reply is never ended, so the client can tell that it was cut.

    async def _split(self, decision: Decision, prefill: Decision) -> int | WholeReply:
        # Each leg's body is a copy of the client's, and lives only until that leg is answered.
        self._call.keep_only(self._request.parsed.memory_bytes + len(self._call.body))
        if decision.target.worker.needs_prefiller:
            return await self._split_at_once(decision, prefill)
        return await self._split_in_turn(decision, prefill)

    async def _split_in_turn(self, decode: Decision, prefill: Decision) -> int | WholeReply:
        """vLLM's prefill worker answers with what the decoder needs to fetch its blocks."""
        reply = await self._prefill(prefill, handshake.prefill_body(self._call.body))
        if reply.status >= 300:
            return self._refused(reply)
        return await self._relay(decode, self._body_for_decoder(reply.body))

    async def _split_at_once(self, decode: Decision, prefill: Decision) -> int | WholeReply:
        """SGLang's workers wait for each other for minutes, so they start and fail together."""
        worker, rank = prefill.target.worker, prefill.target.rank
        place = (worker.spec.host, worker.bootstrap_port, rank, len(worker.targets))
        body = handshake.paired_body(self._call.body, *place, pins_rank=prefill.pins_rank)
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
        if self._has_reply_begun:
            raise AttemptFailed(prefill.target.worker, f"it answered {reply.status}", Fault.FAILED)
        return self._refused(reply)

    async def _prefill(self, leg: Decision, body: bytes) -> WholeReply:
        with await self._post(leg, body) as response:
            reply = await self._read_whole(response, leg)
        events = EventReader(self._request.parsed.api.name)
        events.feed(reply.body)  # SGLang's prefill worker streams too, if the client does.
        if events.error:
            return self._checked_event(events.error, leg)
        if reply.status < 300:
            self._request.on_prefill_reply(reply.body, time.monotonic())
        return reply

    def _body_for_decoder(self, prefill_reply: bytes) -> bytes:
        handed_over = handshake.decode_body(self._call.body, prefill_reply)
        if handed_over is None:
            self._request.on_no_handover(time.monotonic())
        return handed_over or self._call.body

    async def _post(self, leg: Decision, body: bytes) -> Reply:
        worker = leg.target.worker
        headers = for_worker(self._headers, worker, leg.rank_header)
        body = self._request.parsed.api.with_rank(body, leg.rank_header)
        request = (worker.spec.url or "", self._call.head, headers, body)
        try:
            try:
                return await self._upstream.request(*request)
            except ConnectTimeout:
                if not self._request.may_reconnect(worker):
                    raise
                return await self._upstream.request(*request)
        except OSError as error:
            cause = error.cause if isinstance(error, NotConnected) else error
            fault = fault_of_error(cause, was_sent=not isinstance(error, NotConnected))
            raise AttemptFailed(worker, why_failed(error), fault) from None

    def _reply_headers(self, response: Reply) -> list[tuple[bytes, bytes]]:
        decision = self._request.decision
        held_seconds = self._request.record.earlier_held_seconds
        return for_client(response.headers, decision, self._headers[REQUEST_ID], held_seconds)

    async def _read_whole(self, response: Reply, leg: Decision) -> WholeReply:
        """Raises `AttemptFailed`, with the reply, if it is not one for the client."""
        worker = leg.target.worker
        try:
            body = await response.read(_LARGEST_KEPT_REPLY_BYTES)
        except OSError as error:
            raise AttemptFailed(worker, why_failed(error), Fault.FAILED) from None
        reply = WholeReply(response.status, body, self._reply_headers(response))
        self._check(reply, leg)
        return reply

    def _check(self, reply: WholeReply, leg: Decision) -> None:
        if reply.status < 400:
            return
        request, worker = self._request, leg.target.worker
        why = request.on_error_read(worker, reply.status, reply.body, time.monotonic())
        if fault := request.attempts.fault_of_reply(leg, reply.status, reply.body):
            raise AttemptFailed(worker, why, fault, reply)

    def _checked_event(self, error: StreamError, leg: Decision) -> WholeReply:
        headers = for_client([JSON_TYPE], self._request.decision, self._headers[REQUEST_ID])
        self._check(reply := WholeReply(*error, headers), leg)
        return reply

    def _refused(self, reply: WholeReply) -> WholeReply:
        self._request.on_refusal(reply.status, time.monotonic())
        return reply

    async def _relay(self, decision: Decision, body: bytes) -> int | WholeReply:
        request = self._request
        # Leaving this block early closes the connection, which is what stops the engine.
        with await self._post(decision, body) as response:
            status = response.status
            if status >= 300:
                return self._refused(await self._read_whole(response, decision))
            del body
            reader = request.on_reply()
            try:
                first = await self._read_opening(response, reader) if reader.is_opening else b""
                self._begin_reply()
                channel, headers = self._call.channel, self._reply_headers(response)
                if is_whole := response.is_whole:
                    last = response.take()
                else:
                    channel.begin(status, headers)
                    if first:
                        channel.write(first)
                    last = await self._pass_chunks(response, reader)
            except OSError as error:
                worker = decision.target.worker
                raise AttemptFailed(worker, why_failed(error), Fault.FAILED) from None
        # The last chunk goes last, since a client that has it may ask what the reply taught us.
        if last:
            reader.feed(last)
        request.on_end(time.monotonic())
        if is_whole:
            channel.send(status, first + last, headers)
        else:
            channel.end(last)
        if log.isEnabledFor(logging.DEBUG):
            worker_id = decision.target.worker.id
            fields = {"worker": worker_id, "status": status, "reason": decision.reason}
            extra = log_fields(self._headers) | fields
            log.debug("Proxied %s", request.parsed.api.name, extra=extra)
        return reader.error.status if reader.error else status

    async def _read_opening(self, response: Reply, reader: ReplyReader) -> bytes:
        """A stream's first events. Raises `AttemptFailed` if they are a refusal worth a retry."""
        first = response.take()
        reader.feed(first)
        # A held stream may wait longer, since its keep-alive speaks meanwhile.
        with suppress(TimeoutError):
            async with asyncio.timeout(None if self._keep_alive else _OPENING_SECONDS):
                while reader.is_opening and not response.is_whole and len(first) < _OPENING_BYTES:
                    await response.progress()
                    reader.feed(chunk := response.take())
                    first += chunk
        if reader.error:
            self._checked_event(reader.error, self._request.decision)
        return first

    def _begin_reply(self) -> None:
        """The client is about to get this worker's reply, so there will be no retry."""
        self._has_reply_begun = True
        self._call.drop_body(self._request.parsed.memory_bytes)
        if self._keep_alive:
            self._keep_alive.stop()

    async def _pass_chunks(self, response: Reply, reader: ReplyReader) -> bytes:
        """Return the last chunk unsent."""
        feed, channel = reader.feed, self._call.channel
        write = channel.write

        def pass_on(chunk: bytes) -> bool:
            feed(chunk)
            return write(chunk)

        return await response.stream(pass_on, channel.drain)
