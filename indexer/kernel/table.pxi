# A hash table of 64-bit ids, split into shards that resize one at a time, so that no resize stalls
# the event loop. An id lives in one of two groups of 16 slots, and each slot has a one-byte tag in
# a dense array. So a search is two SIMD comparisons however full the table is, and erasing leaves
# nothing behind.

cdef packed struct Slot:
    uint64_t id
    uint32_t count  # never 0, but in a vacant slot that `table_locate` has just returned
    uint64_t value  # absent from narrow tables

cdef enum:
    NARROW = 12
    WIDE = 20
    GROUP = 16
    VACANT = 0
    MAX_GROUPS = 1 << 24

cdef struct Shard:
    uint8_t *tags  # one a slot; the slots follow them, in the same allocation
    uint32_t capacity
    uint32_t size

cdef struct Table:
    Shard *shards
    size_t shard_mask
    size_t stride
    size_t size
    bint is_loading  # much more is coming, so a shard that fills up grows by more

cdef struct Homes:
    Shard *shard
    size_t first  # each group's first position
    size_t second
    uint8_t tag

cdef struct Spot:  # a slot's place, until the table next changes
    Shard *shard
    size_t position
    uint8_t tag

# Secret, so that nobody can choose ids that crowd into the same two groups.
cdef uint64_t PLACEMENT_SEED = int.from_bytes(os.urandom(8), "little")


cdef inline uint64_t scramble(uint64_t number) noexcept:
    return fold_multiply(fold_multiply(number ^ PLACEMENT_SEED, PRIME64_1), PRIME64_2)


cdef int table_open(Table *table, size_t shard_count, size_t stride) except -1:
    """`shard_count` is a power of two, up to 256."""
    table.shards = <Shard *>calloc(shard_count, sizeof(Shard))
    if table.shards == NULL:
        raise MemoryError()
    table.shard_mask, table.stride, table.size = shard_count - 1, stride, 0
    table.is_loading = False
    return 0


cdef void table_close(Table *table) noexcept:
    cdef size_t shard
    if table.shards != NULL:
        for shard in range(table.shard_mask + 1):
            free(table.shards[shard].tags)
    free(table.shards)
    table.shards, table.size = NULL, 0


cdef inline Homes homes_in(Shard *shard, uint64_t bits) noexcept:
    cdef Homes homes
    homes.shard = shard
    homes.tag = <uint8_t>(bits >> 8)
    homes.tag += homes.tag == VACANT
    homes.first = (bits >> 40) * shard.capacity >> 24 & -<size_t>GROUP
    homes.second = (bits >> 16 & 0xFFFFFF) * shard.capacity >> 24 & -<size_t>GROUP
    return homes


cdef inline Homes homes_of(Table *table, uint64_t id) noexcept:
    cdef uint64_t bits = scramble(id)
    return homes_in(&table.shards[bits & table.shard_mask], bits)


cdef inline Slot *slot_at(Table *table, Shard *shard, size_t position) noexcept:
    return <Slot *>(shard.tags + shard.capacity + position * table.stride)


cdef inline uint32_t tagged(Homes *homes, uint8_t tag) noexcept:
    """A bit for each slot with this tag: 16 for the first group, then 16 for the second."""
    cdef uint8_t *tags = homes.shard.tags
    return equal_bits(tags + homes.first, tag) | equal_bits(tags + homes.second, tag) << GROUP


cdef inline size_t lowest_position(Homes *homes, uint32_t bits) noexcept:
    cdef size_t bit = trailing_zeros(bits)
    return choose(bit < GROUP, homes.first, homes.second - GROUP) + bit


cdef Slot *table_seek(Table *table, uint64_t id, Spot *spot) noexcept:
    cdef Homes homes = homes_of(table, id)
    cdef uint32_t candidates = tagged(&homes, homes.tag) if homes.shard.size else 0
    cdef Slot *slot
    while candidates:
        spot[0] = Spot(homes.shard, lowest_position(&homes, candidates), homes.tag)
        slot = slot_at(table, homes.shard, spot.position)
        if slot.id == id:
            return slot
        candidates &= candidates - 1
    return NULL


cdef inline Slot *table_find(Table *table, uint64_t id) noexcept:
    cdef Spot spot
    return table_seek(table, id, &spot)


cdef inline void copy_slot(Table *table, Slot *target, Slot *source) noexcept:
    memcpy(target, source, NARROW)
    if table.stride == WIDE:
        target.value = source.value


cdef Py_ssize_t make_vacancy(Table *table, Homes *homes) noexcept:
    """Move an entry of two full groups to its other group. Return where it was, or -1."""
    cdef Shard *shard = homes.shard
    cdef Homes others
    cdef size_t bit, position, target
    cdef uint32_t vacant
    for bit in range(2 * <size_t>GROUP):
        position = lowest_position(homes, <uint32_t>1 << bit)
        others = homes_of(table, slot_at(table, shard, position).id)
        vacant = tagged(&others, VACANT)
        if vacant:
            target = lowest_position(&others, vacant)
            copy_slot(table, slot_at(table, shard, target), slot_at(table, shard, position))
            shard.tags[target], shard.tags[position] = shard.tags[position], VACANT
            return position
    return -1


