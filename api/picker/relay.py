"""Carries one request through a gateway: names its worker, and watches the reply go by."""

import time

from api.http.call import Call
from api.picker.endpoints import EndpointSubset, endpoint_of
from api.picker.stream import GatewayStream, ReplyHead
from api.proxy.headers import REQUEST_ID, Forwarded, for_client, for_worker
from router.policy.decision import Decision
from router.scheduling.clock import WorkerLost, WorkerWatch
from router.scheduling.faults import Fault, fault_of_status
from router.scheduling.misrouting import REFUSALS
from router.scheduling.tracker import RequestTracker

_REFUSAL_BYTES = 2048


class GatewayRelay:
    """Owns one request's pick, and tells its tracker what the gateway reports of the reply."""

    def __init__(
        self, stream: GatewayStream, call: Call, headers: Forwarded, tracker: RequestTracker
    ) -> None:
        self._stream = stream
        self._call = call
        self._headers = headers
        self._tracker = tracker
        question = tracker.request.question
        question.why_unfit = EndpointSubset.of(stream.subset)
        question.may_split = False  # A gateway sends a request to one worker only.
        tracker.request.streams &= stream.shows_chunks

    async def attempt(self) -> int:
        """Serve the tracker's assignment. Retries are the gateway's, so this is the only one."""
        tracker = self._tracker
        try:
            with WorkerWatch(tracker, self._call.channel.task):
                return await self._relay()
        except WorkerLost as lost:
            if tracker.has_reply_begun:
                tracker.on_cut(str(lost), time.monotonic(), Fault.LOST)
            else:
                tracker.on_last_failure(lost.worker, str(lost), time.monotonic(), Fault.LOST)
            # An immediate response makes the gateway drop the worker, and cut a begun reply.
            raise tracker.error() from None

    async def _relay(self) -> int:
        stream = self._stream
        tracker = self._tracker
        decision = tracker.assignment.decision
        endpoint = str(endpoint_of(decision.target.worker))
        await stream.send_pick(endpoint, self._worker_headers(decision), self._call.body)
        self._call.drop_body(tracker.request.memory_bytes)
        head = await stream.read_reply_head()
        if not self._is_workers_reply(head):
            await stream.send_reply_head(head.headers)
            await stream.relay_reply(lambda chunk: None, lambda: None)
            return head.status
        decision = tracker.assignment.decision
        if fault := fault_of_status(head.status):
            why = f"it answered {head.status}"
            tracker.on_last_failure(decision.target.worker, why, time.monotonic(), fault)
        else:
            tracker.on_status(head.status)
        request_id = self._headers[REQUEST_ID]
        held_seconds = tracker.record.held_seconds(time.monotonic())
        await stream.send_reply_head(for_client(head.headers, decision, request_id, held_seconds))
        if head.status in REFUSALS:
            await self._relay_refusal(decision, head.status)
        else:
            await stream.relay_reply(tracker.on_chunk, lambda: tracker.on_end(time.monotonic()))
        return head.status

    async def _relay_refusal(self, decision: Decision, status: int) -> None:
        """This client gets the refusal even if the pick caused it, but later picks are mended."""
        opening = bytearray()

        def keep(chunk: bytes) -> None:
            opening.extend(chunk[: _REFUSAL_BYTES - len(opening)])

        def judge() -> None:
            self._tracker.fault_of_refusal(decision, status, bytes(opening))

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
        tracker = self._tracker
        if head.is_gateways_error:
            tracker.on_unattributed("gateway_error", time.monotonic())
            return False
        if head.served_by is None:
            return True
        why_not = EndpointSubset.of([head.served_by])
        is_as_picked = why_not(tracker.assignment.decision.target.worker) is None
        return is_as_picked or tracker.on_rerouted(why_not, time.monotonic())
