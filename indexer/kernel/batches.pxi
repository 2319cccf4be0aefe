# Splits an event batch into events, each as its packed arrays and the small rest for msgspec.

cdef enum Field:
    UNREAD
    HASHES
    TOKENS
    EXTRA_KEYS

cdef enum:
    MAX_EVENTS = 1 << 20  # an event of one byte costs two hundred to hold


cdef inline bint spells(Cursor end, Item *item, const char *name, size_t size) noexcept:
    return item.kind == TEXT and item.value == size and memcmp(end - size, name, size) == 0


cdef Field field_named(Cursor at, Cursor end) noexcept:
    cdef Item item
    at = read_item(at, end, &item)
    if at == NULL:
        return UNREAD
    if spells(at, &item, "block_hashes", 12):
        return HASHES
    if spells(at, &item, "token_ids", 9):
        return TOKENS
    return EXTRA_KEYS if spells(at, &item, "extra_keys", 10) else UNREAD


cdef inline Field field_at(uint64_t position) noexcept:
    return HASHES if position == 1 else TOKENS if position == 3 else (
        EXTRA_KEYS if position == 8 else UNREAD
    )


cdef Cursor skip_nils(Cursor at, Cursor end) noexcept:
    """Pass an array that holds only nils."""
    cdef uint64_t count = 0, entry
    at = read_array_header(at, end, &count)
    for entry in range(count):
        if at[entry] != NIL_BYTE:
            return NULL
    return pass_over(at, end, count)


@cython.final
cdef class RawEvent:
    """One event, or a run of events that carry no tokens and differ only in their hashes."""

    cdef readonly bytes fields  # the event with its packed arrays set to nil
    cdef readonly bytes hashes  # None if absent or malformed
    cdef readonly bytes wire_hashes  # the first event's array as it was sent
    cdef readonly bytes tokens  # None if absent or malformed
    cdef readonly bint paired
    cdef readonly Py_ssize_t count


@cython.final
cdef class BatchReader:
    cdef Cursor end, hashes_from, hashes_to
    cdef Buffer fields, hashes

    def __cinit__(self):
        self.fields, self.hashes = Buffer(), Buffer()

    cdef Cursor pack_tokens(self, Cursor at, RawEvent event) except? NULL:
        cdef uint64_t count = 0, pair_size = 0
        at = read_array_header(at, self.end, &count)
        if at == NULL:
            return NULL
        event.paired = count > 0 and read_array_header(at, self.end, &pair_size) != NULL
        cdef bytes tokens = new_bytes(4 * (count + event.paired))
        if event.paired:
            at = read_token_pairs(at, self.end, count, data_of(tokens))
        else:
            at = read_tokens(at, self.end, count, data_of(tokens))
        if at != NULL:
            event.tokens = tokens
        return at

    cdef Cursor pack(self, Field field, Cursor at, RawEvent event) except? NULL:
        """Take a field's array out of the event; NULL leaves it there."""
        if field == TOKENS:
            event.tokens, event.paired = None, False
            return self.pack_tokens(at, event)
        if field == HASHES:
            self.hashes.size = 0
            self.hashes_from, self.hashes_to = at, read_hashes(at, self.end, self.hashes)
            return self.hashes_to
        return skip_nils(at, self.end) if field == EXTRA_KEYS else NULL

    cdef Cursor read_fields(self, Cursor at, RawEvent event) except? NULL:
        cdef Cursor copied = at, packed_to
        cdef Item item
        cdef uint64_t position
        cdef Field field
        cdef uint8_t nil = NIL_BYTE
        at = read_item(at, self.end, &item)
        if at != NULL and (item.kind == MAP or item.kind == ARRAY):
            for position in range(item.value):
                field = field_at(position)
                if item.kind == MAP:
                    field = field_named(at, self.end)
                    at = skip_values(at, self.end, 1)
                packed_to = self.pack(field, at, event)
                if packed_to != NULL:
                    self.fields.append(copied, at - copied)
                    self.fields.append(&nil, 1)
                    at = copied = packed_to
                else:
                    at = skip_values(at, self.end, 1)
                if at == NULL:
                    break
        if at != NULL:
            self.fields.append(copied, at - copied)
            event.fields = self.fields.take()
        return at

    cdef Cursor merge_twins(
        self, Cursor first, Cursor at, RawEvent event, uint64_t most
    ) except NULL:
        """Absorb following events that repeat the one at `first` around other hashes."""
        cdef Py_ssize_t before = self.hashes_from - first, after = at - self.hashes_to
        cdef Cursor rest
        cdef size_t kept
        while <uint64_t>event.count < most and self.end - at > before:
            if memcmp(at, first, before):
                break
            kept = self.hashes.size
            rest = read_hashes(at + before, self.end, self.hashes)
            if rest == NULL or self.end - rest < after or memcmp(rest, self.hashes_to, after):
                self.hashes.size = kept
                break
            at = rest + after
            event.count += 1
        return at

    cdef Cursor read_events(self, Cursor at, list events) except? NULL:
        cdef uint64_t left = 0
        cdef Cursor first
        cdef RawEvent event
        at = read_array_header(at, self.end, &left)
        while left:
            if len(events) == MAX_EVENTS:
                raise ValueError(f"it has more than {<int>MAX_EVENTS} events")
            event = RawEvent.__new__(RawEvent)
            event.count, self.hashes_to, first = 1, NULL, at
            at = self.read_fields(at, event)
            if at == NULL:
                break
            if self.hashes_to != NULL:
                if not event.tokens:
                    at = self.merge_twins(first, at, event, left)
                event.hashes = self.hashes.take()
                event.wire_hashes = bytes_between(self.hashes_from, self.hashes_to)
            events.append(event)
            left -= event.count
        return at


def split_batch(bytes payload not None):
    """Return a batch with its events set to nil, and those events."""
    cdef BatchReader reader = BatchReader.__new__(BatchReader)
    cdef Cursor start = data_of(payload), events_from, events_to
    cdef uint64_t parts = 0
    cdef list events = []
    reader.end = start + len(payload)
    events_from = skip_values(read_array_header(start, reader.end, &parts), reader.end, 1)
    events_to = reader.read_events(events_from, events) if parts >= 2 else NULL
    if events_to == NULL or skip_values(events_to, reader.end, parts - 2) != reader.end:
        raise ValueError("it is not a complete [timestamp, events, rank] array")
    rest = bytes_between(start, events_from) + b"\xc0" + bytes_between(events_to, reader.end)
    return rest, events
