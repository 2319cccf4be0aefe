# Cuts one array of token ids out of a JSON object, so that msgspec never has to look at it.
# Anything unusual is left in place for msgspec to read or to reject.

cdef extern from "json_digits.h":
    Cursor read_items_wide(Cursor at, Cursor end, uint8_t **out) noexcept

cdef extern from *:
    const uint64_t ASCII_ZEROS "0x3030303030303030ULL"
    const uint64_t ABOVE_NINE "0x7676767676767676ULL"
    const uint64_t HIGH_BITS "0x8080808080808080ULL"
    const uint64_t EVEN_BYTES "0x00FF00FF00FF00FFULL"
    const uint64_t EVEN_PAIRS "0x0000FFFF0000FFFFULL"
    const uint64_t MAX_TOKEN "0xFFFFFFFFULL"


cdef inline Cursor skip_space(Cursor at, Cursor end) noexcept:
    while at < end and at[0] in b" \n\r\t":
        at += 1
    return at


cdef Cursor skip_string(Cursor at, Cursor end) noexcept:
    """From an opening quote to just past the closing one; NULL if there is none."""
    cdef Cursor escapes
    while True:
        at = <Cursor>memchr(at + 1, b'"', end - at - 1)
        if at == NULL:
            return NULL
        escapes = at
        while (escapes - 1)[0] == b"\\":  # stops at the opening quote at the latest
            escapes -= 1
        if (at - escapes) % 2 == 0:
            return at + 1


cdef Cursor skip_json_value(Cursor at, Cursor end) noexcept:
    """To the comma or brace that ends an object's member; NULL if there is none."""
    cdef Py_ssize_t depth = 0
    while at != NULL and at < end:
        if at[0] == b'"':
            at = skip_string(at, end)
            continue
        if depth == 0 and at[0] in b",}":
            return at
        depth += (at[0] in b"[{") - (at[0] in b"]}")
        at += 1
    return NULL


cdef Cursor read_plain_tokens(Cursor at, Cursor end, uint8_t **out) noexcept:
    """Read `123,` and ` 123,` items, eight digits at a time, up to the first that is neither."""
    cdef Cursor window = at, comma, first
    cdef uint8_t *write = out[0]
    cdef uint64_t commas, digits, text
    cdef size_t width
    while end - window >= 72:
        commas = equal_bits_64(window, b",")
        if commas == 0:
            break
        while commas:
            comma = window + trailing_zeros(commas)
            commas &= commas - 1
            first = at + (at[0] == b" ")
            width = comma - first
            text = load64(first) ^ ASCII_ZEROS
            digits = text << ((64 - 8 * width) & 63)
            if (
                width - 1 > 7
                or (digits | (digits + ABOVE_NINE)) & HIGH_BITS
                or (<uint8_t>text == 0 and width > 1)
            ):
                out[0] = write
                return at
            digits = (digits * 2561) >> 8 & EVEN_BYTES
            digits = (digits * 6553601) >> 16 & EVEN_PAIRS
            store32(write, <uint32_t>((digits * 42949672960001ULL) >> 32))
            write += 4
            at = comma + 1
        window += 64
    out[0] = write
    return at


cdef Cursor read_json_tokens(Cursor at, Cursor end, Buffer tokens) except? NULL:
    """From just past `[` to just past `]`; NULL unless all between are token ids."""
    cdef uint8_t *write = tokens.room(2 * (end - at) + 4)  # a token takes two bytes or more
    cdef Cursor first
    cdef uint64_t value
    at = read_items_wide(at, end, &write)
    while True:
        first = at = skip_space(read_plain_tokens(at, end, &write), end)
        value = 0
        while at < end and at - first < 10 and c"0" <= at[0] <= c"9":
            value = 10 * value + (at[0] - c"0")
            at += 1
        if at == first or value > MAX_TOKEN or (first[0] == b"0" and at - first > 1):
            return NULL
        store32(write, <uint32_t>value)
        write += 4
        at = skip_space(at, end)
        if at == end or at[0] not in b",]":
            return NULL
        at += 1
        if (at - 1)[0] == b"]":
            tokens.size = write - tokens.data
            return at


# Most bodies fit, and then no request pays for fresh pages.
cdef Py_ssize_t REUSED_FOR_BODY_BYTES = 1 << 20
cdef Buffer reused_tokens = Buffer()


def cut_tokens(bytes body not None, bytes field not None):
    """Return the body with `field` set to null, and its tokens; or the body and None."""
    cdef Cursor start = data_of(body), end = start + len(body)
    cdef Cursor at = skip_space(start, end), name, cut_from = NULL, cut_to = NULL
    cdef Buffer tokens = reused_tokens if len(body) <= REUSED_FOR_BODY_BYTES else Buffer()
    cdef bint wanted
    tokens.size = 0
    if at == end or at[0] != b"{":
        return body, None
    while at[0] != b"}":
        name = skip_space(at + 1, end)
        at = skip_string(name, end) if name < end and name[0] == b'"' else NULL
        # An escaped name could spell the field a second time.
        if at == NULL or memchr(name, b"\\", at - name) != NULL:
            return body, None
        wanted = at - name - 2 == len(field) and memcmp(name + 1, data_of(field), len(field)) == 0
        if wanted:
            at = skip_space(at, end)
            if cut_from != NULL or at == end or at[0] != b":":
                return body, None
            cut_from = skip_space(at + 1, end)
            if cut_from == end or cut_from[0] != b"[":
                return body, None
            at = cut_to = read_json_tokens(cut_from + 1, end, tokens)
        at = skip_json_value(at, end)
        if at == NULL:
            return body, None
    if cut_from == NULL:
        return body, None
    cdef bytes packed = tokens.take()
    return bytes_between(start, cut_from) + b"null" + bytes_between(cut_to, end), packed
