"""The cache salts that the router makes, and how one enters a body."""

import hmac
import re

import msgspec
from msgspec import Raw

from indexer.events.decode import DECODE_ERRORS
from indexer.events.extra_keys import SALT_TAG, multimodal_hash
from router.core.errors import BadInput

MIXED_PREFIX = "kvrouter-"
# vLLM refuses a salt of over 128 characters, or with `@`, `/`, a backslash or NUL.
_ENGINES_TAKE = re.compile(r"[^@/\\\x00]{1,128}")
_fields = msgspec.json.Decoder(dict[str, Raw])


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


def with_salt(utf8: bytes, salt: str, *, replaces: bool) -> bytes:
    """The JSON object with this `cache_salt`. Its other fields keep their order and bytes."""
    value = msgspec.json.encode(salt)
    if not replaces:
        head = utf8[: utf8.rindex(b"}")]
        comma = b"," if b'"' in head else b""
        return b'%b%b"cache_salt":%b}' % (head, comma, value)
    try:
        return msgspec.json.encode(_fields.decode(utf8) | {"cache_salt": Raw(value)})
    except DECODE_ERRORS:
        raise BadInput(
            "bad_json", "A body with `cache_salt` must be strict JSON: no NaN or lone surrogate."
        ) from None
