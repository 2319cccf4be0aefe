# The scan behind the hit rule of a cache group that keeps only some of a prefix's blocks.


cdef inline Slot *find_in_any(list tables, uint64_t hash) noexcept:
    cdef Slot *slot = NULL
    for table in tables:
        slot = (<BlockTable>table).find(hash)
        if slot != NULL:
            break
    return slot


def last_covered(
    bytes keys not None,
    Py_ssize_t limit,
    int32_t block_size,
    BlockTable names not None,
    list tables not None,
    int32_t group_block_size,
    int64_t needed,
):
    """The most blocks, up to `limit`, whose last `needed` group blocks are all in `tables`.

    `names` turns a key into its engine hash. A group with another block size shares hashes with
    the keys only at common boundaries; there each entry's value names the group block before it.
    """
    if block_size < 1 or group_block_size < 1:
        raise ValueError("block sizes must be positive")
    if not all([isinstance(table, BlockTable) for table in tables]):
        raise TypeError("tables must be BlockTables")
    cdef Py_ssize_t blocks = min(count_of(keys, 8), limit)
    cdef int64_t back, wanted
    cdef Slot *slot
    while blocks > 0:
        wanted = min(needed, max(1, blocks * block_size // group_block_size))
        back, slot = 0, NULL
        while back < wanted:
            if back == 0 or group_block_size == block_size:
                slot = names.find(load64(data_of(keys) + 8 * (blocks - 1 - back)))
            if slot != NULL:
                slot = find_in_any(tables, slot.value)
            if slot == NULL:
                break
            back += 1
        if back == wanted:
            return blocks
        # No hit can end between the missing block and here: its window would hold that block.
        blocks -= 1 if back == 0 else ((back + 1) * group_block_size - 1) // block_size + 1
    return 0
