"""The proxy's routes. `Proxy.forward` is a request's whole path, from its body to its reply."""

import time
from functools import partial

from api.http.access import Access
from api.http.call import Call
from api.http.channel import ClientWatch
from api.http.routes import Routes
from api.proxy.headers import from_client, log_fields
from api.proxy.relay import AttemptFailed, Relay, WholeReply
from api.proxy.upstream import Upstream
from router.core.errors import NotFound, Unavailable
from router.core.tasks import let_others_catch_up
from router.prompts.apis import APIS, Api
from router.prompts.body import BodyParser
from router.scheduling.clock import assigned
from router.scheduling.tracker import RequestTracker, TrackerDependencies

_CHAT = {"model": "my-model", "messages": [{"role": "user", "content": "Hello"}]}
_EXAMPLES = {
    "chat": _CHAT,
    "completions": {"model": "my-model", "prompt": "Hello"},
    "responses": {"model": "my-model", "input": "Hello"},
    "messages": _CHAT | {"max_tokens": 64},
    "embeddings": {"model": "my-model", "input": "Hello"},
}


class Proxy:
    """Moves a request's bytes to a worker and the reply's bytes back. It holds no rule."""

    def __init__(
        self,
        parser: BodyParser,
        tracking: TrackerDependencies,
        upstream: Upstream,
        access: Access,
    ) -> None:
        self._parser = parser
        self._tracking = tracking
        self._new_relay = partial(Relay, upstream)
        self._access = access

    def routes(self) -> Routes:
        routes = Routes("api", in_picker=True, tags=["Proxy"])
        for path, api in APIS.items():
            routes.plain(
                "POST",
                path,
                partial(self.forward, api),
                "Forwarded unchanged to the best worker",
                label=api.name,
                forwards=True,
                body=None if api.reads_as == "form" else {"type": "object"},
                example=_EXAMPLES.get(api.name),
                has_our_errors=False,
            )
        return routes

    async def forward(self, api: Api, call: Call) -> int:
        """Parse the body, wait for a worker, relay its reply, and try another if it fails."""
        arrived_at = time.monotonic()
        record = call.record
        with ClientWatch(call.channel):
            tenant = self._access.tenant_of(call.head)
            if api.reads_as == "form":
                content_type = call.head.header(b"content-type", b"").decode("latin-1")
                request = self._parser.parse_form(api, call.body, content_type, tenant)
            else:
                request = await self._parser.parse(api, call.utf8, tenant, call.charge)
            if request.salted_body:
                call.body = call.utf8 = request.salted_body
                request.salted_body = None
            call.keep_only(request.memory_bytes)
            record.on_parsed(request.question, time.monotonic())
            await let_others_catch_up()
            # The router's own keys stay here. Any other may be the engine's, and goes on.
            has_our_key = bool(self._access.keys_held(call.head))
            headers = from_client(call.head, has_our_key, record.id, api.reads_as != "form")
            tracker = RequestTracker(
                self._tracking, request, arrived_at, partial(log_fields, headers), record
            )
            # Behind a gateway, the picker's relay moves the bytes, and makes only one attempt.
            new_relay = call.channel.new_relay or self._new_relay
            relay: Relay = new_relay(call, headers, tracker)
            last_reply: WholeReply | None = None
            try:
                while True:
                    try:
                        await assigned(tracker)
                    except (Unavailable, NotFound):
                        if not tracker.failures:
                            raise
                        break  # The failures say more than that no worker is left.
                    if record.traceparent:
                        headers[b"traceparent"] = record.traceparent.encode()
                    try:
                        return await relay.attempt()
                    except AttemptFailed as failure:
                        last_reply = failure.reply
                        now = time.monotonic()
                        if not tracker.on_failure(failure.worker, str(failure), now, failure.fault):
                            break
            finally:
                tracker.finish(time.monotonic())
            if last_reply is None:
                raise tracker.error()
            return call.channel.send(*last_reply)
