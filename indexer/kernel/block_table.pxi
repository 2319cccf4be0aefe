# Engine hash -> (value, copies). Given a radix, the values are keys and the table registers there.

cdef packed struct Record:
    uint64_t hash
    uint64_t value
    uint64_t salt
    uint32_t copies

cdef enum:
    MAX_COPIES = 0x7FFFFFFF
    STEP = 512

cdef struct Changes:
    Py_ssize_t added
    Py_ssize_t dropped
    uint64_t hashes[STEP]
    uint64_t keys[STEP]
    uint64_t dropped_keys[STEP]

RECORD_BYTES = sizeof(Record)


cdef inline void note_dropped(Changes *changes, Slot *slot) noexcept:
    changes.dropped_keys[changes.dropped] = slot.value
    changes.dropped += 1


@cython.final
cdef class BlockTable:
    cdef Table table
    cdef Radix radix
    cdef uint32_t table_id
    cdef BlockTable names  # key -> engine hash, kept for ranks with several cache groups
    cdef bint closed
    cdef uint64_t sweep_cursor

    def __cinit__(self, Radix radix=None, uint32_t owner=0, uint32_t views=0):
        table_open(&self.table, 16, WIDE)
        if radix is not None:
            self.table_id = <uint32_t>radix.register_table(owner, views)
            self.radix = radix

    def __dealloc__(self):
        table_close(&self.table)

    def __len__(self):
        return self.table.size

    @property
    def allocated_bytes(self):
        return table_bytes(&self.table)

    cdef inline Slot *find(self, uint64_t hash) noexcept:
        return table_find(&self.table, hash)

    cdef int check_open(self) except -1:
        if self.closed:
            raise ValueError("the table is closed")
        return 0

    cdef int put(
        self, Cursor hashes, Cursor values, Py_ssize_t count, uint64_t salt, uint32_t copies
    ) except -1:
        """Add copies of up to STEP blocks; with `copies` 0, only make sure that there is one."""
        cdef Changes changes
        cdef Scan scan
        cdef Spot spot
        cdef Slot *slot
        cdef Py_ssize_t at
        cdef uint64_t value
        cdef uint32_t first_copies = min(max(copies, 1), <uint32_t>MAX_COPIES)
        changes.added = changes.dropped = 0
        scan_start(&scan, &self.table, hashes, count, True)
        try:
            for at in range(count):
                slot, value = scan_locate(&scan, at, &spot), load64(values + 8 * at)
                if slot.count and (slot.value == value or self.radix is None):
                    slot.count = min(<uint64_t>slot.count + copies, <uint64_t>MAX_COPIES)
                else:
                    if slot.count:  # the engine has reused the hash for other content
                        note_dropped(&changes, slot)
                    table_fill(&self.table, &spot, slot, first_copies)
                    changes.hashes[changes.added], changes.keys[changes.added] = slot.id, value
                    changes.added += 1
                slot.value = value
        finally:
            self.pass_on(&changes, salt)
        return 0

    cdef Py_ssize_t take(self, Cursor hashes, Py_ssize_t count, uint32_t copies) except -1:
        """Take copies of up to STEP blocks. Return how many were there."""
        cdef Changes changes
        cdef Scan scan
        cdef Spot spot
        cdef Slot *slot
        cdef Py_ssize_t at, found = 0
        changes.added = changes.dropped = 0
        scan_start(&scan, &self.table, hashes, count, False)
        for at in range(count):
            slot = scan_find(&scan, at, &spot)
            if slot == NULL:
                continue
            found += 1
            if slot.count > copies:
                slot.count -= copies
            else:
                note_dropped(&changes, slot)
                table_erase(&self.table, &spot)
        self.pass_on(&changes, 0)
        return found

    cdef int pass_on(self, Changes *changes, uint64_t salt) except -1:
        """Tell the radix and the names. A pass of their own lets them prefetch too."""
        if self.radix is not None:
            try:
                self.radix.hold(changes.keys, changes.added, self.table_id, salt)
                self.radix.release(changes.dropped_keys, changes.dropped, self.table_id)
            except MemoryError:
                # The radix no longer agrees with this table, so its id is never used again.
                self.radix.table_info(self.table_id).views = 0
                self.radix = None
                raise
        if self.names is not None:
            self.names.put(<Cursor>changes.keys, <Cursor>changes.hashes, changes.added, 0, 1)
            self.names.take(<Cursor>changes.dropped_keys, changes.dropped, 1)
        return 0

    def add(self, bytes hashes not None, bytes values not None, uint64_t salt=0, bint counted=True):
        cdef Py_ssize_t at = 0, count = count_of(hashes, 8)
        cdef Cursor names = data_of(hashes), keys = data_of(values)
        self.check_open()
        if len(values) != len(hashes):
            raise ValueError("every hash needs one value")
        while at < count:
            self.put(names + 8 * at, keys + 8 * at, min(count - at, STEP), salt, counted)
            at += STEP

    def remove(self, bytes hashes not None):
        """Take one copy of each. Return how many were there."""
        cdef Py_ssize_t at = 0, found = 0, count = count_of(hashes, 8)
        self.check_open()
        while at < count and self.table.size:
            found += self.take(data_of(hashes) + 8 * at, min(count - at, STEP), 1)
            at += STEP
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
        cdef Scan scan
        cdef Spot spot
        scan_start(&scan, &self.table, names, count, False)
        for at in range(count):
            slot = scan_find(&scan, at, &spot)
            if slot == NULL:
                missing.append(names + 8 * at, 8)
            else:
                value = slot.value
                found.append(names + 8 * at, 8)
                values.append(&value, 8)
        return found.take(), values.take(), missing.take()

    def leading(self, bytes keys not None):
        """How many of the first keys this very table holds. A walk counts several tiers as one."""
        cdef Py_ssize_t at, count = count_of(keys, 8)
        cdef uint32_t holders = 0
        cdef Slot *node
        cdef Scan scan
        cdef Spot spot
        if self.radix is None or self.closed:
            return 0
        scan_start(&scan, &self.radix.nodes, data_of(keys), count, False)
        for at in range(count):
            node = scan_find(&scan, at, &spot)
            if node == NULL:
                return at
            if node.count != holders:
                holders = node.count
                if not has_holder(self.radix.sets.get(holders), self.table_id):
                    return at
        return count

    def cap_copies(self, bytes values not None, uint32_t most):
        """Leave at most so many copies of the blocks with these values. Scans the table.

        Return whether any block had more.
        """
        cdef bint had_more = False
        cdef BlockTable wanted = BlockTable()
        cdef Buffer doomed = Buffer()
        cdef uint64_t cursor = 0, id
        cdef size_t at
        self.check_open()
        wanted.add(values, values)
        cdef Slot *slot = table_next(&self.table, &cursor)
        while slot != NULL:
            if slot.count > most and wanted.find(slot.value) != NULL:
                id, had_more = slot.id, True
                if most:
                    slot.count = most
                else:
                    doomed.append(&id, 8)
            slot = table_next(&self.table, &cursor)
        for at in range(doomed.size // 8):
            self.take(doomed.data + 8 * at, 1, MAX_COPIES)
        return had_more

    def report_names_to(self, BlockTable names not None):
        """Keep `names` filled with key -> engine hash for every block here, from now on."""
        cdef uint64_t cursor = 0
        if names is self or names.radix is not None or names.names is not None:
            raise ValueError("names need a plain table of their own")
        table_reserve(&names.table, self.table.size)
        cdef Slot *slot = table_next(&self.table, &cursor)
        while slot != NULL:
            names.put(<Cursor>slot + NARROW, <Cursor>slot, 1, 0, 1)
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
                if shard.tags[position] != VACANT:
                    slot = slot_at(&self.table, shard, position)
                    record.hash, record.value = slot.id, slot.value
                    record.salt = self.radix.salt_of(slot.value) if self.radix is not None else 0
                    record.copies = slot.count
                    record += 1
            pieces.append(piece)
        return pieces

    def reserve(self, uint32_t entries):
        """Call before `load`, which then never resizes the table."""
        self.check_open()
        table_reserve(&self.table, entries)

    def load(self, bytes records not None):
        if self.radix is None:
            self.put_records(records)
            return
        self.radix.nodes.is_loading = True
        try:
            self.put_records(records)
        finally:
            self.radix.nodes.is_loading = False

    cdef int put_records(self, bytes records) except -1:
        cdef Py_ssize_t at, run = 0, count = count_of(records, sizeof(Record))
        cdef Record *record = <Record *>data_of(records)
        cdef uint64_t hashes[STEP]
        cdef uint64_t values[STEP]
        self.check_open()
        for at in range(count):
            hashes[run], values[run] = record.hash, record.value
            run += 1
            if (
                run == STEP
                or at + 1 == count
                or record[1].salt != record.salt
                or record[1].copies != record.copies
            ):
                self.put(<Cursor>hashes, <Cursor>values, run, record.salt, record.copies)
                run = 0
            record += 1
        return 0

    def close(self):
        """Leave every walk at once. `sweep` then frees the keys, a little at a time."""
        if not self.closed and self.radix is not None:
            self.radix.table_info(self.table_id).views = 0
        self.closed, self.names = True, None

    def sweep(self, Py_ssize_t budget):
        """Free up to `budget` keys of a closed table. Return whether none are left."""
        cdef Changes changes
        cdef Slot *slot = NULL
        self.close()
        while self.radix is not None:
            if budget <= 0:
                return False
            changes.added = changes.dropped = 0
            while changes.dropped < min(budget, STEP):
                slot = table_next(&self.table, &self.sweep_cursor)
                if slot == NULL:
                    break
                note_dropped(&changes, slot)
            self.pass_on(&changes, 0)
            budget -= changes.dropped
            if slot == NULL:
                self.radix.unused_table_ids.append(self.table_id)
                self.radix = None
        return True