cdef inline Py_ssize_t find_vacancy(Table *table, Homes *homes) noexcept:
    cdef uint32_t vacant = half_with_more_bits(tagged(homes, VACANT))
    return <Py_ssize_t>lowest_position(homes, vacant) if vacant else make_vacancy(table, homes)


cdef bint refill(Table *table, Shard *shard, Shard *old, uint8_t *filled) noexcept:
    """`filled` counts each new group's entries."""
    cdef size_t group, position
    cdef uint32_t taken
    cdef Slot *slot
    cdef Homes homes
    for group in range(old.capacity // GROUP):
        taken = equal_bits(old.tags + GROUP * group, VACANT) ^ 0xFFFF
        while taken:
            slot = slot_at(table, old, GROUP * group + trailing_zeros(taken))
            taken &= taken - 1
            homes = homes_in(shard, scramble(slot.id))
            position = choose(
                filled[homes.first // GROUP] <= filled[homes.second // GROUP],
                homes.first,
                homes.second,
            )
            if filled[position // GROUP] == GROUP:
                return False
            filled[position // GROUP] += 1
            position += filled[position // GROUP] - 1
            shard.tags[position] = homes.tag
            copy_slot(table, slot_at(table, shard, position), slot)
    return True


cdef bint resize(Table *table, Shard *shard, size_t expected) noexcept:
    """Fit a shard to `expected` entries. Failure leaves it as it was."""
    # The fill differs by shard, so that shards drift apart and do not all resize at once.
    cdef size_t percent = 62 + ((shard - table.shards) & 15)
    cdef size_t groups = expected * 100 // (percent * GROUP) + 1
    cdef Shard old = shard[0]
    cdef size_t size
    while groups <= MAX_GROUPS:
        shard.capacity, size = groups * GROUP, groups * GROUP * (1 + table.stride)
        shard.tags = <uint8_t *>malloc(size + groups)
        if shard.tags == NULL:
            break
        memset(shard.tags, VACANT, shard.capacity)
        if refill(table, shard, &old, <uint8_t *>memset(shard.tags + size, 0, groups)):
            free(old.tags)
            return True
        free(shard.tags)
        groups += groups // 4 + 1
    shard[0] = old
    return False


cdef inline bint is_crowded(Shard *shard, size_t entries) noexcept:
    return 10 * entries >= 9 * <size_t>shard.capacity


cdef int table_reserve(Table *table, size_t entries) except -1:
    cdef size_t number, share = entries // (table.shard_mask + 1)
    cdef Shard *shard
    for number in range(table.shard_mask + 1):
        shard = &table.shards[number]
        if share > shard.size and is_crowded(shard, share) and not resize(table, shard, share):
            raise MemoryError()
    return 0


cdef inline Slot *vacant_slot(Table *table, Spot *spot, uint64_t id) noexcept:
    cdef Slot *slot = slot_at(table, spot.shard, spot.position)
    slot.id, slot.count = id, 0
    return slot


cdef Slot *table_locate(Table *table, uint64_t id, Spot *spot) except NULL:
    """The slot that holds `id`, or a vacant one with a count of 0, which `table_fill` takes."""
    cdef Slot *slot = table_seek(table, id, spot)
    if slot != NULL:
        return slot
    cdef Homes homes = homes_of(table, id)
    cdef Shard *shard = homes.shard
    cdef Py_ssize_t position = -1 if is_crowded(shard, shard.size) else find_vacancy(table, &homes)
    while position < 0:
        if not resize(table, shard, (shard.capacity - shard.capacity // 10) << table.is_loading):
            raise MemoryError()
        homes = homes_of(table, id)
        position = find_vacancy(table, &homes)
    spot[0] = Spot(shard, position, homes.tag)
    return vacant_slot(table, spot, id)


cdef inline void table_fill(Table *table, Spot *spot, Slot *slot, uint32_t count) noexcept:
    if slot.count == 0:
        spot.shard.tags[spot.position] = spot.tag
        spot.shard.size += 1
        table.size += 1
    slot.count = count


cdef inline void table_erase(Table *table, Spot *spot) noexcept:
    cdef Shard *shard = spot.shard
    shard.tags[spot.position] = VACANT
    shard.size -= 1
    table.size -= 1
    if shard.size < shard.capacity >> 2 and shard.capacity > 2 * GROUP:
        resize(table, shard, shard.size)


cdef void table_discard(Table *table, uint64_t id) noexcept:
    cdef Spot spot
    if table_seek(table, id, &spot) != NULL:
        table_erase(table, &spot)


cdef inline Slot *table_next(Table *table, uint64_t *cursor) noexcept:
    """The next entry of a table that is not changing. The cursor starts at 0."""
    cdef Shard *shard
    cdef uint32_t position
    while cursor[0] >> 32 <= table.shard_mask:
        shard = &table.shards[cursor[0] >> 32]
        while <uint32_t>cursor[0] < shard.capacity:
            position = <uint32_t>cursor[0]
            cursor[0] += 1
            if shard.tags[position] != VACANT:
                return slot_at(table, shard, position)
        cursor[0] = ((cursor[0] >> 32) + 1) << 32
    return NULL


cdef size_t table_bytes(Table *table) noexcept:
    cdef size_t shard, slots = 0
    for shard in range(table.shard_mask + 1):
        slots += table.shards[shard].capacity
    return slots * (1 + table.stride)
