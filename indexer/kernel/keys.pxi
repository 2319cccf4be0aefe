# Block keys, as NVIDIA Dynamo defines them: a local hash a block, chained from the root.

cdef enum:
    CHAIN_SEED = 1337


cdef void chain(uint8_t *hashes, Py_ssize_t count, bint rooted, uint64_t key) noexcept:
    cdef Py_ssize_t block
    if count and rooted:
        key = load64(hashes)
    for block in range(rooted, count):
        key = hash_9_to_16(key, load64(hashes + 8 * block), 16, CHAIN_SEED)
        store64(hashes + 8 * block, key)


def chain_keys(bytes local_hashes not None):
    """Turn a prompt's local block hashes into keys."""
    cdef bytes keys = new_bytes(len(local_hashes))
    memcpy(data_of(keys), data_of(local_hashes), len(keys))
    chain(data_of(keys), count_of(keys, 8), True, 0)
    return keys


def block_keys(
    bytes tokens not None,
    int32_t block_size,
    int32_t lookahead,
    uint64_t seed,
    parent=None,
    dict media=None,
):
    """Key every full block. `media` maps a block's number to bytes hashed after its tokens."""
    if block_size < 1 or lookahead < 0:
        raise ValueError("the block size must be positive, and the lookahead not negative")
    cdef Py_ssize_t count = max(0, count_of(tokens, 4) - lookahead) // block_size
    cdef size_t step = 4 * <size_t>block_size, span = step + 4 * <size_t>lookahead
    cdef bytes keys = new_bytes(8 * count), suffix
    cdef Cursor source = data_of(tokens)
    cdef uint8_t *out = data_of(keys)
    cdef Py_ssize_t block
    cdef Buffer joined
    for block in range(count):
        store64(out + 8 * block, hash_bytes(source + step * block, span, seed))
    if media:
        joined = Buffer()
        for block, suffix in media.items():
            if 0 <= block < count:
                joined.size = 0
                joined.append(source + step * block, span)
                joined.append(data_of(suffix), len(suffix))
                store64(out + 8 * block, hash_bytes(joined.data, joined.size, seed))
    chain(out, count, parent is None, parent or 0)
    return keys
