"""Which headers pass between a client and a worker."""

import secrets
from collections.abc import Collection

from api.server.head import Headers, RequestHead, id_headers
from router.fleet.worker import RANK_HEADER, Worker
from router.scheduling.decision import Decision

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
# Accept-Encoding goes so that the reply's usage can be read on the side.
_NOT_FORWARDED = _HOP_BY_HOP | {b"host", b"content-length", b"expect", b"accept-encoding"}
_NOT_RELAYED = _HOP_BY_HOP | {b"date"}  # The server that answers the client adds its own.
# These choose a rank, a request's id, or an address that an engine then connects to.
_STEERING = (
    b"x-kvrouter-",
    b"x-data-parallel-",
    b"x-prefiller-",
    b"x-encoder-",
    b"x-gateway-destination-",
    b"x-kv-cache-source-",
    b"x-override-",
    b"x-sgl-supernode-",
    b"x-body-compressed",  # SGLang would unpack a body other than the one that was checked.
)
_RANK_HEADER = RANK_HEADER.encode()
REQUEST_ID = b"x-request-id"
Forwarded = dict[bytes, bytes]


def _for_one_hop(headers: Headers, always: frozenset[bytes]) -> frozenset[bytes]:
    """`Connection` names further headers that are meant for one hop only."""
    for name, value in headers:
        if name == b"connection":
            always = always.union(map(bytes.strip, value.lower().split(b",")))
    return always


def _forwardable(given: Headers) -> Forwarded:
    dropped = _for_one_hop(given, _NOT_FORWARDED)
    headers: Forwarded = {}
    for name, value in given:
        if name not in dropped and not name.replace(b"_", b"-").startswith(_STEERING):
            headers[name] = headers[name] + b", " + value if name in headers else value
    return headers


def from_client(
    head: RequestHead,
    drop_credentials: bool,
    request_id: str,
    is_json: bool = True,
    withheld: Collection[bytes] = (),
) -> Forwarded:
    headers = _forwardable(head.headers)
    if drop_credentials:
        headers.pop(b"authorization", None)
        headers.pop(b"x-api-key", None)
    for name in withheld:
        headers.pop(name, None)
    if not headers.get(REQUEST_ID):
        # The router's id for a request is the client's own, if it sent one.
        own_id = secrets.token_hex(16) if REQUEST_ID in withheld else request_id
        headers[REQUEST_ID] = own_id.encode()
    if is_json and b"json" not in headers.get(b"content-type", b""):
        headers[b"content-type"] = b"application/json"
    return headers


def for_worker(forwarded: Forwarded, worker: Worker, rank: str | None = None) -> Forwarded:
    headers = forwarded.copy()
    if worker.client and worker.client.key:
        headers.pop(b"x-api-key", None)
        headers[b"authorization"] = b"Bearer " + worker.client.key.encode()
    if rank:
        headers[_RANK_HEADER] = rank.encode()
    return headers


def from_worker(replied: Headers, worker: Worker, request_id: bytes) -> list[tuple[bytes, bytes]]:
    names = dict(replied)
    dropped = _for_one_hop(replied, _NOT_RELAYED) if b"connection" in names else _NOT_RELAYED
    headers = [
        pair
        for pair in replied
        if pair[0] not in dropped and not pair[0].startswith(b"x-kvrouter-")
    ]
    for pair in id_headers(names.get(REQUEST_ID, request_id)):
        if pair[0] not in names or pair[0] in dropped:
            headers.append(pair)
    headers.append((b"x-kvrouter-worker", worker.header_id))
    return headers


def for_client(
    replied: Headers, decision: Decision, request_id: bytes, held_seconds: float = 0.0
) -> list[tuple[bytes, bytes]]:
    headers = from_worker(replied, decision.target.worker, request_id)
    headers += (
        (b"x-kvrouter-overlap-tokens", b"%d" % decision.first_leg.overlap_tokens),
        (b"x-kvrouter-reason", decision.reason.encode()),
    )
    if held_seconds:
        headers.append((b"x-kvrouter-held-seconds", b"%.3f" % held_seconds))
    if decision.pull:
        headers.append((b"x-kvrouter-source-worker", decision.pull.source.worker.header_id))
    if decision.prefill:
        headers.append((b"x-kvrouter-prefill-worker", decision.prefill.target.worker.header_id))
    return headers


def log_fields(forwarded: Forwarded) -> dict[str, str | None]:
    """What ties a log line to the client's request."""
    return {
        "request_id": forwarded[REQUEST_ID].decode(errors="replace")[:200],
        "traceparent": forwarded.get(b"traceparent", b"").decode(errors="replace")[:200] or None,
    }
