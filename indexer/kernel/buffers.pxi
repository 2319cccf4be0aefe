# Tokens (u32) and hashes (u64) cross into Python packed in bytes, never as lists.

ctypedef const uint8_t *Cursor


cdef inline uint8_t *data_of(bytes packed) noexcept:
    return <uint8_t *>PyBytes_AS_STRING(packed)


cdef inline bytes new_bytes(Py_ssize_t size):
    return PyBytes_FromStringAndSize(NULL, size)


cdef inline bytes bytes_between(Cursor start, Cursor end):
    return PyBytes_FromStringAndSize(<const char *>start, end - start)


cdef inline Py_ssize_t count_of(bytes packed, Py_ssize_t width) except -1:
    if len(packed) % width:
        raise ValueError(f"{len(packed)} bytes are not a whole number of {width}-byte items")
    return len(packed) // width


@cython.final
cdef class Buffer:
    """A growing scratch area."""

    cdef uint8_t *data
    cdef size_t size, capacity

    def __dealloc__(self):
        free(self.data)

    cdef inline uint8_t *room(self, size_t extra) except NULL:
        """Return the end of the data, with at least `extra` writable bytes after it."""
        cdef size_t capacity
        cdef void *grown
        if self.size + extra >= self.capacity:
            capacity = 2 * (self.size + extra) + 64
            grown = realloc(self.data, capacity)
            if grown == NULL:
                raise MemoryError()
            self.data, self.capacity = <uint8_t *>grown, capacity
        return self.data + self.size

    cdef inline int append(self, const void *source, size_t size) except -1:
        memcpy(self.room(size), source, size)
        self.size += size
        return 0

    cdef bytes take(self):
        cdef bytes taken = PyBytes_FromStringAndSize(<char *>self.data, self.size)
        self.size = 0
        return taken


def release_free_memory():
    """Hand the allocator's free pages back to the system. Other threads run meanwhile."""
    with nogil:
        trim_heap()
