"""Turns JSON into UTF-8, however it was saved."""

import json


def as_utf8(data: bytes) -> bytes:
    """Editors and shells on Windows save JSON with a byte-order mark, or as UTF-16."""
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding, errors="replace").encode()
