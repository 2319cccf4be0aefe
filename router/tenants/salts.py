"""The cache salts that the router makes, and how one enters a body."""

import hmac
import json
import re

from indexer.events.extra_keys import SALT_TAG, multimodal_hash
from router.core.json_cost import field_spans

MIXED_PREFIX = "kvrouter-"
# vLLM refuses a salt of over 128 characters, or with `@`, `/`, a backslash or NUL.
_ENGINES_TAKE = re.compile(r"[^@/\\\x00]{1,128}")


def mixed(secret: str, salt: str) -> str:
    """A salt that only the holder of `secret` can work out."""
    key, message = (text.encode(errors="surrogatepass") for text in (secret, salt))
    return MIXED_PREFIX + hmac.digest(key, message, "sha256")[:16].hex()


def namespace_of(secret: str) -> str:
    """A tenant's salt as written, or its digest if an engine or the index would misread it."""
    is_plain = (
        secret.isascii()
        and _ENGINES_TAKE.fullmatch(secret)
        and multimodal_hash(secret) is None
        and not secret.startswith(SALT_TAG)
    )
    return secret if is_plain else mixed(secret, "")


async def with_salt(utf8: bytes, salt: str, *, replaces: bool) -> bytes:
    """The JSON object with this `cache_salt`. Every other byte stays as it was."""
    value = json.dumps(salt).encode()
    body = memoryview(utf8)
    if not replaces:
        end = utf8.rindex(b"}")
        comma = b"," if b'"' in utf8 else b""
        return b"".join([body[:end], comma, b'"cache_salt":', value, body[end:]])
    pieces: list[bytes | memoryview] = []
    kept_from = 0
    for span in await field_spans(utf8):  # A name may be escaped, and may come twice.
        if json.loads(utf8[span.start : span.colon]) == "cache_salt":
            pieces += [body[kept_from : span.colon + 1], value]
            kept_from = span.end
    return b"".join([*pieces, body[kept_from:]])
