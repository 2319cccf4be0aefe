"""Forwards requests that do not run the model: counting tokens, and stored responses."""

import asyncio
from collections import Counter
from functools import partial

from api.http.access import Access
from api.http.call import Call
from api.http.channel import ClientWatch
from api.http.routes import Routes
from api.proxy.headers import REQUEST_ID, for_worker, from_client, from_worker
from api.proxy.reply import BadReply
from api.proxy.upstream import Upstream, why_failed
from router.core.errors import WorkerFailed
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.prompts.apis import TOKENIZER_ROUTES
from router.prompts.body import BodyParser
from router.responses.homes import ResponseHomes
from router.scheduling.faults import fault_of_status
from router.scheduling.unscheduled import home_unavailable, home_worker, tokenizing_workers

_STORED_RESPONSE = "/v1/responses/{response_id}"
_STORED_RESPONSE_ROUTES = (
    ("GET", _STORED_RESPONSE, "Fetch a stored response"),
    ("DELETE", _STORED_RESPONSE, "Delete a stored response"),
    ("POST", _STORED_RESPONSE + "/cancel", "Cancel a background response"),
)
_ID_PARAMETER = {
    "name": "response_id",
    "in": "path",
    "required": True,
    "schema": {"type": "string"},
}
_TOKENIZER_SILENCE_SECONDS = 30.0
# A background response can be fetched as a stream, which is silent while its request queues.
_STORED_SILENCE_SECONDS = 600.0


class UnscheduledProxy:
    """Moves the bytes of requests that bypass the scheduler."""

    def __init__(
        self,
        fleet: Fleet,
        parser: BodyParser,
        homes: ResponseHomes,
        upstream: Upstream,
        access: Access,
        fallbacks: Counter[str],
    ) -> None:
        self._fleet = fleet
        self._parser = parser
        self._homes = homes
        self._upstream = upstream
        self._fallbacks = fallbacks
        self._access = access

    def routes(self) -> Routes:
        routes = Routes("api", "stored_responses", in_picker=True, tags=["Proxy"])
        declare = partial(routes.plain, has_our_errors=False)
        for path, label in TOKENIZER_ROUTES.items():
            summary = "Forwarded unchanged to a worker of its model"
            declare("POST", path, self.to_any_worker, summary, label=label, body={"type": "object"})
        for method, path, summary in _STORED_RESPONSE_ROUTES:
            declare(method, path, self.to_home, summary, openapi={"parameters": [_ID_PARAMETER]})
        return routes

    async def to_any_worker(self, call: Call) -> int:
        with ClientWatch(call.channel):
            workers = tokenizing_workers(await self._parser.model_of(call.utf8, call.charge))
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
            worker = await home_worker(self._fleet, self._homes, call.path_id, owner)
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
                self._fallbacks["stream_cut"] += 1
                return 502  # The reply is never ended, so the client can tell that it was cut.
            channel.end(reply.take())
        return reply.status
