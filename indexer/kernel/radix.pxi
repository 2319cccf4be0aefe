# Every rank's radix tree, overlaid. A key names a path from the root, so a node needs no links.
# Each BlockTable registers under a table id, with its owner and which of four views it counts in.

cdef enum:
    VIEWS = 4

cdef struct TableInfo:
    uint32_t owner
    uint32_t views  # each view is a bit; 0 once the table is closed

cdef struct Walker:
    uint32_t owner
    uint32_t alive  # the views whose prefix is still unbroken
    Py_ssize_t blocks[VIEWS]


@cython.final
cdef class Radix:
    cdef Table nodes  # key -> holder set, in the count
    cdef Table salts  # key -> hash of its namespace, for salted keys only
    cdef HolderSets sets
    cdef Buffer table_infos, walkers, present
    cdef list unused_table_ids
    cdef readonly Py_ssize_t entries

    def __cinit__(self):
        table_open(&self.nodes, 256, NARROW)
        table_open(&self.salts, 256, WIDE)
        self.sets = HolderSets()
        self.table_infos = Buffer()
        self.walkers = Buffer()
        self.present = Buffer()
        self.unused_table_ids = []

    def __dealloc__(self):
        table_close(&self.nodes)
        table_close(&self.salts)

    def __len__(self):
        return self.nodes.size

    @property
    def allocated_bytes(self):
        return table_bytes(&self.nodes) + table_bytes(&self.salts)

    cdef inline TableInfo *table_info(self, uint32_t number) noexcept:
        return <TableInfo *>self.table_infos.data + number

    cdef int64_t register_table(self, uint32_t owner, uint32_t views) except -1:
        cdef TableInfo info = TableInfo(owner, views & ((1 << VIEWS) - 1))
        cdef size_t extra
        if owner >= self.present.size:
            extra = <size_t>owner + 1 - self.present.size
            memset(self.present.room(extra), 0, extra)
            self.present.size += extra
        if not self.unused_table_ids:
            self.table_infos.append(&info, sizeof(TableInfo))
            return self.table_infos.size // sizeof(TableInfo) - 1
        cdef uint32_t number = self.unused_table_ids.pop()
        self.table_info(number)[0] = info
        return number

    cdef int hold(
        self, uint64_t *keys, Py_ssize_t count, uint32_t table_id, uint64_t salt
    ) except -1:
        cdef Scan scan
        cdef Spot spot
        cdef Slot *node
        cdef Py_ssize_t at
        scan_start(&scan, &self.nodes, <Cursor>keys, count, True)
        for at in range(count):
            node = scan_locate(&scan, at, &spot)
            table_fill(&self.nodes, &spot, node, <uint32_t>self.sets.move(node.count, table_id, 1))
        self.entries += count
        return self.note_salt(keys, count, salt) if salt else 0

    cdef int note_salt(self, uint64_t *keys, Py_ssize_t count, uint64_t salt) except -1:
        cdef Scan scan
        cdef Spot spot
        cdef Slot *salted
        cdef Py_ssize_t at
        scan_start(&scan, &self.salts, <Cursor>keys, count, True)
        for at in range(count):
            salted = scan_locate(&scan, at, &spot)
            table_fill(&self.salts, &spot, salted, 1)
            salted.value = salt
        return 0

    cdef int release(self, uint64_t *keys, Py_ssize_t count, uint32_t table_id) except -1:
        cdef Scan scan
        cdef Spot spot
        cdef Slot *node
        cdef Py_ssize_t at
        cdef uint32_t holders
        scan_start(&scan, &self.nodes, <Cursor>keys, count, False)
        for at in range(count):
            node = scan_find(&scan, at, &spot)
            if node == NULL:
                raise RuntimeError("a table names a key that the radix lacks")
            holders = <uint32_t>self.sets.move(node.count, table_id, -1)
            if holders:
                node.count = holders
                continue
            table_erase(&self.nodes, &spot)
            if self.salts.size:
                table_discard(&self.salts, keys[at])
        self.entries -= count
        return 0

    cpdef uint64_t salt_of(self, uint64_t key) noexcept:
        cdef Slot *salted = table_find(&self.salts, key) if self.salts.size else NULL
        return salted.value if salted != NULL else 0

    cdef Py_ssize_t start_walkers(self, HolderSet *first) except -1:
        cdef Walker *walkers = <Walker *>self.walkers.room(first.size * sizeof(Walker))
        cdef Py_ssize_t count = 0
        cdef uint32_t at, owner
        self.mark(first)
        for at in range(first.size):
            owner = self.table_info(first.holders[at].table_id).owner
            if self.present.data[owner]:
                memset(&walkers[count], 0, sizeof(Walker))
                walkers[count].owner, walkers[count].alive = owner, self.present.data[owner]
                self.present.data[owner] = 0
                count += 1
        return count

    cdef inline void mark(self, HolderSet *holders) noexcept:
        cdef uint32_t at
        cdef TableInfo *info
        for at in range(holders.size):
            info = self.table_info(holders.holders[at].table_id)
            self.present.data[info.owner] |= info.views

    cdef Py_ssize_t narrow(self, HolderSet *holders, Py_ssize_t walking, Py_ssize_t depth) noexcept:
        """End, at `depth`, each view that lacks this set. Finished walkers move to the back."""
        cdef Walker *walkers = <Walker *>self.walkers.data
        cdef Py_ssize_t at
        cdef uint32_t ended, view
        self.mark(holders)
        for at in range(walking - 1, -1, -1):
            ended = walkers[at].alive & ~self.present.data[walkers[at].owner]
            if ended == 0:
                continue
            for view in range(<uint32_t>VIEWS):
                if ended >> view & 1:
                    walkers[at].blocks[view] = depth
            walkers[at].alive ^= ended
            if walkers[at].alive == 0:
                walking -= 1
                walkers[at], walkers[walking] = walkers[walking], walkers[at]
        for at in range(holders.size):
            self.present.data[self.table_info(holders.holders[at].table_id).owner] = 0
        return walking

    def walk(self, bytes keys not None, Py_ssize_t limit, int32_t block_size):
        """For each owner of the first key, its unbroken prefix in each view, in tokens."""
        cdef Cursor path = data_of(keys)
        cdef Py_ssize_t depth = 0, count = min(count_of(keys, 8), limit)
        cdef Slot *node = table_find(&self.nodes, load64(path)) if count > 0 else NULL
        if node == NULL:
            return {}
        cdef uint32_t holders = node.count
        cdef Py_ssize_t started = self.start_walkers(self.sets.get(holders)), walking = started
        cdef Scan scan
        cdef Spot spot
        scan_start(&scan, &self.nodes, path, count, False)
        while walking and depth < count:
            node = scan_find(&scan, depth, &spot)
            if node == NULL:
                break
            if node.count != holders:
                holders = node.count
                walking = self.narrow(self.sets.get(holders), walking, depth)
            depth += 1
        self.narrow(self.sets.get(0), walking, depth)
        return self.report(started, block_size)

    cdef dict report(self, Py_ssize_t count, Py_ssize_t block_size):
        cdef dict found = {}
        cdef Walker *walkers = <Walker *>self.walkers.data
        cdef Py_ssize_t at
        cdef Py_ssize_t *blocks
        tokens = None
        for at in range(count):
            blocks = walkers[at].blocks
            # Most of a large fleet ends at the same place, and can share one tuple.
            if at == 0 or memcmp(blocks, walkers[at - 1].blocks, VIEWS * sizeof(Py_ssize_t)):
                tokens = (
                    blocks[0] * block_size,
                    blocks[1] * block_size,
                    blocks[2] * block_size,
                    blocks[3] * block_size,
                )
            found[walkers[at].owner] = tokens
        return found
