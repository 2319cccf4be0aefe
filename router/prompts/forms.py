"""Reads one small field of a multipart form, such as the `model` beside an audio file."""

from email.message import Message
from email.parser import BytesHeaderParser

from router.errors import BadInput

_MAX_PARTS = 64
_MAX_HEAD_BYTES = 4096
_MAX_VALUE_BYTES = 1024


def form_field(body: bytes, content_type: str, name: str) -> str | None:
    """The file's own bytes are skipped, and never copied."""
    header = Message()
    header["content-type"] = content_type
    boundary = header.get_boundary()
    if header.get_content_type() != "multipart/form-data" or not boundary:
        raise BadInput("bad_form", "Send this route a multipart/form-data body.")
    mark = b"--" + boundary.encode(errors="replace")
    start = body.find(mark)
    for _ in range(_MAX_PARTS):
        end = body.find(b"\r\n" + mark, start + len(mark))
        if start < 0 or end < 0:
            break
        opening = body[start + len(mark) : min(end, start + _MAX_HEAD_BYTES)]
        head, _, value = opening.partition(b"\r\n\r\n")
        fields = BytesHeaderParser().parsebytes(head.lstrip())
        if fields.get_param("name", header="content-disposition") == name:
            return value[:_MAX_VALUE_BYTES].decode(errors="replace")
        start = end + 2
    return None
