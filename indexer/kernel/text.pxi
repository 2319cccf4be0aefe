# Loops over a body's bytes, and over a rendered prompt's characters.

cdef extern from "Python.h":
    int PyUnicode_KIND(object text)
    const uint8_t *PyUnicode_DATA(object text)
    Py_ssize_t PyUnicode_GetLength(object text) except -1
    Py_ssize_t PyUnicode_FindChar(
        object text, Py_UCS4 wanted, Py_ssize_t start, Py_ssize_t end, int direction
    ) except -2
    Py_ssize_t PyUnicode_Tailmatch(
        object text, object wanted, Py_ssize_t start, Py_ssize_t end, int direction
    ) except -1


def count_values(bytes json not None):
    """Count commas and opening brackets, one of which comes before each nested JSON value."""
    cdef Cursor data = data_of(json)
    cdef Py_ssize_t size = len(json), start = 0, at, total = 0
    cdef uint8_t found  # A count as narrow as the bytes lets the compiler take many at a time.
    while start < size:
        found = 0
        for at in range(start, min(size, start + 240)):
            # The two opening brackets differ in one bit.
            found += (data[at] == c",") | ((data[at] | 0x20) == c"{")
        total += found
        start += 240
    return total


cdef Py_ssize_t find_word(object text, str word, Py_ssize_t start, Py_ssize_t end) except -2:
    """A separator's first character is rare, so looking for that beats `str.find`."""
    cdef Py_UCS4 first = word[0]
    while True:
        start = PyUnicode_FindChar(text, first, start, end, 1)
        if start < 0 or PyUnicode_Tailmatch(text, word, start, end, -1):
            return start
        start += 1


cdef inline uint64_t hash_stretch(object text, size_t start, size_t end, uint64_t state) noexcept:
    """Hash characters as Python stores them, with their width in the seed."""
    cdef size_t width = PyUnicode_KIND(text)
    if start == end:
        return state
    return hash_bytes(
        PyUnicode_DATA(text) + start * width, (end - start) * width, state + width * PRIME64_1
    )


@cython.final
cdef class Segments:
    """A text, given in pieces, cut at each separator that lies within one piece.

    The pieces are neither joined nor encoded. Equal keys mean equal segments, but equal segments
    have equal keys only if they come in the same pieces. It is cut in `most_cuts` places at most.
    """

    cdef readonly list keys
    cdef tuple pieces
    cdef Buffer bounds  # Each segment's first piece and offset, and then its last piece and offset.

    def __cinit__(self, pieces, str separator not None, uint64_t seed, Py_ssize_t most_cuts):
        if not separator:
            raise ValueError("the separator is empty")
        self.pieces = tuple(pieces) or ("",)
        self.keys = []
        self.bounds = Buffer()
        # The first segment has keys of its own, because a text's start may be given a space.
        cdef uint64_t state = seed + PRIME64_2
        cdef Py_ssize_t number = 0, start, end = 0, found
        self.mark(0, 0)
        for number in range(len(self.pieces)):
            piece = self.pieces[number]
            start, end = 0, PyUnicode_GetLength(piece)
            while len(self.keys) < most_cuts:
                found = find_word(piece, separator, start, end)
                if found < 0:
                    break
                self.keys.append(hash_stretch(piece, start, found, state))
                start, state = found + len(separator), seed
                self.mark(number, found)
                self.mark(number, start)
            state = hash_stretch(piece, start, end, state)
        self.keys.append(state)
        self.mark(number, end)

    cdef int mark(self, Py_ssize_t number, Py_ssize_t offset) except -1:
        cdef Py_ssize_t[2] place = [number, offset]
        return self.bounds.append(place, sizeof(place))

    def text(self, Py_ssize_t segment):
        if <size_t>segment >= self.bounds.size // (4 * sizeof(Py_ssize_t)):
            raise IndexError("there is no such segment")
        cdef Py_ssize_t *bounds = <Py_ssize_t *>self.bounds.data + 4 * segment
        cdef list parts = list(self.pieces[bounds[0] : bounds[2] + 1])
        parts[len(parts) - 1] = parts[len(parts) - 1][: bounds[3]]
        parts[0] = parts[0][bounds[1] :]
        return "".join(parts)
