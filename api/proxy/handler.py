"""The proxy's routes. `Proxy.forward` is a request's whole path, from its body to its reply."""

import time
from collections.abc import Iterator
from functools import partial

from api.proxy.headers import from_client, log_fields
from api.proxy.relay import Relay
from api.proxy.upstream import Upstream
from api.server.access import Access
from api.server.call import Call
from api.server.channel import ClientWatch
from api.server.max_wait import max_wait_of
from api.server.routes import Endpoint
from router.engines.apis import APIS, Api
from router.requests.request import Request
from router.service.service import Service
from router.tasks import let_others_catch_up

_CHAT = {"model": "my-model", "messages": [{"role": "user", "content": "Hello"}]}
_EXAMPLES = {
    "chat": _CHAT,
    "completions": {"model": "my-model", "prompt": "Hello"},
    "responses": {"model": "my-model", "input": "Hello"},
    "messages": _CHAT | {"max_tokens": 64},
    "embeddings": {"model": "my-model", "input": "Hello"},
    "vllm_generate": {"model": "my-model", "token_ids": [1, 2, 3], "sampling_params": {}},
    "sglang_generate": {"input_ids": [1, 2, 3]},
}


class Proxy:
    """Moves a request's bytes to a worker and the reply's bytes back. It holds no rule."""

    def __init__(self, service: Service, access: Access, upstream: Upstream) -> None:
        self._parser = service.parser
        self._parts = service.requests
        self._new_relay = partial(Relay, upstream)
        self._access = access

    def endpoints(self) -> Iterator[Endpoint]:
        for path, api in APIS.items():
            yield Endpoint(
                "POST",
                path,
                partial(self.forward, api),
                "Forwarded unchanged to the best worker",
                label=api.name,
                tag="Proxy",
                in_picker=True,
                forwards=True,
                body=None if api.reads_as == "form" else {"type": "object"},
                example=_EXAMPLES.get(api.name),
                has_our_errors=False,
            )

    async def forward(self, api: Api, call: Call) -> int:
        """Parse the body, wait for a worker, relay its reply, and try another if it fails."""
        arrived_at = time.monotonic()
        record = call.record
        max_wait = max_wait_of(call.head, self._parts.scheduler.options)
        with ClientWatch(call.channel):
            tenant = self._access.tenant_of(call.head)
            if api.reads_as == "form":
                content_type = call.head.header(b"content-type", b"").decode("latin-1")
                parsed = self._parser.parse_form(api, call.body, content_type, tenant)
            else:
                parsed = await self._parser.parse(api, call.body, tenant, call.memory)
            if parsed.salted_body:
                call.body = parsed.salted_body
                parsed.salted_body = None
            call.keep_only(parsed.memory_bytes)
            record.on_parsed(parsed.question, time.monotonic())
            await let_others_catch_up()
            # The router's own keys stay here. Any other may be the engine's, and goes on.
            has_our_key = bool(self._access.keys_held(call.head))
            if parsed.own_id and not call.head.header(b"x-request-id"):
                record.id = parsed.own_id  # The engine prefers the header to the body's field.
            headers = from_client(
                call.head, has_our_key, record.id, api.reads_as != "form", parsed.withheld_headers
            )
            # Behind a gateway, the picker's relay moves the bytes, and makes only one attempt.
            relay: Relay = (call.channel.new_relay or self._new_relay)(call, headers)
            return await relay.serve(
                Request(
                    self._parts,
                    relay.adapt(parsed),
                    arrived_at,
                    max_wait_seconds=max_wait,
                    record=record,
                    memory=call.memory,
                    log_fields=partial(log_fields, headers),
                )
            )
