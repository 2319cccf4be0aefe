"""Reads and writes the headers and metadata in ext_proc's messages."""

from typing import Any

from api.picker import ext_proc_pb2 as pb
from api.server.head import Headers

# The gateway frames each of its connections itself, so these headers are left to it.
_FRAMING = frozenset(b"host content-length transfer-encoding connection te expect".split())


def metadata_value(message: pb.ProcessingRequest, namespace: str, key: str) -> Any:
    fields = message.metadata_context.filter_metadata.get(namespace)
    return fields[key] if fields is not None and key in fields else None


def split_headers(message: pb.HttpHeaders) -> tuple[dict[str, bytes], Headers]:
    """Returns HTTP/2's pseudo-headers, such as `:path`, and then the others."""
    pseudo = {}
    headers = []
    for header in message.headers.headers:
        value = header.raw_value or header.value
        if header.key.startswith(":"):
            pseudo[header.key] = value
        else:
            headers.append((header.key.lower().encode(), value))
    return pseudo, headers


def replace_headers(mutation: pb.HeaderMutation, given: Headers, wanted: Headers) -> None:
    """Fills `mutation` with the changes that turn `given` into `wanted`."""
    before = _joined(given)
    after = _joined(wanted)
    dropped = before.keys() - after.keys() - _FRAMING
    mutation.remove_headers.extend(name.decode() for name in dropped)
    for name, value in after.items():
        if before.get(name) != value:
            _set_header(mutation, name, value)


def _joined(headers: Headers) -> dict[bytes, bytes]:
    joined: dict[bytes, bytes] = {}
    for name, value in headers:
        joined[name] = joined[name] + b", " + value if name in joined else value
    return joined


def _set_header(mutation: pb.HeaderMutation, name: bytes, value: bytes) -> None:
    option = mutation.set_headers.add(append_action=pb.OVERWRITE_IF_EXISTS_OR_ADD)
    option.header.key = name.decode()
    option.header.raw_value = value
