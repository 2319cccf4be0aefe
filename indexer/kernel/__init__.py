"""The compiled loops. Tokens are packed as little-endian u32, hashes and keys as u64."""

from indexer.kernel._kernel import (
    RECORD_BYTES,
    BlockTable,
    Radix,
    RawEvent,
    Segments,
    block_keys,
    chain_keys,
    count_values,
    cut_tokens,
    engine_hash,
    last_covered,
    release_free_memory,
    split_batch,
    tokens_from_dlpack,
    xxh3,
)
from indexer.kernel.packed import (
    HASH_BYTES,
    MAX_TOKEN,
    TOKEN_BYTES,
    hashes_in,
    pack_hashes,
    pack_tokens,
    tokens_in,
)
