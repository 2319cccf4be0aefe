"""Keeps each request and each question inside its tenant's cache namespace."""

import asyncio
import re
from collections.abc import Container, Iterator, Mapping

from router.engines.text import objects_in
from router.errors import BadInput, Forbidden, quoted
from router.requests.tenants.directory import TenantDirectory
from router.requests.tenants.salts import mixed
from router.scheduling.tenant import Tenant

# With these, an engine fetches cached data by its address, whatever salt it was stored under,
# continues a session by its name, or runs the client's own code.
_REFUSED_FIELDS = (
    *("kv_transfer_params", "ec_transfer_params"),
    *("session_params", "custom_logit_processor"),
    *("kv_hints", "lora_id", "http_worker_ipc", "encoder_urls"),
    # Engines find an encoded image by these hashes, whoever sent it.
    *("features", "mm_hashes", "mm_content_hashes"),
)
# vLLM reads the transfer fields here too. A report mode changes the events that everyone shares.
_REFUSED_EXTRAS = {
    **dict.fromkeys(
        ["vllm_xargs", "extra_args"],
        ("kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode"),
    ),
    "custom_params": ("supernode_peer",),
}
GUARDED_FIELDS = frozenset(
    [
        *(*_REFUSED_FIELDS, *_REFUSED_EXTRAS, "sampling_params"),
        *("cache_salt", "extra_key", "request_id", "rid", "priority"),
    ]
)
"""The top-level fields that this module must be shown, however large the body is."""
_ESCAPED_LETTER = re.compile(rb"\\u00(?:5[fF]|6[1-9a-fA-F]|7[0-9aA])")
_SLICE_BYTES = 1 << 20
_SLICE_OVERLAP_BYTES = 16
_MEDIA_WORD = re.compile("image|audio|video")
_WHILE_ISOLATED = "while any tenant is isolated, as each is unless it has `isolated: false`"


def salt_for(tenants: TenantDirectory, tenant: Tenant, given: object) -> str | None:
    """The salt that must replace the client's own, or None if the client's may stand."""
    if not tenants.has_isolated:
        return None
    if not isinstance(given, str | None):  # SGLang would read a list of salts.
        raise BadInput("bad_field", "`cache_salt` must be a string.")
    if tenant.cache_salt:
        return mixed(tenant.cache_salt, given) if given else tenant.cache_salt
    return mixed("", given) if given and tenants.is_taken(given) else None


def check_forwarded(
    tenants: TenantDirectory, tenant: Tenant, api: str, fields: Mapping[str, object]
) -> None:
    """Refuse the fields with which an engine would reach past the salt, an owner or a limit."""
    if tenant.max_requests is not None and fields.get("background"):
        raise Forbidden(
            "tenant_limit",
            "A `background` request would run outside this tenant's `max_requests`. Drop the "
            "field, or the limit.",
        )
    if tenants.has_isolated and (name := next(_refused_fields(fields), None)):
        raise Forbidden("not_isolated", f"`{name}` is refused {_WHILE_ISOLATED}. Drop it.")
    if tenants.is_shared and api == "responses" and fields.get("request_id") is not None:
        raise Forbidden(
            "not_isolated",
            "`request_id` would become the response's id, which may be another tenant's. "
            "Send an `x-request-id` header instead.",
        )


def _refused_fields(fields: Mapping[str, object]) -> Iterator[str]:
    yield from filter(fields.get, _REFUSED_FIELDS)
    # The token routes have their extras further in, and a batch has them for each prompt.
    sampling = fields.get("sampling_params")
    for holder in (fields, *objects_in(sampling if isinstance(sampling, list) else [sampling])):
        for outer, names in _REFUSED_EXTRAS.items():
            if isinstance(extras := holder.get(outer), dict):
                yield from (f"{outer}.{name}" for name in names if name in extras)


