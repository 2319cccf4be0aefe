# Who holds a block. Blocks in a run have the same holders, so each distinct set is stored once
# and a block carries only its number. A walk then costs nothing per worker until the set changes.

cdef struct Holder:
    uint32_t table_id
    uint32_t names  # how many of the table's engine hashes stand for this key

cdef struct HolderSet:
    uint64_t signature  # the sum of the holders' scrambled table ids
    size_t blocks  # or, while the set is unused, the number of the next unused one
    Holder *holders
    uint32_t size

cdef struct Move:
    uint32_t base
    uint32_t table_id
    int change  # 0 if no move is remembered
    uint32_t target


cdef inline bint has_holder(HolderSet *holders, uint32_t table_id) noexcept:
    cdef uint32_t at
    for at in range(holders.size):
        if holders.holders[at].table_id == table_id:
            return True
    return False


@cython.final
@cython.no_gc_clear
cdef class HolderSets:
    """Set 0 is the empty set."""

    cdef Buffer storage
    cdef Table by_signature
    cdef uint32_t first_unused
    cdef Move last_move  # the blocks of a run all make the same one

    def __cinit__(self):
        table_open(&self.by_signature, 1, NARROW)
        self.storage = Buffer()
        self.grow()

    def __dealloc__(self):
        cdef size_t number
        if self.storage is not None:
            for number in range(self.storage.size // sizeof(HolderSet)):
                free(self.get(number).holders)
        table_close(&self.by_signature)

    cdef inline HolderSet *get(self, size_t number) noexcept:
        return <HolderSet *>self.storage.data + number

    cdef int grow(self) except -1:
        memset(self.storage.room(sizeof(HolderSet)), 0, sizeof(HolderSet))
        self.first_unused = self.storage.size // sizeof(HolderSet)
        self.storage.size += sizeof(HolderSet)
        return 0

    cdef int64_t create(
        self, uint32_t base, uint32_t table_id, int change, uint64_t signature
    ) except -1:
        cdef Spot spot
        cdef Slot *entry = table_locate(&self.by_signature, signature, &spot)
        if self.first_unused == 0:
            self.grow()
        cdef HolderSet *old = self.get(base)
        cdef Holder *holders = <Holder *>malloc((old.size + 1) * sizeof(Holder))
        if holders == NULL:
            raise MemoryError()
        cdef uint32_t at, size = 0, number = self.first_unused
        cdef int64_t names = change
        for at in range(old.size):
            if old.holders[at].table_id == table_id:
                names += old.holders[at].names
            else:
                holders[size] = old.holders[at]
                size += 1
        if names > 0:
            holders[size] = Holder(table_id, <uint32_t>names)
            size += 1
        self.first_unused = <uint32_t>self.get(number).blocks
        self.get(number)[0] = HolderSet(signature, 0, holders, size)
        table_fill(&self.by_signature, &spot, entry, number)
        return number

    cdef int plan(self, uint32_t base, uint32_t table_id, int change) except -1:
        cdef uint64_t signature = self.get(base).signature + <uint64_t>change * scramble(table_id)
        cdef Slot *entry
        cdef int64_t number = 0
        if signature:
            entry = table_find(&self.by_signature, signature)
            if entry != NULL:
                number = entry.count
            else:
                number = self.create(base, table_id, change, signature)
        self.last_move = Move(base, table_id, change, <uint32_t>number)
        return 0

    cdef inline int64_t move(self, uint32_t base, uint32_t table_id, int change) except -1:
        """Move one block from set `base` to the set with one more, or one less, of `table_id`."""
        cdef Move *last = &self.last_move
        if last.base != base or last.table_id != table_id or last.change != change:
            self.plan(base, table_id, change)
        cdef uint32_t number = last.target
        if number:
            self.get(number).blocks += 1
        if base:
            self.get(base).blocks -= 1
            if self.get(base).blocks == 0:
                self.recycle(base)
        return number

    cdef void recycle(self, uint32_t number) noexcept:
        cdef HolderSet *unused = self.get(number)
        table_discard(&self.by_signature, unused.signature)
        free(unused.holders)
        unused[0] = HolderSet(0, self.first_unused, NULL, 0)
        self.first_unused = number
        self.last_move.change = 0
