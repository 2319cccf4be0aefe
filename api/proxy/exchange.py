"""One client's request, from choosing a worker to the last byte of the reply."""

import logging
import time
from collections import Counter
from functools import partial
from typing import NamedTuple

import aiohttp
from yarl import URL

from api.http.asgi import Call, as_utf8, send_bytes
from api.proxy import handshake, headers
from api.proxy.request import ProxyRequest
from api.proxy.usage import IdReader, UsageReader
from router.core.errors import NotFound, Unavailable, WorkerFailed
from router.fleet.client import describe
from router.fleet.worker import Worker
from router.policy.decision import Decision
from router.scheduling.feedback import Usage, check_reply
from router.scheduling.ledger import Reservation
from router.service.service import Service

log = logging.getLogger(__name__)
_ATTEMPTS = 3
_LARGEST_KEPT_REPLY_BYTES = 16 << 20
_CONNECTION_ERRORS = (aiohttp.ClientError, OSError, TimeoutError)
_STREAM_FRAMING_EVENTS = 2  # the role comes first and [DONE] last


class _WholeReply(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class _AttemptFailed(Exception):
    """The client has seen nothing yet, so another worker may be tried."""

    def __init__(self, worker: Worker, why: str, reply: _WholeReply | None = None) -> None:
        super().__init__(why)
        self.worker, self.reply = worker, reply


class Exchange:
    def __init__(
        self,
        service: Service,
        call: Call,
        request: ProxyRequest,
        forwarded: dict[str, str],
        fallbacks: Counter[str],
        arrived_at: float,
    ) -> None:
        self._service, self._ledger, self._call = service, service.ledger, call
        self._request, self._forwarded = request, forwarded
        self._fallbacks, self._arrived_at = fallbacks, arrived_at
        self._was_served = False
        self._output_tokens: int | None = None

    async def run(self) -> int:
        question, failures = self._request.question, list[_AttemptFailed]()
        while len(failures) < _ATTEMPTS:
            try:
                reservation = await self._service.dispatcher.admit(
                    question, watched=self._request.streams
                )
            except (Unavailable, NotFound):
                if not failures:
                    raise
                break
            self._fallbacks["retried"] += bool(failures)
            try:
                return await self._attempt(reservation)
            except _AttemptFailed as failure:
                self._note_failure(failure.worker, str(failure))
                failures.append(failure)
                question.exclude = {*question.exclude, failure.worker.id}
            finally:
                self._ledger.close(
                    reservation,
                    time.monotonic(),
                    output_tokens=self._output_tokens,
                    failed=not self._was_served,
                )
        if reply := failures[-1].reply:
            return await send_bytes(self._call.send, reply.status, reply.body, reply.headers)
        causes = "; ".join(f"{failure.worker.id}: {failure}" for failure in failures)
        raise WorkerFailed("worker_failed", f"No worker answered ({causes}). Check their logs.")

    async def _attempt(self, reservation: Reservation) -> int:
        decision, body, lease = reservation.decision, self._call.body, reservation.lease
        assert decision is not None
        worker = decision.target.worker
        if worker.spec.role == "decode" and not worker.engine.splits_by_nixl:
            raise Unavailable(
                "split_unsupported",
                f"The proxy cannot drive {worker.engine.name}'s prefill and decode roles. "
                "Use /v1/route, which names both workers.",
            )
        if lease is None:
            return await self._relay(reservation, decision, body)
        reply = await self._prefill(lease, decision)
        if reply.status >= 300:
            return await send_bytes(self._call.send, reply.status, reply.body, reply.headers)
        handed_over = handshake.decode_body(as_utf8(body), reply.body)
        if handed_over is None:
            self._fallbacks["no_handover"] += 1
            self._ledger.close(lease, time.monotonic())
        return await self._relay(reservation, decision, handed_over or body)

    async def _prefill(self, lease: Reservation, whole: Decision) -> _WholeReply:
        assert lease.decision is not None
        batches = lease.target.stream.batches
        async with await self._send(
            lease.decision, handshake.prefill_body(as_utf8(self._call.body))
        ) as response:
            reply = await self._read_whole(response, lease.target.worker, whole)
        if reply.status < 300:
            self._ledger.first_token(lease, time.monotonic())
            reader = UsageReader()
            reader.feed(reply.body)
            self._learn(lease, reader.usage, batches)
        return reply

    async def _send(self, decision: Decision, body: bytes) -> aiohttp.ClientResponse:
        worker, scope = decision.target.worker, self._call.scope
        query = scope["query_string"].decode("latin-1")
        url = URL(f"{worker.spec.url}{scope['path']}{'?' if query else ''}{query}", encoded=True)
        sent = headers.for_worker(self._forwarded, decision)
        post = partial(self._service.http.post, url, data=body, headers=sent, allow_redirects=False)
        try:
            try:
                return await post()
            except aiohttp.ConnectionTimeoutError:
                # A burst can overflow the accept queue of a worker that is well. Nothing was sent.
                if not worker.health.passed_last_check:
                    raise
                self._fallbacks["reconnected"] += 1
                return await post()
        except _CONNECTION_ERRORS as error:
            raise _AttemptFailed(worker, describe(error)) from None

    async def _read_whole(
        self, response: aiohttp.ClientResponse, worker: Worker, decision: Decision
    ) -> _WholeReply:
        body = bytearray()
        try:
            while chunk := await response.content.readany():
                body += chunk
                if len(body) > _LARGEST_KEPT_REPLY_BYTES:
                    raise _AttemptFailed(worker, f"it answered {response.status} at great length")
        except _CONNECTION_ERRORS as error:
            raise _AttemptFailed(worker, describe(error)) from None
        relayed = headers.for_client(
            response.raw_headers, decision, self._forwarded["x-request-id"]
        )
        reply = _WholeReply(
            response.status, [h for h in relayed if h[0] != b"content-length"], bytes(body)
        )
        if response.status >= 500:
            raise _AttemptFailed(worker, f"it answered {response.status}", reply)
        return reply

    async def _relay(self, reservation: Reservation, decision: Decision, body: bytes) -> int:
        target, send = reservation.target, self._call.send
        batches = target.stream.batches
        # Leaving this block early closes the connection, which is what stops the engine.
        async with await self._send(decision, body) as response:
            status = response.status
            if status >= 500:
                await self._read_whole(response, target.worker, decision)
            relayed = headers.for_client(
                response.raw_headers, decision, self._forwarded["x-request-id"]
            )
            await send({"type": "http.response.start", "status": status, "headers": relayed})
            self._was_served = status < 300
            try:
                reader, last = await self._pass_body(response, reservation)
            except _CONNECTION_ERRORS as error:
                # With no closing chunk the server drops the connection, so the client can tell.
                self._fallbacks["stream_cut"] += 1
                self._note_failure(target.worker, f"its reply was cut: {describe(error)}")
                return 502
        if self._was_served:
            streamed = reader.events - _STREAM_FRAMING_EVENTS
            self._output_tokens = reader.usage.output_tokens or (streamed if streamed > 0 else None)
            # Blocks pulled from a prefill worker count as cached, and are not this one's hits.
            self._learn(reservation, None if decision.prefill else reader.usage, batches)
            self._record(decision)
        elif status == 401 and target.worker.client and target.worker.client.key:
            target.worker.health.request_refused = True
        await send({"type": "http.response.body", "body": last})
        if log.isEnabledFor(logging.DEBUG):
            fields = {"worker": target.worker.id, "status": status, "reason": decision.reason}
            log.debug("Proxied %s", self._request.api.name, extra=self._trace() | fields)
        return status

    async def _pass_body(
        self, response: aiohttp.ClientResponse, reservation: Reservation
    ) -> tuple[UsageReader, bytes]:
        """Return the last piece unsent: a client that has it may at once ask what we learnt."""
        content, send, api = response.content, self._call.send, self._request.api
        reader = UsageReader()
        ids = IdReader() if api.name == "responses" and self._was_served else None
        awaits_token = self._request.streams and self._was_served
        while chunk := await content.readany():
            if awaits_token and api.first_token_mark in chunk:
                awaits_token, now = False, time.monotonic()
                self._ledger.first_token(reservation, now)
                self._service.history.first_token_seconds.observe(now - self._arrived_at)
            if ids and (id := ids.feed(chunk)):
                self._service.homes.note(id, reservation.target.worker.id)
            reader.feed(chunk)
            if content.at_eof():
                return reader, chunk
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        return reader, b""

    def _learn(self, reservation: Reservation, usage: Usage | None, batches_before: int) -> None:
        request, worker = self._request, reservation.target.worker
        worker.health.request_succeeded()
        if usage is None:
            return
        usage = usage if request.is_comparable else Usage()
        check_reply(reservation, usage, batches_before, time.monotonic())
        counted_otherwise = usage.prompt_tokens not in (None, request.question.prompt.length)
        if request.local_text and counted_otherwise and not worker.removed and worker.model:
            self._service.prompts.reader.suspect(
                self._service.fleet.model(worker.model), request.local_text
            )

    def _record(self, decision: Decision) -> None:
        if recorder := self._service.recorder:
            arrived_at = time.time() - (time.monotonic() - self._arrived_at)
            recorder.note(decision.context.prompt, arrived_at, self._output_tokens or 0)

    def _note_failure(self, worker: Worker, why: str) -> None:
        fleet = self._service.fleet
        log.warning("Worker %s failed a request: %s", worker.id, why, extra=self._trace())
        if not worker.removed and worker.model:
            is_last = worker.spec.role != "prefill" and all(
                target.worker is worker for target in fleet.model(worker.model).servers
            )
            worker.health.request_failed(why, time.monotonic(), is_last=is_last)
            if not worker.health.up:
                fleet.changed()

    def _trace(self) -> dict[str, str | None]:
        return {
            "request_id": self._forwarded["x-request-id"][:200],
            "traceparent": self._forwarded.get("traceparent", "")[:200] or None,
        }
