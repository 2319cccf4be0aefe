# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# cython: auto_pickle=False
"""The loops over tokens and blocks. One module, so that the C compiler can inline across parts."""

import os

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memchr, memcmp, memcpy, memset


cdef extern from "machine.h" nogil:
    uint32_t load32(const void *p)
    uint64_t load64(const void *p)
    void store32(void *p, uint32_t value)
    void store64(void *p, uint64_t value)
    uint64_t fold_multiply(uint64_t a, uint64_t b)
    uint32_t equal_bits(const uint8_t *p, uint8_t byte)
    uint64_t equal_bits_64(const uint8_t *p, uint8_t byte)
    uint64_t choose(bint condition, uint64_t yes, uint64_t no)
    uint32_t half_with_more_bits(uint32_t bits)
    void trim_heap()
    uint32_t swap32 "__builtin_bswap32"(uint32_t value)
    uint64_t swap64 "__builtin_bswap64"(uint64_t value)
    int trailing_zeros "__builtin_ctzll"(uint64_t value)
    void prefetch(const void *p)


include "buffers.pxi"
include "xxh3.pxi"
include "keys.pxi"
include "json_tokens.pxi"
include "text.pxi"
include "dlpack.pxi"
include "msgpack.pxi"
include "batches.pxi"
include "table.pxi"
include "prefetching.pxi"
include "holders.pxi"
include "radix.pxi"
include "block_table.pxi"
include "windows.pxi"
