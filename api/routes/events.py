"""`POST /v1/workers/{id}/events`."""

from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct

from api.http.asgi import Call, as_utf8, header, send_bytes
from indexer.events.decode import BadBatch, decode_batch, decode_json_batch
from indexer.events.model import Batch
from router.core.errors import BadInput
from router.service.service import Service

PREFIX, SUFFIX = "/v1/workers/", "/events"
_MAX_EPOCH_LENGTH = 256
_MSGPACK_ARRAYS = (*range(0x90, 0xA0), 0xDC, 0xDD)


class PushAnswer(Struct):
    applied: int
    skipped: int


async def push(service: Service, call: Call) -> int:
    id = call.scope["path"].removeprefix(PREFIX).removesuffix(SUFFIX)
    await service.registry.find(id)
    query = dict(parse_qsl(call.scope["query_string"].decode("latin-1"), keep_blank_values=True))
    seq, epoch = query.get("seq"), query.get("epoch")
    if seq is not None and not (seq.isdecimal() and len(seq) <= 20 and int(seq) < 2**64):
        raise BadInput("bad_seq", "`seq` must be a whole number from 0 to 2^64 - 1.")
    if epoch is not None and len(epoch) > _MAX_EPOCH_LENGTH:
        raise BadInput("bad_epoch", f"`epoch` must have at most {_MAX_EPOCH_LENGTH} characters.")
    outcome = await service.push(id, _decode(call), None if seq is None else int(seq), epoch)
    return await send_bytes(call.send, 200, msgspec.json.encode(PushAnswer(*outcome)))


def _decode(call: Call) -> Batch:
    """The first byte tells the two forms apart, so a forgotten Content-Type does no harm."""
    says_msgpack = b"msgpack" in (header(call.scope, b"content-type") or b"")
    try:
        if call.body and (
            call.body[0] in _MSGPACK_ARRAYS or (says_msgpack and call.body[:1] != b"[")
        ):
            return decode_batch(call.body)
        return decode_json_batch(as_utf8(call.body))
    except BadBatch as error:
        raise BadInput("bad_batch", str(error)) from None
