"""Runs a FastAPI route, which speaks ASGI, on a request that a front end has read."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message

from api.http.call import Call
from api.http.channel import JSON_TYPE
from api.http.head import Headers, RequestHead

_HEAD = "kvrouter.head"


def head_of(request: Request) -> RequestHead:
    return request.scope[_HEAD]  # type: ignore[no-any-return]


async def run_asgi(app: ASGIApp, call: Call, **more_scope: Any) -> int:
    """Return the reply's status. A body is JSON whatever its Content-Type, as on plain routes."""
    head = call.head
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "method": head.method,
        "path": head.path,
        "query_string": head.query,
        "headers": [JSON_TYPE, *(pair for pair in head.headers if pair[0] != JSON_TYPE[0])],
        _HEAD: head,
        **more_scope,
    }
    messages = _AsgiMessages(call)
    await app(scope, messages.receive, messages.send)
    return messages.status


class _AsgiMessages:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._is_body_read = False
        self._unsent_headers: Headers | None = None
        self.status = 500

    async def receive(self) -> Message:
        if self._is_body_read:
            await asyncio.Future()  # These routes are brief, so none is told of a disconnect.
        self._is_body_read = True
        return {"type": "http.request", "body": self._call.utf8}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._unsent_headers = message["headers"]
            return
        channel = self._call.channel
        body = message.get("body", b"")
        is_last = not message.get("more_body")
        headers = self._unsent_headers
        self._unsent_headers = None
        if headers is not None:
            if is_last:
                channel.send(self.status, body, headers)
                return
            channel.begin(self.status, headers)
        if is_last:
            channel.end(body)
        elif not channel.write(body):
            await channel.drain()
