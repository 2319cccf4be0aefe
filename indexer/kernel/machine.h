/* The few operations that Cython cannot spell: unaligned loads, wide multiplies and SIMD. */
#pragma once
#include <stdint.h>
#include <string.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif
#if defined(__SSE2__) && !defined(KVROUTER_NO_SIMD)
#define USE_SSE2
#include <emmintrin.h>
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "kvrouter's block keys and snapshots assume a little-endian machine"
#endif

static inline uint32_t load32(const void *p) { uint32_t v; memcpy(&v, p, 4); return v; }
static inline uint64_t load64(const void *p) { uint64_t v; memcpy(&v, p, 8); return v; }
static inline void store32(void *p, uint32_t v) { memcpy(p, &v, 4); }
static inline void store64(void *p, uint64_t v) { memcpy(p, &v, 8); }

static inline uint64_t fold_multiply(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Bit i is set where p[i] is `byte`, for 16 bytes. */
static inline uint32_t equal_bits(const uint8_t *p, uint8_t byte) {
#ifdef USE_SSE2
    __m128i bytes = _mm_loadu_si128((const __m128i *)p);
    return _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi32(byte * 0x01010101u)));
#else
    const uint64_t ones = 0x0101010101010101, low = 0x7F * ones;
    uint32_t bits = 0;
    for (int i = 0; i < 16; i += 8) {
        uint64_t difference = load64(p + i) ^ byte * ones;
        uint64_t zeros = ~(((difference & low) + low) | difference | low);
        bits |= (uint32_t)((zeros >> 7) * 0x0102040810204080 >> 56) << i;
    }
    return bits;
#endif
}

/* The same for 64 bytes. */
static inline uint64_t equal_bits_64(const uint8_t *p, uint8_t byte) {
    uint64_t bits = 0;
    for (int i = 0; i < 64; i += 16) bits |= (uint64_t)equal_bits(p + i, byte) << i;
    return bits;
}

/* The empty statement stops GCC from deleting a function that does nothing but prefetch. */
static inline void prefetch(const void *p) {
    __builtin_prefetch(p);
    __asm__ volatile("");
}

/* For conditions that no branch predictor can learn. */
static inline uint64_t choose(int condition, uint64_t yes, uint64_t no) {
    return no ^ ((yes ^ no) & -(uint64_t)(condition != 0));
}

/* Clears whichever 16-bit half has fewer bits set. */
static inline uint32_t half_with_more_bits(uint32_t bits) {
    uint32_t n = bits - (bits >> 1 & 0x55555555);
    n = (n & 0x33333333) + (n >> 2 & 0x33333333);
    n = (n + (n >> 4)) & 0x0F0F0F0F;
    n += n >> 8;
    return bits & 0xFFFFu << 16 * ((n >> 16 & 0xFF) > (n & 0xFF));
}

static inline void trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
