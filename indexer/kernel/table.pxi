# A hash table with linear probing, for ids that are already well mixed.
# It is split into shards that resize one at a time, so no resize stalls the event loop.

cdef packed struct Slot:
    uint64_t id
    uint32_t count  # 0 marks an empty slot
    uint64_t value  # absent from narrow tables

cdef enum:
    NARROW = 12
    WIDE = 20
    MIN_CAPACITY = 8

cdef struct Shard:
    uint8_t *slots
    uint32_t capacity
    uint32_t size

cdef struct Table:
    Shard *shards
    size_t shard_mask
    size_t stride
    size_t size

cdef extern from *:
    const uint64_t SCRAMBLER "0xD6E8FEB86659FD93ULL"
    const uint64_t UNSCRAMBLER "0xCFEE444D8B59A89BULL"


cdef inline uint64_t stir(uint64_t number, uint64_t factor) noexcept:
    """Mix a number's bits. Stirring with the factor's inverse undoes it."""
    number = (number ^ number >> 32) * factor
    number = (number ^ number >> 32) * factor
    return number ^ number >> 32


cdef inline uint64_t scramble(uint64_t number) noexcept:
    return stir(number, SCRAMBLER)


cdef inline uint64_t unscramble(uint64_t number) noexcept:
    return stir(number, UNSCRAMBLER)


cdef int table_open(Table *table, size_t shard_count, size_t stride) except -1:
    table.shards = <Shard *>calloc(shard_count, sizeof(Shard))
    if table.shards == NULL:
        raise MemoryError()
    table.shard_mask, table.stride, table.size = shard_count - 1, stride, 0
    return 0


cdef void table_close(Table *table) noexcept:
    cdef size_t shard
    if table.shards != NULL:
        for shard in range(table.shard_mask + 1):
            free(table.shards[shard].slots)
    free(table.shards)
    table.shards, table.size = NULL, 0


cdef inline Shard *shard_of(Table *table, uint64_t id) noexcept:
    return &table.shards[id & table.shard_mask]


cdef inline size_t home_of(Shard *shard, uint64_t id) noexcept:
    return (id >> 32) * shard.capacity >> 32


cdef inline Slot *slot_at(Table *table, Shard *shard, size_t position) noexcept:
    return <Slot *>(shard.slots + position * table.stride)


cdef inline void move_slot(Table *table, Slot *target, Slot *source) noexcept:
    memcpy(target, source, NARROW)
    if table.stride == WIDE:
        target.value = source.value


cdef inline Slot *probe(Table *table, Shard *shard, uint64_t id) noexcept:
    """The slot that holds `id`, or the empty one where it belongs."""
    cdef uint8_t *at = <uint8_t *>slot_at(table, shard, home_of(shard, id))
    cdef uint8_t *end = <uint8_t *>slot_at(table, shard, shard.capacity)
    while (<Slot *>at).count and (<Slot *>at).id != id:
        at += table.stride
        if at == end:
            at = shard.slots
    return <Slot *>at


cdef inline void table_prefetch(Table *table, uint64_t id) noexcept:
    cdef Shard *shard = shard_of(table, id)
    cdef uint8_t *home = <uint8_t *>slot_at(table, shard, home_of(shard, id))
    prefetch(home)
    prefetch(home + 64)


cdef inline Slot *table_find(Table *table, uint64_t id) noexcept:
    cdef Shard *shard = shard_of(table, id)
    if shard.size == 0:
        return NULL
    cdef Slot *slot = probe(table, shard, id)
    return slot if slot.count else NULL


cdef bint resize(Table *table, Shard *shard, size_t expected) noexcept:
    """Fit a shard to `expected` entries at 60% full. Failure leaves it as it was."""
    cdef size_t position, capacity = max(<size_t>MIN_CAPACITY, expected * 5 // 3 + 2)
    cdef Shard old = shard[0]
    cdef Slot *slot
    cdef void *slots = calloc(capacity, table.stride) if capacity >> 32 == 0 else NULL
    if slots == NULL:
        return False
    shard.slots, shard.capacity = <uint8_t *>slots, <uint32_t>capacity
    for position in range(old.capacity):
        slot = slot_at(table, &old, position)
        if slot.count:
            move_slot(table, probe(table, shard, slot.id), slot)
    free(old.slots)
    return True


cdef int table_reserve(Table *table, size_t entries) except -1:
    cdef size_t shard, share = entries // (table.shard_mask + 1)
    for shard in range(table.shard_mask + 1):
        if share > table.shards[shard].capacity and not resize(table, &table.shards[shard], share):
            raise MemoryError()
    return 0


cdef inline Slot *table_locate(Table *table, uint64_t id) except NULL:
    """Like `probe`, with room made for `id`. An empty slot stays empty until `table_fill`."""
    cdef Shard *shard = shard_of(table, id)
    if 5 * (<size_t>shard.size + 1) > 4 * <size_t>shard.capacity:
        if not resize(table, shard, shard.size + 1):
            raise MemoryError()
    return probe(table, shard, id)


cdef inline void table_fill(Table *table, Slot *slot, uint64_t id, uint32_t count) noexcept:
    if slot.count == 0:
        slot.id = id
        shard_of(table, id).size += 1
        table.size += 1
    slot.count = count


cdef inline void table_erase(Table *table, Slot *slot) noexcept:
    """Close the hole by moving later entries back, so that no tombstones build up."""
    cdef Shard *shard = shard_of(table, slot.id)
    cdef size_t span = shard.capacity * table.stride
    cdef size_t hole = <uint8_t *>slot - shard.slots, at = hole, home
    cdef Slot *later
    while True:
        at += table.stride
        if at == span:
            at = 0
        later = <Slot *>(shard.slots + at)
        if later.count == 0:
            break
        home = home_of(shard, later.id) * table.stride
        # Unsigned differences order distances rightly even across the end of the array.
        if at - home >= at - hole:
            move_slot(table, <Slot *>(shard.slots + hole), later)
            hole = at
    (<Slot *>(shard.slots + hole)).count = 0
    shard.size -= 1
    table.size -= 1
    if shard.size < shard.capacity >> 2 and shard.capacity > 4 * MIN_CAPACITY:
        resize(table, shard, shard.size)


cdef inline Slot *table_next(Table *table, uint64_t *cursor) noexcept:
    """The next entry of a table that is not changing. The cursor starts at 0."""
    cdef Shard *shard
    cdef Slot *slot
    while cursor[0] >> 32 <= table.shard_mask:
        shard = &table.shards[cursor[0] >> 32]
        while <uint32_t>cursor[0] < shard.capacity:
            slot = slot_at(table, shard, <uint32_t>cursor[0])
            cursor[0] += 1
            if slot.count:
                return slot
        cursor[0] = ((cursor[0] >> 32) + 1) << 32
    return NULL


cdef size_t table_bytes(Table *table) noexcept:
    cdef size_t shard, slots = 0
    for shard in range(table.shard_mask + 1):
        slots += table.shards[shard].capacity
    return slots * table.stride
