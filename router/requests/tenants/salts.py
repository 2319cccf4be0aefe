"""The cache salts that the router makes."""

import hashlib
import hmac
import re

from indexer import SALT_TAG, multimodal_hash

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


def salt_of_name(name: str) -> str:
    """It is no secret, but no client can send it: a client's salt with this prefix is mixed."""
    return f"{MIXED_PREFIX}tenant-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
