/* The few operations that Cython cannot spell: unaligned loads, wide multiplies and SIMD. */
#include <stdint.h>
#include <string.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif
#ifdef __SSE2__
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

/* Bit i is set where p[i] is a comma, for 64 bytes. */
static inline uint64_t comma_bits(const uint8_t *p) {
    uint64_t bits = 0;
#ifdef __SSE2__
    for (int i = 0; i < 64; i += 16) {
        __m128i same = _mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)(p + i)), _mm_set1_epi8(','));
        bits |= (uint64_t)(uint16_t)_mm_movemask_epi8(same) << i;
    }
#else
    for (int i = 0; i < 64; i++) bits |= (uint64_t)(p[i] == ',') << i;
#endif
    return bits;
}

static inline void trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
