# Engine hash -> (value, copies). Given a radix, the values are keys and the table is a lane of it.

cdef packed struct Record:
    uint64_t hash
    uint64_t value
    uint64_t salt
    uint32_t copies

cdef enum:
    MAX_COPIES = 0x7FFFFFFF

RECORD_BYTES = sizeof(Record)


@cython.final
cdef class BlockTable:
    cdef Table table
    cdef Radix radix
    cdef uint32_t lane
    cdef BlockTable names  # key -> engine hash, kept for ranks with several cache groups
    cdef bint closed
    cdef uint64_t sweep_cursor

    def __cinit__(self, Radix radix=None, uint32_t owner=0, uint32_t views=0):
        table_open(&self.table, 16, WIDE)
        if radix is not None:
            self.lane = <uint32_t>radix.open_lane(owner, views)
            self.radix = radix

    def __dealloc__(self):
        table_close(&self.table)

    def __len__(self):
        return self.table.size

    @property
    def allocated_bytes(self):
        return table_bytes(&self.table)

    cdef inline Slot *find(self, uint64_t hash) noexcept:
        return table_find(&self.table, scramble(hash))

    cdef inline void prefetch_hash(self, Cursor hashes, Py_ssize_t at, Py_ssize_t count) noexcept:
        if at < count:
            table_prefetch(&self.table, scramble(load64(hashes + 8 * at)))

    cdef int check_open(self) except -1:
        if self.closed:
            raise ValueError("the table is closed")
        return 0

    cdef int put(self, uint64_t hash, uint64_t value, uint64_t salt, uint32_t copies) except -1:
        """Add copies of a block; with `copies` 0, only make sure that there is one."""
        cdef uint64_t id = scramble(hash)
        cdef Slot *slot = table_locate(&self.table, id)
        if slot.count and slot.value != value and self.radix is not None:
            self.drop(slot)  # the engine has reused the hash for other content
            slot = table_locate(&self.table, id)
        if slot.count:
            slot.count = min(<uint64_t>slot.count + copies, <uint64_t>MAX_COPIES)
            slot.value = value
            return 0
        if self.radix is not None:
            self.radix.hold(value, self.lane, salt)
        table_fill(&self.table, slot, id, max(copies, 1))
        slot.value = value
        if self.names is not None:
            self.names.put(value, hash, 0, 1)
        return 0

    cdef inline int drop(self, Slot *slot) except -1:
        if self.radix is not None:
            self.radix.release(slot.value, self.lane)
        if self.names is not None:
            self.names.take_one(slot.value)
        table_erase(&self.table, slot)
        return 0

    cdef int take_one(self, uint64_t hash) except -1:
        cdef Slot *slot = self.find(hash)
        if slot == NULL:
            return 0
        if slot.count > 1:
            slot.count -= 1
        else:
            self.drop(slot)
        return 1

    def add(self, bytes hashes not None, bytes values not None, uint64_t salt=0, bint counted=True):
        cdef Py_ssize_t at, count = count_of(hashes, 8)
        cdef Cursor names = data_of(hashes), keys = data_of(values)
        self.check_open()
        if len(values) != len(hashes):
            raise ValueError("every hash needs one value")
        for at in range(-LOOKAHEAD, count):
            self.prefetch_hash(names, at + LOOKAHEAD, count)
            if at + LOOKAHEAD < count and self.radix is not None:
                table_prefetch(&self.radix.nodes, load64(keys + 8 * (at + LOOKAHEAD)))
            if at >= 0:
                self.put(load64(names + 8 * at), load64(keys + 8 * at), salt, counted)

    def remove(self, bytes hashes not None):
        """Take one copy of each. Return how many were there."""
        cdef Py_ssize_t at, found = 0, count = count_of(hashes, 8)
        cdef Cursor names = data_of(hashes)
        cdef Slot *slot
        self.check_open()
        for at in range(-2 * LOOKAHEAD, count):
            self.prefetch_hash(names, at + 2 * LOOKAHEAD, count)
            if 0 <= at + LOOKAHEAD < count and self.radix is not None:
                slot = self.find(load64(names + 8 * (at + LOOKAHEAD)))
                if slot != NULL:
                    table_prefetch(&self.radix.nodes, slot.value)
            if at >= 0:
                found += self.take_one(load64(names + 8 * at))
        return found

    def get(self, uint64_t hash):
        cdef Slot *slot = self.find(hash)
        return slot.value if slot != NULL else None

    def lookup(self, bytes hashes not None):
        """Return the hashes that are here, their values, and the hashes that are not."""
        cdef Buffer found = Buffer(), values = Buffer(), missing = Buffer()
        cdef Py_ssize_t at, count = count_of(hashes, 8)
        cdef Cursor names = data_of(hashes)
        cdef Slot *slot
        cdef uint64_t value
        for at in range(count):
            self.prefetch_hash(names, at + LOOKAHEAD, count)
            slot = self.find(load64(names + 8 * at))
            if slot == NULL:
                missing.append(names + 8 * at, 8)
            else:
                value = slot.value
                found.append(names + 8 * at, 8)
                values.append(&value, 8)
        return found.take(), values.take(), missing.take()

    def cap_copies(self, bytes values not None, uint32_t most):
        """Leave at most so many copies of the blocks with these values. Scans the table."""
        cdef BlockTable wanted = BlockTable()
        cdef Buffer doomed = Buffer()
        cdef uint64_t cursor = 0, id
        cdef size_t at
        self.check_open()
        wanted.add(values, values)
        cdef Slot *slot = table_next(&self.table, &cursor)
        while slot != NULL:
            if slot.count > most and wanted.find(slot.value) != NULL:
                id = slot.id
                if most:
                    slot.count = most
                else:
                    doomed.append(&id, 8)
            slot = table_next(&self.table, &cursor)
        for at in range(doomed.size // 8):
            self.drop(table_find(&self.table, load64(doomed.data + 8 * at)))

    def report_names_to(self, BlockTable names not None):
        """Keep `names` filled with key -> engine hash for every block here, from now on."""
        cdef uint64_t cursor = 0
        if names is self or names.radix is not None:
            raise ValueError("names need a plain table of their own")
        table_reserve(&names.table, self.table.size)
        cdef Slot *slot = table_next(&self.table, &cursor)
        while slot != NULL:
            names.put(slot.value, unscramble(slot.id), 0, 1)
            slot = table_next(&self.table, &cursor)
        self.names = names

    def export(self):
        """Every entry as a record, in pieces that together show one moment."""
        cdef list pieces = []
        cdef size_t number, position
        cdef Shard *shard
        cdef Slot *slot
        cdef Record *record
        cdef bytes piece
        for number in range(self.table.shard_mask + 1):
            shard = &self.table.shards[number]
            if shard.size == 0:
                continue
            piece = new_bytes(shard.size * sizeof(Record))
            record = <Record *>data_of(piece)
            for position in range(shard.capacity):
                slot = slot_at(&self.table, shard, position)
                if slot.count:
                    record.hash, record.value = unscramble(slot.id), slot.value
                    record.salt = self.radix.salt_of(slot.value) if self.radix is not None else 0
                    record.copies = slot.count
                    record += 1
            pieces.append(piece)
        return pieces

    def reserve(self, uint32_t entries):
        """Call before `load`: records come in table order, which a growing table takes badly."""
        self.check_open()
        table_reserve(&self.table, entries)

    def load(self, bytes records not None):
        cdef Py_ssize_t at, count = count_of(records, sizeof(Record))
        cdef Record *record = <Record *>data_of(records)
        self.check_open()
        for at in range(count):
            if at + LOOKAHEAD < count and self.radix is not None:
                table_prefetch(&self.radix.nodes, record[at + LOOKAHEAD].value)
            self.put(record[at].hash, record[at].value, record[at].salt, record[at].copies)

    def close(self):
        """Leave every walk at once. `sweep` then frees the keys, a little at a time."""
        if not self.closed and self.radix is not None:
            self.radix.lane(self.lane).views = 0
        self.closed, self.names = True, None

    def sweep(self, Py_ssize_t budget):
        """Free up to `budget` keys of a closed table. Return whether none are left."""
        cdef Slot *slot
        self.close()
        while self.radix is not None:
            if budget <= 0:
                return False
            slot = table_next(&self.table, &self.sweep_cursor)
            if slot == NULL:
                self.radix.unused_lanes.append(self.lane)
                self.radix = None
            else:
                try:
                    self.radix.release(slot.value, self.lane)
                except MemoryError:
                    self.sweep_cursor -= 1
                    raise
                budget -= 1
        return True
