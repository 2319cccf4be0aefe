"""Forwards requests that do not run the model: counting tokens, and stored responses."""

from functools import partial

import aiohttp
from yarl import URL

from api.http.access import Access
from api.http.asgi import Call
from api.http.departure import while_client_stays
from api.http.routes import Routes
from api.proxy.headers import forwardable, from_worker, with_key
from router.core.errors import WorkerFailed
from router.fleet.client import CONNECT_SECONDS, describe
from router.fleet.fleet import Fleet
from router.fleet.worker import Worker
from router.prompts.apis import TOKENIZER_ROUTES
from router.prompts.body import BodyParser
from router.responses.homes import ResponseHomes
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
_TOKENIZER_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=30)
# A background response can be fetched as a stream, which is silent while its request queues.
_STORED_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=600)
_CONNECTION_ERRORS = (aiohttp.ClientError, OSError)


class UnscheduledProxy:
    """Moves the bytes of requests that bypass the scheduler."""

    def __init__(
        self,
        fleet: Fleet,
        parser: BodyParser,
        homes: ResponseHomes,
        http: aiohttp.ClientSession,
        access: Access,
    ) -> None:
        self._fleet = fleet
        self._parser = parser
        self._homes = homes
        self._http = http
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
        with while_client_stays(call):
            workers = tokenizing_workers(await self._parser.model_of(call.utf8, call.charge))
            causes = []
            for worker in workers:
                try:
                    response = await self._send(call, worker, _TOKENIZER_TIMEOUT)
                except _CONNECTION_ERRORS as error:
                    causes.append(f"{worker.id}: {describe(error)}")
                    continue
                async with response:
                    if response.status < 500 or worker is workers[-1]:
                        return await _relay(call, worker, response)
                causes.append(f"{worker.id}: it answered {response.status}")
        raise WorkerFailed("worker_failed", f"No worker answered ({'; '.join(causes)}).")

    async def to_home(self, call: Call) -> int:
        scope = call.scope
        with while_client_stays(call):
            owner = self._access.tenant_of(scope).name
            response_id = scope["path_params"]["response_id"]
            worker = await home_worker(self._fleet, self._homes, response_id, owner)
            try:
                response = await self._send(call, worker, _STORED_TIMEOUT)
            except _CONNECTION_ERRORS as error:
                raise home_unavailable(worker.id, f"not answering ({describe(error)})") from None
            async with response:
                return await _relay(call, worker, response)

    async def _send(
        self, call: Call, worker: Worker, timeout: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        scope = call.scope
        headers = forwardable(scope, bool(self._access.keys_held(scope)), call.record.id)
        query = scope["query_string"].decode("latin-1")
        return await self._http.request(
            scope["method"],
            URL(f"{worker.spec.url}{scope['path']}{'?' if query else ''}{query}", encoded=True),
            data=call.body or None,
            headers=with_key(headers, worker),
            timeout=timeout,
            allow_redirects=False,
        )


async def _relay(call: Call, worker: Worker, response: aiohttp.ClientResponse) -> int:
    replied = [(name.lower(), value) for name, value in response.raw_headers]
    headers = from_worker(replied, worker, call.record.id)
    await call.send({"type": "http.response.start", "status": response.status, "headers": headers})
    try:
        async for chunk in response.content.iter_any():
            await call.send({"type": "http.response.body", "body": chunk, "more_body": True})
    except _CONNECTION_ERRORS:
        return 502  # With no closing chunk the server drops the connection, so the client can tell.
    await call.send({"type": "http.response.body", "body": b""})
    return response.status
