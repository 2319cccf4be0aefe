"""Which headers pass between a client and a worker."""

from starlette.types import Scope

from api.http.asgi import Headers
from router.fleet.worker import RANK_HEADER, Worker
from router.policy.decision import Decision

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
# Accept-Encoding goes so that the reply's usage can be read on the side.
_NOT_FORWARDED = _HOP_BY_HOP | {b"host", b"content-length", b"expect", b"accept-encoding"}
# These choose a rank, or an address that an engine's sidecar then connects to.
_STEERING = (
    b"x-kvrouter-",
    b"x-data-parallel-",
    b"x-prefiller-",
    b"x-encoder-",
    b"x-gateway-destination-",
    b"x-kv-cache-source-",
    b"x-override-bootstrap-",
    b"x-override-disagg-",
    b"x-override-routed-",
)
_CREDENTIALS = (b"authorization", b"x-api-key")


def _named_in_connection(headers: Headers) -> list[bytes]:
    """`Connection` names further headers that are meant for one hop only."""
    values = [value.lower() for name, value in headers if name == b"connection"]
    return [name.strip() for value in values for name in value.split(b",")]


def forwardable(
    scope: Scope, drop_credentials: bool, request_id: str, is_json: bool = True
) -> dict[str, str]:
    given: Headers = scope["headers"]
    named = _named_in_connection(given)
    headers: dict[str, str] = {}
    for name, value in given:
        if (
            name in _NOT_FORWARDED
            or name in named
            or name.replace(b"_", b"-").startswith(_STEERING)
        ):
            continue
        if not (drop_credentials and name in _CREDENTIALS):
            key, text = name.decode("latin-1"), value.decode(errors="replace")
            headers[key] = f"{headers[key]}, {text}" if key in headers else text
    if not headers.get("x-request-id"):
        headers["x-request-id"] = request_id
    if is_json and "json" not in headers.get("content-type", ""):
        headers["content-type"] = "application/json"
    return headers


def with_key(forwarded: dict[str, str], worker: Worker) -> dict[str, str]:
    headers, client = dict(forwarded), worker.client
    if client and client.key:
        headers.pop("x-api-key", None)
        headers["authorization"] = f"Bearer {client.key}"
    return headers


def for_worker(forwarded: dict[str, str], decision: Decision) -> dict[str, str]:
    headers = with_key(forwarded, decision.target.worker)
    if rank := decision.rank_header:
        headers[RANK_HEADER] = rank
    return headers


def from_worker(replied: Headers, worker: Worker, request_id: str) -> list[tuple[bytes, bytes]]:
    named = _named_in_connection(replied)
    headers = [
        (name, value)
        for name, value in replied
        if name not in _HOP_BY_HOP and name not in named and not name.startswith(b"x-kvrouter-")
    ]
    if all(name != b"x-request-id" for name, _ in headers):
        headers.append((b"x-request-id", request_id.encode()))
    headers.append((b"x-kvrouter-worker", worker.header_id))
    return headers


def for_client(
    replied: Headers, decision: Decision, request_id: str, held_seconds: float = 0.0
) -> list[tuple[bytes, bytes]]:
    headers = from_worker(replied, decision.target.worker, request_id)
    headers += [
        (b"x-kvrouter-overlap-tokens", b"%d" % (decision.prefill or decision).overlap_tokens),
        (b"x-kvrouter-reason", decision.reason.encode()),
    ]
    if held_seconds:
        headers.append((b"x-kvrouter-held-seconds", b"%.3f" % held_seconds))
    if decision.prefill:
        headers.append((b"x-kvrouter-prefill-worker", decision.prefill.target.worker.header_id))
    return headers


def log_fields(forwarded: dict[str, str]) -> dict[str, str | None]:
    """What ties a log line to the client's request."""
    return {
        "request_id": forwarded["x-request-id"][:200],
        "traceparent": forwarded.get("traceparent", "")[:200] or None,
    }
