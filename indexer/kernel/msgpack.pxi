# Just enough MessagePack to find and pack the long arrays of an event.
# Each reader returns the position after what it read, or NULL if that is not there.

cdef enum Kind:
    OTHER
    NIL
    UNSIGNED
    NEGATIVE
    TEXT
    BINARY
    ARRAY
    MAP

cdef struct Item:
    Kind kind
    uint64_t value  # an integer's bits, or a length

cdef enum:
    NIL_BYTE = 0xC0
    UINT64_BYTE = 0xCF
    SHORT_ARRAY_BYTE = 0x90
    FULL_HASH_BYTES = 32


cdef inline Cursor read_number(Cursor at, Cursor end, int width, Item *item) noexcept:
    cdef int byte
    if end - at < width:
        return NULL
    if width == 8:
        item.value = swap64(load64(at))
    else:
        item.value = 0
        for byte in range(width):
            item.value = item.value << 8 | at[byte]
    return at + width


cdef inline Cursor pass_over(Cursor at, Cursor end, uint64_t size) noexcept:
    return at + size if at != NULL and <uint64_t>(end - at) >= size else NULL


cdef Cursor read_item(Cursor at, Cursor end, Item *item) noexcept:
    """Read a scalar whole, or the header of an array or a map."""
    if at == NULL or at >= end:
        return NULL
    cdef uint8_t tag = at[0]
    cdef int unused_bits
    at += 1
    item.kind, item.value = OTHER, 0
    if 0xCC <= tag <= 0xCF:
        item.kind = UNSIGNED
        return read_number(at, end, 1 << (tag - 0xCC), item)
    if tag < 0x80:
        item.kind, item.value = UNSIGNED, tag
    elif tag < 0xA0:
        item.kind, item.value = MAP if tag < 0x90 else ARRAY, tag & 0x0F
    elif tag < 0xC0:
        item.kind, item.value = TEXT, tag & 0x1F
        at = pass_over(at, end, item.value)
    elif tag >= 0xE0:
        item.kind, item.value = NEGATIVE, <uint64_t>(<int64_t>tag - 256)
    elif tag == NIL_BYTE:
        item.kind = NIL
    elif 0xD0 <= tag <= 0xD3:
        at = read_number(at, end, 1 << (tag - 0xD0), item)
        unused_bits = 64 - (8 << (tag - 0xD0))
        item.value = <uint64_t>(<int64_t>(item.value << unused_bits) >> unused_bits)
        item.kind = NEGATIVE if item.value >> 63 else UNSIGNED
    elif tag >= 0xDC:
        item.kind = ARRAY if tag < 0xDE else MAP
        at = read_number(at, end, 2 << (tag & 1), item)
    elif tag >= 0xD9 or 0xC4 <= tag <= 0xC6:
        item.kind = TEXT if tag >= 0xD9 else BINARY
        at = read_number(at, end, 1 << (tag - (0xD9 if tag >= 0xD9 else 0xC4)), item)
        at = pass_over(at, end, item.value)
    elif tag >= 0xD4:  # extension of fixed size
        at = pass_over(at, end, 1 + (1 << (tag - 0xD4)))
    elif tag >= 0xCA:  # float
        at = pass_over(at, end, 4 << (tag - 0xCA))
    elif tag >= 0xC7:  # extension
        at = read_number(at, end, 1 << (tag - 0xC7), item)
        at = pass_over(at, end, item.value + 1)
    elif tag == 0xC1:  # reserved
        return NULL
    return at


cdef Cursor skip_values(Cursor at, Cursor end, uint64_t pending) noexcept:
    """Nesting only raises the count, so no input can exhaust the stack."""
    cdef Item item
    while pending:
        at = read_item(at, end, &item)
        if at == NULL or pending > <uint64_t>(end - at) + 1:
            return NULL
        pending -= 1
        if item.kind == ARRAY or item.kind == MAP:
            pending += item.value << (item.kind == MAP)
    return at


cdef inline Cursor read_array_header(Cursor at, Cursor end, uint64_t *count) noexcept:
    cdef Item item
    if at != NULL and at < end and at[0] & 0xF0 == SHORT_ARRAY_BYTE:
        at, item = at + 1, Item(ARRAY, at[0] & 0x0F)
    else:
        at = read_item(at, end, &item)
    if at == NULL or item.kind != ARRAY or item.value > <uint64_t>(end - at):
        return NULL
    count[0] = item.value
    return at


cdef inline uint64_t shorten_hash(Cursor end, size_t size) noexcept:
    # A large block's hash may be its parts' hashes joined; the last one names it everywhere.
    size = min(size, <size_t>FULL_HASH_BYTES)
    return hash_bytes(end - size, size, 0)


