"""Forwards requests that do not run the model: counting tokens, and stored responses."""

import asyncio
from collections.abc import Iterator
from functools import partial

from api.proxy.headers import REQUEST_ID, for_worker, from_client, from_worker
from api.proxy.reply import BadReply
from api.proxy.upstream import Upstream, why_failed
from api.server.access import Access
from api.server.call import Call
from api.server.channel import ClientWatch
from api.server.routes import Endpoint
from router.engines.apis import TOKENIZER_ROUTES
from router.errors import WorkerFailed
from router.fleet.worker import Worker
from router.requests.faults import fault_of_status
from router.requests.unscheduled import home_worker, tokenizing_workers
from router.scheduling.candidates import home_unavailable
from router.service.service import Service

_STORED_RESPONSE = "/v1/responses/{response_id}"
_STORED_RESPONSE_ROUTES = (
    ("GET", _STORED_RESPONSE, "Fetch a stored response"),
    ("DELETE", _STORED_RESPONSE, "Delete a stored response"),
    ("POST", _STORED_RESPONSE + "/cancel", "Cancel a background response"),
)
_TOKENIZER_SILENCE_SECONDS = 30.0
# A background response can be fetched as a stream, which is silent while its request queues.
_STORED_SILENCE_SECONDS = 600.0


class UnscheduledProxy:
    """Moves the bytes of requests that bypass the scheduler."""

    def __init__(self, service: Service, access: Access, upstream: Upstream) -> None:
        self._service = service
        self._access = access
        self._upstream = upstream

    def endpoints(self) -> Iterator[Endpoint]:
        proxied = partial(Endpoint, tag="Proxy", in_picker=True, has_our_errors=False)
        for path, label in TOKENIZER_ROUTES.items():
            summary = "Forwarded unchanged to a worker of its model"
            yield proxied("POST", path, self.to_any_worker, summary, label, body={"type": "object"})
        for method, path, summary in _STORED_RESPONSE_ROUTES:
            yield proxied(method, path, self.to_home, summary, "stored_responses")

    async def to_any_worker(self, call: Call) -> int:
        with ClientWatch(call.channel):
            workers = tokenizing_workers(
                await self._service.parser.model_of(call.body, call.memory)
            )
            causes = []
            for worker in workers:
                is_last = worker is workers[-1]
                try:
                    return await self._relay(call, worker, _TOKENIZER_SILENCE_SECONDS, is_last)
                except OSError as error:
                    causes.append(f"{worker.id}: {why_failed(error)}")
        raise WorkerFailed("worker_failed", f"No worker answered ({'; '.join(causes)}).")

    async def to_home(self, call: Call) -> int:
        with ClientWatch(call.channel):
            owner = self._access.tenant_of(call.head).name
            worker = await home_worker(
                self._service.fleet, self._service.homes, call.path_id, owner
            )
            try:
                return await self._relay(call, worker, _STORED_SILENCE_SECONDS, is_last=True)
            except OSError as error:
                raise home_unavailable(worker.id, f"not answering ({why_failed(error)})") from None

    async def _relay(self, call: Call, worker: Worker, silence: float, is_last: bool) -> int:
        """Raises `OSError` if the client has seen nothing, so that another worker may be tried."""
        channel = call.channel
        headers = from_client(call.head, bool(self._access.keys_held(call.head)), call.record.id)
        async with asyncio.timeout(silence):
            reply = await self._upstream.request(
                worker.spec.url or "", call.head, for_worker(headers, worker), call.body
            )
        with reply:
            if fault_of_status(reply.status) and not is_last:
                raise BadReply(f"it answered {reply.status}")
            channel.begin(reply.status, from_worker(reply.headers, worker, headers[REQUEST_ID]))
            try:
                while not reply.is_whole:
                    if channel.write(reply.take()):
                        # `wait_for` loses a cancellation that comes together with a chunk.
                        async with asyncio.timeout(silence):
                            await reply.progress()
                    else:
                        await channel.drain()
            except OSError:
                self._service.history.fallbacks["stream_cut"] += 1
                return 502  # The reply is never ended, so the client can tell that it was cut.
            channel.end(reply.take())
        return reply.status
