"""The field with which a request tells vLLM to pull its prefix from a peer's CPU tier."""

import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

FIELD = "kv_transfer_params"
FIXED_IN = "0.34"
"""Before this release, one pull from a stopped peer blocks an engine's later pulls."""
PEER_FIX = (
    "Start each engine with a CPU tier and a `p2p` tier, as docs/rolling-engines.md shows. The "
    "host and port of that tier must be exactly the worker's, and open to the other engines."
)


def transfer_params(host: str, port: int, rank: int) -> dict[str, Any]:
    """Each data-parallel rank listens on the given port plus its own number."""
    source = {
        "kv_request_id": secrets.token_hex(16),
        "remote_host": host,
        "remote_port": port + rank,
    }
    return {"remote_kv_source": source}


def has_own_transfer(fields: Mapping[str, object]) -> bool:
    """Whether the client arranges a transfer itself, which the router must leave as it is."""
    extras = fields.get("vllm_xargs")
    return bool(fields.get(FIELD)) or (isinstance(extras, dict) and FIELD in extras)


def pulling_body(body: bytes, params: Mapping[str, Any]) -> bytes:
    """For a strict JSON object with a prompt. Its other fields keep their bytes."""
    added = {FIELD: params}
    if FIELD.encode() in body:  # Some clients send it as null.
        return msgspec.json.encode(msgspec.json.decode(body, type=dict[str, Raw]) | added)
    view, end = memoryview(body), body.rindex(b"}")
    return b"".join([view[:end], b",", msgspec.json.encode(added)[1:-1], view[end:]])