def engine_hash(bytes digest not None):
    """The 64 bits that stand for a hash sent as bytes."""
    return shorten_hash(data_of(digest) + len(digest), len(digest))


cdef inline Cursor read_hashes(Cursor at, Cursor end, Buffer hashes) except? NULL:
    """Append an array of engine hashes. On failure nothing is appended."""
    cdef uint64_t count = 0, block
    cdef Item item
    at = read_array_header(at, end, &count)
    cdef uint8_t *out = hashes.room(8 * count)
    for block in range(count):
        if end - at > 8 and at[0] == UINT64_BYTE:
            store64(out + 8 * block, swap64(load64(at + 1)))
            at += 9
            continue
        at = read_item(at, end, &item)
        if at == NULL:
            return NULL
        if item.kind == BINARY or item.kind == TEXT:
            item.value = shorten_hash(at, item.value)
        elif item.kind != UNSIGNED and item.kind != NEGATIVE:
            return NULL
        store64(out + 8 * block, item.value)
    hashes.size += 8 * count
    return at


cdef inline Cursor read_token(Cursor at, Cursor end, uint32_t *token) noexcept:
    cdef Item item
    at = read_item(at, end, &item)
    if at == NULL or item.kind != UNSIGNED or item.value > MAX_TOKEN:
        return NULL
    token[0] = <uint32_t>item.value
    return at


# By an unsigned integer's first byte: its length, or 0 where the general reader is needed;
# and the shift and mask that leave its value out of eight bytes read big-endian.
cdef uint8_t TOKEN_LENGTH[256]
cdef uint8_t TOKEN_SHIFT[256]
cdef uint32_t TOKEN_MASK[256]
for first_byte in range(0x80):
    TOKEN_LENGTH[first_byte], TOKEN_SHIFT[first_byte], TOKEN_MASK[first_byte] = 1, 56, 0x7F
for first_byte, value_bytes in ((0xCC, 1), (0xCD, 2), (0xCE, 4)):
    TOKEN_LENGTH[first_byte] = 1 + value_bytes
    TOKEN_SHIFT[first_byte] = 56 - 8 * value_bytes
    TOKEN_MASK[first_byte] = 256**value_bytes - 1


cdef inline uint32_t short_token(Cursor at) noexcept:
    return <uint32_t>(swap64(load64(at)) >> TOKEN_SHIFT[at[0]]) & TOKEN_MASK[at[0]]


cdef inline uint64_t token_starts(Cursor at) noexcept:
    """A bit for each of 64 bytes that begins a token, if all are tokens of up to five bytes.

    Finding them all at once is what makes this fast: no token waits for the one before it.
    """
    cdef uint64_t four = equal_bits_64(at, 0xCE)
    cdef uint64_t two = equal_bits_64(at, 0xCD) | four
    cdef uint64_t markers = equal_bits_64(at, 0xCC) | two
    cdef uint64_t inside, false_markers
    while True:
        inside = markers << 1 | (two & markers) << 2 | (four & markers) << 3 | (four & markers) << 4
        false_markers = markers & inside
        if false_markers == 0:
            return ~inside
        markers ^= false_markers & -false_markers  # only the first is sure to be part of a value


cdef Cursor read_tokens(Cursor at, Cursor end, uint64_t count, uint8_t *out) noexcept:
    cdef uint8_t *stop = out + 4 * count
    cdef uint8_t *write
    cdef uint32_t token = 0, valid
    cdef uint64_t starts
    cdef Cursor start = at
    while stop - out >= 4 * 64 and end - at >= 72:
        starts, write, valid = token_starts(at), out, 1
        while starts:
            start = at + trailing_zeros(starts)
            starts &= starts - 1
            valid &= TOKEN_MASK[start[0]]
            store32(write, short_token(start))
            write += 4
        if not valid:
            break
        at, out = start + TOKEN_LENGTH[start[0]], write
    while out < stop:
        if end - at >= 8 and TOKEN_LENGTH[at[0]]:
            token = short_token(at)
            at += TOKEN_LENGTH[at[0]]
        else:
            at = read_token(at, end, &token)
            if at == NULL:
                return NULL
        store32(out, token)
        out += 4
    return at


cdef Cursor read_token_pairs(Cursor at, Cursor end, uint64_t count, uint8_t *out) noexcept:
    """Read `count` overlapping [token, next] pairs as `count` + 1 tokens."""
    cdef uint64_t pair, size = 0
    cdef uint32_t token = 0, following = 0
    for pair in range(count):
        at = read_token(read_array_header(at, end, &size), end, &token)
        if at == NULL or size != 2 or (pair and token != following):
            return NULL
        at = read_token(at, end, &following)
        store32(out + 4 * pair, token)
    store32(out + 4 * count, following)
    return at
