"""The events that the index applies, whichever engine sent them."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from msgspec import Struct


class Tier(IntEnum):
    GPU = 0
    CPU = 1
    DISK = 2


GPU = Tier.GPU  # hot paths use this alias, because an enum lookup costs as much as a call
MAX_LOOKAHEAD = 64


class Shape(NamedTuple):
    """How an engine cuts a prompt. With EAGLE a block's hash also covers the next tokens."""

    block_size: int
    lookahead: int = 0


class Stored(Struct, tag="stored", gc=False, omit_defaults=True):
    hashes: bytes
    parent: int | None = None
    tokens: bytes = b""
    block_size: int = 0
    lookahead: int = 0
    dense: bool = False
    """Whether there is one hash for each block of the tokens, so that positions are known."""
    medium: str | None = None
    group: int = 0
    kind: str | None = None
    window_tokens: int | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    extra_keys: list[Any] | None = None
    wire_hashes: bytes = b""
    """The hashes' MessagePack array. Shared pools name their chunks by the full 32 bytes."""
    keys: bytes | None = None
    """Set, with `salt_hash`, where the keys were worked out elsewhere and the tokens dropped."""
    salt_hash: int = 0
    count: int = 1
    """How many wire events this one stands for."""


class Removed(Struct, tag="removed", gc=False, omit_defaults=True):
    hashes: bytes
    medium: str | None = None
    group: int = 0
    count: int = 1


class Cleared(Struct, tag="cleared", gc=False, omit_defaults=True):
    count: int = 1


class Skipped(Struct, tag="skipped", gc=False, omit_defaults=True):
    reason: str
    count: int = 1
    detail: str = ""
    """What the decoder found wrong with it."""


Event = Stored | Removed | Cleared | Skipped


class Batch(Struct, gc=False):
    events: Sequence[Event]
    rank: int | None = None
    sent_at: float | None = None


class Outcome(NamedTuple):
    applied: int
    skipped: Mapping[str, int]
    """By reason."""


_TIERS = {
    None: Tier.GPU,  # engines from before offloading name no medium
    "GPU": Tier.GPU,
    "CPU": Tier.CPU,
    "CPU_PINNED": Tier.CPU,
    "DISK": Tier.DISK,
    "STORAGE": Tier.DISK,
    "EXTERNAL": Tier.DISK,
}


def tier_of(medium: str | None) -> Tier | None:
    return _TIERS.get(medium if medium in _TIERS else str(medium).upper())
