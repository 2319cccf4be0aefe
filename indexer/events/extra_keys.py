"""vLLM's `extra_keys`: what, besides tokens, went into each block's hash."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

SALT_TAG = "dynamo-cache-salt:"
_DIGEST = re.compile(r"[0-9a-fA-F]{64}")


@dataclass(slots=True)
class ExtraKeys:
    media: list[list[int]] | None = None
    """Each block's multimodal hashes; None where no block has any."""
    namespace: str | None = None
    untagged_salt: str | None = None
    untagged_ids: dict[int, list[str | bytes]] = field(default_factory=dict)
    """Callers' media ids and embedding digests, by block."""


def multimodal_hash(identifier: str) -> int | None:
    return int(identifier[:16], 16) if _DIGEST.fullmatch(identifier) else None


def parse_extra_keys(
    entries: Sequence[object] | None, lora_name: str | None = None, *, starts_prompt: bool = True
) -> ExtraKeys:
    """`starts_prompt` says whether the first entry belongs to a prompt's first block."""
    parsed = ExtraKeys()
    adapter_alone = [lora_name or None]  # most of an adapter's blocks
    for block, entry in enumerate(entries or ()):
        if entry == adapter_alone or not isinstance(entry, list | tuple):
            continue
        adapter = lora_name or None
        for item in entry:
            if adapter is not None and item == adapter:
                adapter = None  # only once, so that a salt of the same name survives
                continue
            identifier = item[0] if _is_placed(item) else item
            digest = multimodal_hash(identifier) if isinstance(identifier, str) else None
            if digest is not None:
                parsed.media = parsed.media or [[] for _ in entries or ()]
                parsed.media[block].append(digest)
            elif isinstance(identifier, bytes) or identifier is not item:
                parsed.untagged_ids.setdefault(block, []).append(identifier)
            elif isinstance(item, str) and block == 0:
                _read_salt(parsed, item, starts_prompt)
    return parsed


def _is_placed(item: object) -> bool:
    return (
        isinstance(item, list | tuple)
        and len(item) == 2
        and isinstance(item[0], str | bytes)
        and type(item[1]) is int
    )


def _read_salt(parsed: ExtraKeys, text: str, starts_prompt: bool) -> None:
    if text.startswith(SALT_TAG):
        parsed.namespace = parsed.namespace or text.removeprefix(SALT_TAG) or None
    elif starts_prompt:
        parsed.untagged_salt = parsed.untagged_salt or text or None
