"""How AscendStore names what it puts in a pool."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MAX_KEYS_PER_PROMPT = 16_384
_GROUPED_DOMAIN = b"vllm-ascend-grouped-block-hash-v1\0"
_Few = Annotated[int, Field(ge=1, le=256)]


def grouped_hash(hashes: Sequence[bytes]) -> bytes:
    digest = hashlib.sha256(_GROUPED_DOMAIN + len(hashes).to_bytes(4, "big"))
    for item in hashes:
        digest.update(len(item).to_bytes(4, "big") + item)
    return digest.digest()


class Shard(NamedTuple):
    pcp: int = 0
    dcp: int = 0
    head_or_tp_rank: int = 0
    pp_rank: int = 0
    layer: int | None = None


def pool_key(model: str, shard: Shard, group: int, family: str, chunk_name: str) -> str:
    stage = f"@pp_rank:{shard.pp_rank}" if shard.layer is None else ""
    layer = "" if shard.layer is None else f"@layer_id:{shard.layer}"
    return (
        f"{model}@pcp{shard.pcp}@dcp{shard.dcp}@head_or_tp_rank:{shard.head_or_tp_rank}{stage}"
        f"@group:{group}@cache_role:kv@cache_family:{family}{layer}@{chunk_name}"
    )


class PoolGroup(BaseModel):
    """One KV cache group. Its place in the list is its number."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    block_size: int | None = Field(None, ge=1, le=2**20, description="Default: the events' size.")
    family: str = Field("default", pattern=r"^(default|mixed|c[1-9][0-9]{0,3})$")
    kind: Literal["attention", "mamba"] = "attention"


class PoolLayout(BaseModel):
    """A shared KV pool (experimental). Workers with equal layouts share what is learnt of it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    master: str = Field(
        pattern=r"^https?://[A-Za-z0-9._:\[\]-]+/?$",
        description="The Mooncake master's HTTP (metrics) port.",
    )
    model: str = Field(pattern=r"^[^,\s]+$", description="The last part of the model's path.")
    chunk_naming: Literal["last-hash", "grouped"] = Field(
        "last-hash", description="`grouped` for vLLM-Ascend 0.23."
    )
    tp_size: _Few = 1
    kv_heads: _Few | None = Field(None, description="1 for MLA. Default: `tp_size`.")
    pp_size: _Few = 1
    pcp_size: _Few = 1
    dcp_size: _Few = 1
    layers: _Few | None = Field(None, description="Set only in layerwise mode.")
    groups: tuple[PoolGroup, ...] = Field((PoolGroup(),), min_length=1, max_length=64)

    @model_validator(mode="after")
    def _check_key_count(self) -> Self:
        keys = max(math.prod(map(len, self.shard_ranges(group))) for group in self.groups)
        if keys > MAX_KEYS_PER_PROMPT:
            raise ValueError(
                f"These sizes give {keys} keys a chunk; at most {MAX_KEYS_PER_PROMPT} are allowed"
            )
        return self

    def hashes_per_chunk(self, group: PoolGroup, hash_block_size: int) -> int:
        """0 if the group's blocks do not line up with the hashes."""
        span = group.block_size or hash_block_size
        if self.chunk_naming == "grouped" and group.family[0] == "c":
            span *= int(group.family[1:])
        return 0 if span % hash_block_size else span // hash_block_size

    def chunk_name(self, hashes: Sequence[bytes]) -> str:
        is_grouped = self.chunk_naming == "grouped" and len(hashes) > 1
        return (grouped_hash(hashes) if is_grouped else hashes[-1]).hex()

    def shard_ranges(self, group: PoolGroup) -> list[Sequence[int | None]]:
        """The values that each field of a `Shard` takes."""
        heads = self.tp_size if group.kind == "mamba" else min(self.tp_size, self.kv_heads or 256)
        stages = range(1 if self.layers else self.pp_size)
        layers = range(self.layers) if self.layers else [None]
        return [range(self.pcp_size), range(self.dcp_size), range(heads), stages, layers]

    def keys_of(self, number: int, chunk_name: str) -> list[str]:
        """Every key that must be there for one chunk of one group."""
        group = self.groups[number]
        shards = map(Shard._make, itertools.product(*self.shard_ranges(group)))
        return [pool_key(self.model, shard, number, group.family, chunk_name) for shard in shards]
