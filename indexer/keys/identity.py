"""How adapters, salts and media enter a block's key. Events and requests both come through here."""

from typing import NamedTuple

from indexer.events.extra_keys import SALT_TAG, multimodal_hash, parse_extra_keys
from indexer.events.model import Stored
from indexer.kernel import block_keys, xxh3
from indexer.kernel.packed import U64_MASK, pack_hashes

_BASE_SEED = 1337


class Salt(NamedTuple):
    hash: int = 0
    as_media: int | None = None
    """On the wire a salt of 64 hex digits looks like media, so it is keyed as media."""


class Parent(NamedTuple):
    key: int | None
    salt_hash: int


NO_SALT = Salt()
ROOT = Parent(None, 0)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # JSON can spell half a surrogate pair


def read_salt(text: str | None) -> Salt:
    name = text and text.removeprefix(SALT_TAG)
    if not name:
        return NO_SALT
    digest = multimodal_hash(name)
    return Salt(xxh3(_utf8(name), 1)) if digest is None else Salt(0, digest)


def seed_of(lora_name: str | None, salt_hash: int) -> int:
    return (_BASE_SEED + salt_hash + (xxh3(_utf8(lora_name)) if lora_name else 0)) & U64_MASK


def media_hash(identifier: str | bytes, lora_name: str | None) -> int:
    if isinstance(identifier, bytes):
        return xxh3(identifier)
    if lora_name:  # an adapter on the vision tower prefixes its name, in events only
        identifier = identifier.removeprefix(f"{lora_name}:")
    digest = multimodal_hash(identifier)
    return xxh3(_utf8(identifier)) if digest is None else digest


def pack_media(by_block: dict[int, list[int]]) -> dict[int, bytes]:
    return {block: pack_hashes(sorted(hashes)) for block, hashes in by_block.items() if hashes}


def key_event(event: Stored, parent: Parent) -> tuple[bytes, int]:
    """A dense event's keys, and the hash of its namespace."""
    salt_hash, media = parent.salt_hash, None
    if event.extra_keys or event.cache_salt:
        salt, media = _identity_of(event, starts_prompt=parent.key is None)
        salt_hash = salt.hash or salt_hash
    seed = seed_of(event.lora_name, salt_hash)
    keys = block_keys(event.tokens, event.block_size, event.lookahead, seed, parent.key, media)
    return keys, salt_hash


def _identity_of(event: Stored, starts_prompt: bool) -> tuple[Salt, dict[int, bytes]]:
    extra = parse_extra_keys(event.extra_keys, event.lora_name, starts_prompt=starts_prompt)
    tagged = extra.namespace and SALT_TAG + extra.namespace
    salt = read_salt(event.cache_salt or tagged or extra.untagged_salt)
    media = dict(enumerate(extra.media or ()))
    for block, identifiers in extra.untagged_ids.items():
        media.setdefault(block, []).extend(media_hash(x, event.lora_name) for x in identifiers)
    if starts_prompt and salt.as_media is not None:
        first = media.setdefault(0, [])
        if not (event.cache_salt and salt.as_media in first):  # it may stand in both places
            first.append(salt.as_media)
    return salt, pack_media(media)
