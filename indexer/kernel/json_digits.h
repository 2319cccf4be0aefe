/* Reads `123,` and ` 123,` items eight at a time, on processors with AVX2.
 * It stops before any group with something else in it, and leaves that to the scalar reader. */
#include "machine.h"

#if defined(__x86_64__) && defined(USE_SSE2)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,bmi,popcnt")))
#define STRETCH_BYTES 2048

/* `starts` has five offsets. Gives each item's digits as two numbers of four; marks `bad`. */
AVX2 static inline __m256i four_items(const uint8_t *at, const uint32_t *starts, __m256i *bad) {
    const __m256i zero = _mm256_setzero_si256(), one = _mm256_set1_epi64x(1);
    const __m256i low_byte = _mm256_set1_epi64x(0xFF);
    __m256i text = _mm256_set_epi64x(
        load64(at + starts[3]), load64(at + starts[2]), load64(at + starts[1]), load64(at + starts[0]));
    __m128i spans = _mm_sub_epi32(
        _mm_loadu_si128((const __m128i *)(starts + 1)), _mm_loadu_si128((const __m128i *)starts));
    __m256i width = _mm256_sub_epi64(_mm256_cvtepu32_epi64(spans), one);
    __m256i faults = _mm256_cmpgt_epi64(width, _mm256_set1_epi64x(8));

    __m256i spaced = _mm256_cmpeq_epi64(_mm256_and_si256(text, low_byte), _mm256_set1_epi64x(' '));
    text = _mm256_blendv_epi8(text, _mm256_srli_epi64(text, 8), spaced);
    text = _mm256_xor_si256(text, _mm256_set1_epi8('0'));
    width = _mm256_add_epi64(width, spaced);
    __m256i zero_first = _mm256_cmpeq_epi64(_mm256_and_si256(text, low_byte), zero);
    faults = _mm256_or_si256(faults, _mm256_cmpgt_epi64(one, width));
    faults = _mm256_or_si256(faults, _mm256_and_si256(zero_first, _mm256_cmpgt_epi64(width, one)));

    __m256i padding = _mm256_sub_epi64(_mm256_set1_epi64x(64), _mm256_slli_epi64(width, 3));
    __m256i digits = _mm256_sllv_epi64(text, padding);
    faults = _mm256_or_si256(faults, _mm256_subs_epu8(digits, _mm256_set1_epi8(9)));
    *bad = _mm256_or_si256(*bad, faults);
    __m256i pairs = _mm256_maddubs_epi16(digits, _mm256_set1_epi16(1 << 8 | 10));
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32(1 << 16 | 100));
}

/* Lists where each item starts. Sixteen are written whether or not there are so many, since a
 * branch on the count would be mispredicted in most windows. */
AVX2 static inline size_t find_starts(const uint8_t *at, const uint8_t *end, uint32_t *starts) {
    size_t count = 0;
    starts[0] = 0;
    for (uint32_t offset = 0; offset < STRETCH_BYTES && end - at - offset >= 72; offset += 64) {
        uint64_t commas = equal_bits_64(at + offset, ',');
        uint32_t *next = starts + count + 1;
        count += _mm_popcnt_u64(commas);
        do {
#pragma GCC unroll 16
            for (int i = 0; i < 16; i++, commas = _blsr_u64(commas))
                *next++ = offset + 1 + (uint32_t)_tzcnt_u64(commas);
        } while (commas);
    }
    return count;
}

AVX2 static const uint8_t *read_items_avx2(const uint8_t *at, const uint8_t *end, uint8_t **out) {
    uint32_t starts[1 + STRETCH_BYTES + 16];
    for (size_t count; (count = find_starts(at, end, starts) & ~(size_t)7); at += starts[count]) {
        for (size_t item = 0; item < count; item += 8) {
            __m256i bad = _mm256_setzero_si256();
            __m256i first = four_items(at, starts + item, &bad);
            __m256i second = four_items(at, starts + item + 4, &bad);
            if (!_mm256_testz_si256(bad, bad)) return at + starts[item];
            __m256i values = _mm256_madd_epi16(
                _mm256_packus_epi32(first, second), _mm256_set1_epi32(1 << 16 | 10000));
            _mm256_storeu_si256((__m256i *)*out, _mm256_permute4x64_epi64(values, 0xD8));
            *out += 32;
        }
    }
    return at;
}

static inline const uint8_t *read_items_wide(const uint8_t *at, const uint8_t *end, uint8_t **out) {
    int is_able = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi");
    return is_able ? read_items_avx2(at, end, out) : at;
}
#else
static inline const uint8_t *read_items_wide(const uint8_t *at, const uint8_t *end, uint8_t **out) {
    return at;
}
#endif