def changes_for(
    tenants: TenantDirectory, tenant: Tenant, fields: Mapping[str, object], *, yields: bool
) -> dict[str, str | None]:
    """The fields to set in a forwarded body. None removes one.

    `yields` says that the body's `priority` puts it behind requests that have none.
    """
    changes: dict[str, str | None] = {}
    if salt := salt_for(tenants, tenant, fields.get("cache_salt")):
        changes["cache_salt"] = salt
    # Some SGLang releases append this to the salt, so it could spell another tenant's.
    if tenants.has_isolated and (extra_key := fields.get("extra_key")):
        changes["extra_key"] = mixed("", str(extra_key))
    # When a client leaves, SGLang aborts every request whose id begins with that client's `rid`.
    if tenants.is_shared and "rid" in fields:
        changes["rid"] = None
    if "priority" in fields and not (yields or _may_jump_queue(tenants, tenant)):
        changes["priority"] = None
    return changes


def withheld_headers(tenants: TenantDirectory, tenant: Tenant, api: str) -> list[bytes]:
    """The client's headers that a worker must not see."""
    withheld = [] if _may_jump_queue(tenants, tenant) else [b"x-vllm-priority"]
    # When a client leaves, vLLM aborts every transcription that has that client's id.
    return [*withheld, b"x-request-id"] if tenants.is_shared and api == "audio" else withheld


def _may_jump_queue(tenants: TenantDirectory, tenant: Tenant) -> bool:
    """An engine knows no tenants, so an urgent request there passes and preempts anyone's."""
    return not tenants.is_shared or tenant.priority < 0


async def check_media(
    tenants: TenantDirectory, utf8: bytes, fields: Mapping[str, object] | None
) -> None:
    """Engines find an image by its name, whoever sent it. `fields` is None for a skimmed body."""
    if not tenants.has_isolated:
        return
    if await _may_spell_media_name(utf8) if fields is None else _has_named_media(fields):
        raise Forbidden(
            "not_isolated",
            f"A media item's `uuid` or `content_hash` is refused {_WHILE_ISOLATED}. Drop it.",
        )


async def _may_spell_media_name(utf8: bytes) -> bool:
    for start in range(0, len(utf8), _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        piece = utf8[start : start + _SLICE_BYTES + _SLICE_OVERLAP_BYTES]
        if b'"uuid"' in piece or b'"content_hash"' in piece or _ESCAPED_LETTER.search(piece):
            return True
    return False


def _has_named_media(fields: Mapping[str, object]) -> bool:
    pending = [value for name, value in fields.items() if name != "tools"]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            # In a JSON schema, a property of such a name is an object.
            if "uuid" in value and not isinstance(value["uuid"], dict | None) and _is_media(value):
                return True
            image = value if "url" in value else value.get("image_url")
            if isinstance(image, dict) and isinstance(image.get("content_hash"), str):
                return True
            arguments = "input" if value.get("type") == "tool_use" else None
            pending += (inner for name, inner in value.items() if name != arguments)
    return False


def _is_media(part: dict[str, object]) -> bool:
    return _MEDIA_WORD.search(f"{list(part)} {part.get('type')}") is not None


def check_hashes(tenants: TenantDirectory, tenant: Tenant, *, is_admin: bool) -> None:
    """A hash does not show the salt that it was made with, so it could name anyone's block."""
    if tenants.has_isolated and (tenant.cache_salt or not is_admin):
        raise Forbidden(
            "not_isolated",
            f"`block_hashes` need the admin key {_WHILE_ISOLATED}. They cannot ask for an "
            "isolated tenant. Send `token_ids`.",
        )


def check_adapter(tenants: TenantDirectory, lora_name: str | None, served: Container[str]) -> None:
    """A key's seed adds the adapter's hash to the salt's, so a made-up name could undo a salt."""
    if tenants.has_isolated and lora_name and lora_name not in served:
        raise Forbidden(
            "not_isolated",
            f"No worker lists the adapter {quoted(lora_name)}, and a question may name no other "
            f"{_WHILE_ISOLATED}.",
        )
