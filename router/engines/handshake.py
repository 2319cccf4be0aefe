"""The fields that join a prefill worker to a decoder: vLLM's for NIXL, and SGLang's.

Fields are kept as raw JSON, so all the others keep their order and their very bytes.
"""

import secrets

import msgspec
from msgspec import Raw, Struct

from indexer import DECODE_ERRORS
from router.engines.addresses import bracketed

_ASK_FOR_HANDOVER = Raw(
    b'{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,'
    b'"remote_block_ids":null,"remote_host":null,"remote_port":null}'
)
_NOT_FOR_ONE_TOKEN = ("stream_options", "min_tokens")
_ROOMS = 1 << 62
_fields = msgspec.json.Decoder(dict[str, Raw])


class _PrefillReply(Struct):
    kv_transfer_params: Raw = Raw(b"null")


def prefill_body(body: bytes) -> bytes:
    fields = {
        name: raw for name, raw in _fields.decode(body).items() if name not in _NOT_FOR_ONE_TOKEN
    }
    fields["stream"], fields["max_tokens"] = Raw(b"false"), Raw(b"1")
    if "max_completion_tokens" in fields:
        fields["max_completion_tokens"] = Raw(b"1")
    return msgspec.json.encode(fields | {"kv_transfer_params": _ASK_FOR_HANDOVER})


def decode_body(body: bytes, prefill_reply: bytes) -> bytes | None:
    """None if the prefill worker offered no hand-over."""
    try:
        handover = msgspec.json.decode(prefill_reply, type=_PrefillReply).kv_transfer_params
    except DECODE_ERRORS:
        return None
    if not bytes(handover).startswith(b"{"):
        return None
    return msgspec.json.encode(_fields.decode(body) | {"kv_transfer_params": handover})


def paired_body(
    body: bytes, host: str, port: int, rank: int, ranks: int, *, pins_rank: bool
) -> bytes:
    """What both of SGLang's workers get. They find each other by a room number that is new."""
    # Unless told otherwise, SGLang takes the room modulo its ranks for the prefill's rank.
    room = (1 + secrets.randbelow(_ROOMS // ranks)) * ranks + rank
    meeting = {
        "bootstrap_host": bracketed(host),
        "bootstrap_port": port,
        "bootstrap_room": room,
        "disagg_prefill_dp_rank": rank if pins_rank else None,
    }
    return msgspec.json.encode(_fields.decode(body) | meeting)
