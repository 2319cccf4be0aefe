"""Keeps each request and each question inside its tenant's cache namespace."""

import asyncio
import re
from collections.abc import Container, Mapping

from router.core.errors import BadInput, Forbidden, quoted
from router.tenants.directory import TenantDirectory
from router.tenants.salts import mixed
from router.tenants.tenant import Tenant

# These make vLLM fetch cached data by its address, whatever salt it was stored under.
_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
_UUID_NAME = re.compile(rb'"(?:u|\\u0075){2}(?:i|\\u0069)(?:d|\\u0064)"')
_LONGEST_UUID_NAME_BYTES = 26
_SLICE_BYTES = 1 << 20
_MEDIA_WORD = re.compile("image|audio|video")
_WHILE_ISOLATED = "while any tenant has a `cache_salt`"


def salt_for(tenants: TenantDirectory, tenant: Tenant, given: object) -> str | None:
    """The salt that must replace the client's own, or None if the client's may stand."""
    if not tenants.has_isolated:
        return None
    if not isinstance(given, str | None):  # SGLang would read a list of salts.
        raise BadInput("bad_field", "`cache_salt` must be a string.")
    if tenant.cache_salt:
        return mixed(tenant.cache_salt, given) if given else tenant.cache_salt
    return mixed("", given) if given and tenants.is_taken(given) else None


def check_forwarded(tenants: TenantDirectory, api: str, fields: Mapping[str, object]) -> None:
    """Refuse the fields with which an engine would reach past the salt, or past an owner."""
    for name in _TRANSFER_FIELDS if tenants.has_isolated else ():
        if fields.get(name):
            raise Forbidden("not_isolated", f"`{name}` is refused {_WHILE_ISOLATED}. Drop it.")
    if tenants.is_shared and api == "responses" and fields.get("request_id") is not None:
        raise Forbidden(
            "not_isolated",
            "`request_id` would become the response's id, which may be another tenant's. "
            "Send an `x-request-id` header instead.",
        )


async def check_media(tenants: TenantDirectory, utf8: bytes, fields: object | None) -> None:
    """vLLM finds an image by its `uuid`, whoever sent it. `fields` is None for a skimmed body."""
    may_name_one = tenants.has_isolated and await _spells_uuid(utf8)
    if may_name_one and (fields is None or _has_media_uuid(fields)):
        raise Forbidden(
            "not_isolated", f"A media item's `uuid` is refused {_WHILE_ISOLATED}. Drop it."
        )


async def _spells_uuid(utf8: bytes) -> bool:
    for start in range(0, len(utf8), _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        piece = utf8[start : start + _SLICE_BYTES + _LONGEST_UUID_NAME_BYTES]
        if (b'"uuid"' in piece or b"\\u00" in piece) and _UUID_NAME.search(piece):
            return True
    return False


def _has_media_uuid(fields: object) -> bool:
    pending = [fields]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            # In a tool's schema, a property of that name is an object.
            is_named = not isinstance(value.get("uuid"), dict | None)
            if is_named and _MEDIA_WORD.search(f"{list(value)} {value.get('type')}"):
                return True
            pending += value.values()
    return False


def check_hashes(tenants: TenantDirectory, tenant: Tenant, *, is_admin: bool) -> None:
    """A hash does not show the salt that it was made with, so it could name anyone's block."""
    if tenants.has_isolated and (tenant.cache_salt or not is_admin):
        raise Forbidden(
            "not_isolated",
            f"`block_hashes` need the admin key {_WHILE_ISOLATED}, and cannot ask for such a "
            "tenant. Send `token_ids`.",
        )


def check_adapter(tenants: TenantDirectory, lora_name: str | None, served: Container[str]) -> None:
    """A key's seed adds the adapter's hash to the salt's, so a made-up name could undo a salt."""
    if tenants.has_isolated and lora_name and lora_name not in served:
        raise Forbidden(
            "not_isolated",
            f"No worker lists the adapter {quoted(lora_name)}, and a question may name no other "
            f"{_WHILE_ISOLATED}.",
        )
