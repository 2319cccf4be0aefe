# Loops over many ids work on three at a time, so that memory is fetched before it is needed: the
# tags of the furthest, the slot of the next, and the one whose turn it is. What the early steps
# learn is only a guess by then, since the table has changed meanwhile; a wrong one costs a search.

cdef enum:
    LOOKAHEAD = 8  # how many ids lie between one step and the next
    RING = 32

cdef struct Guess:
    Homes homes
    size_t position
    uint32_t capacity  # the shard's, when the homes were worked out

cdef struct Scan:
    Table *table
    Cursor ids
    Py_ssize_t count
    Guess guesses[RING]


cdef inline void scan_tags(Scan *scan, size_t at) noexcept:
    cdef Guess *guess = &scan.guesses[at % RING]
    guess.homes = homes_of(scan.table, load64(scan.ids + 8 * at))
    guess.capacity = guess.homes.shard.capacity
    prefetch(guess.homes.shard.tags + guess.homes.first)
    prefetch(guess.homes.shard.tags + guess.homes.second)


cdef inline void scan_slot(Scan *scan, size_t at, bint or_vacancy) noexcept:
    cdef Guess *guess = &scan.guesses[at % RING]
    cdef Shard *shard = guess.homes.shard
    guess.position = <size_t>-1
    if shard.capacity != guess.capacity or shard.capacity == 0:
        return
    cdef uint32_t candidates = tagged(&guess.homes, guess.homes.tag)
    if or_vacancy and candidates == 0:
        candidates = half_with_more_bits(tagged(&guess.homes, VACANT))
    if candidates:
        guess.position = lowest_position(&guess.homes, candidates)
        prefetch(slot_at(scan.table, shard, guess.position))
        prefetch(<uint8_t *>slot_at(scan.table, shard, guess.position + 1) - 1)


cdef inline void scan_start(
    Scan *scan, Table *table, Cursor ids, Py_ssize_t count, bint or_vacancy
) noexcept:
    cdef Py_ssize_t at
    scan.table, scan.ids, scan.count = table, ids, count
    for at in range(min(count, 2 * LOOKAHEAD)):
        scan_tags(scan, at)
    for at in range(min(count, LOOKAHEAD)):
        scan_slot(scan, at, or_vacancy)


cdef inline Guess *scan_step(Scan *scan, Py_ssize_t at, bint or_vacancy) noexcept:
    if at + 2 * LOOKAHEAD < scan.count:
        scan_tags(scan, at + 2 * LOOKAHEAD)
    if at + LOOKAHEAD < scan.count:
        scan_slot(scan, at + LOOKAHEAD, or_vacancy)
    return &scan.guesses[<size_t>at % RING]


cdef inline Slot *guessed_slot(Table *table, Guess *guess, uint64_t id, Spot *spot) noexcept:
    cdef Shard *shard = guess.homes.shard
    if guess.position >= shard.capacity or shard.tags[guess.position] == VACANT:
        return NULL
    cdef Slot *slot = slot_at(table, shard, guess.position)
    spot[0] = Spot(shard, guess.position, guess.homes.tag)
    return slot if slot.id == id else NULL


cdef inline Slot *scan_find(Scan *scan, Py_ssize_t at, Spot *spot) noexcept:
    """`table_seek` for the id at `at`. Call it for each id, in order."""
    cdef uint64_t id = load64(scan.ids + 8 * at)
    cdef Slot *slot = guessed_slot(scan.table, scan_step(scan, at, False), id, spot)
    return slot if slot != NULL else table_seek(scan.table, id, spot)


cdef inline Slot *scan_locate(Scan *scan, Py_ssize_t at, Spot *spot) except NULL:
    """`table_locate` for the id at `at`. Call it for each id, in order."""
    cdef uint64_t id = load64(scan.ids + 8 * at)
    cdef Guess *guess = scan_step(scan, at, True)
    cdef Shard *shard = guess.homes.shard
    if (
        guess.position < shard.capacity == guess.capacity
        and shard.tags[guess.position] == VACANT
        and not is_crowded(shard, shard.size)
        and not tagged(&guess.homes, guess.homes.tag)
    ):
        spot[0] = Spot(shard, guess.position, guess.homes.tag)
        return vacant_slot(scan.table, spot, id)
    cdef Slot *slot = guessed_slot(scan.table, guess, id, spot)
    return slot if slot != NULL else table_locate(scan.table, id, spot)
