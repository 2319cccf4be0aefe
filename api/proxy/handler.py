"""The proxy's routes: runs an exchange for as long as its client stays."""

import asyncio
import time
from collections import Counter
from typing import Any

from api.http.access import Access
from api.http.asgi import CLIENT_LEFT, Call
from api.proxy.exchange import Exchange
from api.proxy.headers import forwardable
from api.proxy.request import APIS, read_request
from router.service.service import Service


class Proxy:
    def __init__(self, service: Service, access: Access, fallbacks: Counter[str]) -> None:
        self._service, self._access, self._fallbacks = service, access, fallbacks

    async def handle(self, call: Call) -> int:
        arrived_at, task = time.monotonic(), asyncio.current_task()
        assert task is not None
        watcher = asyncio.create_task(_cancel_when_client_leaves(call, task))
        try:
            request = await read_request(self._service, APIS[call.scope["path"]], call.body)
            # The router's own keys stay here. Any other may be the engine's, and goes on.
            forwarded = forwardable(call.scope, bool(self._access.keys_held(call.scope)))
            exchange = Exchange(
                self._service, call, request, forwarded, self._fallbacks, arrived_at
            )
            return await exchange.run()
        except asyncio.CancelledError:
            if watcher.done() and not task.uncancel():
                return CLIENT_LEFT
            raise
        finally:
            watcher.cancel()


async def _cancel_when_client_leaves(call: Call, task: asyncio.Task[Any]) -> None:
    while (await call.receive())["type"] != "http.disconnect":
        pass
    task.cancel()
