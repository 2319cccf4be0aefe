# XXH3-64 with a seed. The constants are the algorithm's own.

cdef enum:
    SECRET_SIZE = 192
    STRIPE = 64
    STRIPES_PER_ROUND = 16

cdef uint8_t SECRET[SECRET_SIZE]
cdef bytes default_secret = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
memcpy(SECRET, data_of(default_secret), SECRET_SIZE)

cdef extern from *:
    const uint64_t PRIME32_1 "0x9E3779B1ULL"
    const uint64_t PRIME32_2 "0x85EBCA77ULL"
    const uint64_t PRIME32_3 "0xC2B2AE3DULL"
    const uint64_t PRIME64_1 "0x9E3779B185EBCA87ULL"
    const uint64_t PRIME64_2 "0xC2B2AE3D27D4EB4FULL"
    const uint64_t PRIME64_3 "0x165667B19E3779F9ULL"
    const uint64_t PRIME64_4 "0x85EBCA77C2B2AE63ULL"
    const uint64_t PRIME64_5 "0x27D4EB2F165667C5ULL"
    const uint64_t PRIME_MIX_1 "0x165667919E3779F9ULL"
    const uint64_t PRIME_MIX_2 "0x9FB21C651E98DF25ULL"


cdef inline uint64_t rotate_left(uint64_t value, int bits) noexcept nogil:
    return value << bits | value >> (64 - bits)


cdef inline uint64_t avalanche(uint64_t state) noexcept nogil:
    state = (state ^ state >> 37) * PRIME_MIX_1
    return state ^ state >> 32


cdef inline uint64_t mix_16(Cursor data, Cursor secret, uint64_t seed) noexcept nogil:
    return fold_multiply(
        load64(data) ^ (load64(secret) + seed), load64(data + 8) ^ (load64(secret + 8) - seed)
    )


cdef uint64_t hash_0_to_3(Cursor data, size_t size, uint64_t seed) noexcept nogil:
    cdef uint64_t state
    if size == 0:
        state = seed ^ load64(SECRET + 56) ^ load64(SECRET + 64)
    else:
        state = <uint64_t>data[0] << 16 | <uint64_t>data[size >> 1] << 24 | data[size - 1]
        state = (state | size << 8) ^ (<uint64_t>(load32(SECRET) ^ load32(SECRET + 4)) + seed)
    state = (state ^ state >> 33) * PRIME64_2
    state = (state ^ state >> 29) * PRIME64_3
    return state ^ state >> 32


cdef inline uint64_t hash_4_to_8(Cursor data, size_t size, uint64_t seed) noexcept nogil:
    seed ^= <uint64_t>swap32(<uint32_t>seed) << 32
    cdef uint64_t state = load32(data + size - 4) + (<uint64_t>load32(data) << 32)
    state ^= (load64(SECRET + 8) ^ load64(SECRET + 16)) - seed
    state = (state ^ rotate_left(state, 49) ^ rotate_left(state, 24)) * PRIME_MIX_2
    state = (state ^ ((state >> 35) + size)) * PRIME_MIX_2
    return state ^ state >> 28


cdef inline uint64_t hash_9_to_16(
    uint64_t first, uint64_t last, size_t size, uint64_t seed
) noexcept nogil:
    first ^= (load64(SECRET + 24) ^ load64(SECRET + 32)) + seed
    last ^= (load64(SECRET + 40) ^ load64(SECRET + 48)) - seed
    return avalanche(size + swap64(first) + last + fold_multiply(first, last))


cdef inline uint64_t hash_17_to_128(Cursor data, size_t size, uint64_t seed) noexcept nogil:
    cdef uint64_t state = size * PRIME64_1
    cdef size_t pair
    for pair in range((size + 31) // 32):
        state += mix_16(data + 16 * pair, SECRET + 32 * pair, seed)
        state += mix_16(data + size - 16 * (pair + 1), SECRET + 32 * pair + 16, seed)
    return avalanche(state)


cdef uint64_t hash_129_to_240(Cursor data, size_t size, uint64_t seed) noexcept nogil:
    cdef uint64_t state = size * PRIME64_1
    cdef size_t part
    for part in range(8):
        state += mix_16(data + 16 * part, SECRET + 16 * part, seed)
    state = avalanche(state)
    for part in range(8, size // 16):
        state += mix_16(data + 16 * part, SECRET + 16 * (part - 8) + 3, seed)
    return avalanche(state + mix_16(data + size - 16, SECRET + 119, seed))


cdef inline void absorb_stripe(uint64_t *lanes, Cursor data, Cursor secret) noexcept nogil:
    cdef int lane
    cdef uint64_t word, keyed
    for lane in range(8):
        word = load64(data + 8 * lane)
        keyed = word ^ load64(secret + 8 * lane)
        lanes[lane ^ 1] += word
        lanes[lane] += <uint32_t>keyed * (keyed >> 32)


cdef uint64_t hash_long(Cursor data, size_t size, uint64_t seed) noexcept nogil:
    cdef uint8_t secret[SECRET_SIZE]
    cdef uint64_t[8] lanes = [
        PRIME32_3, PRIME64_1, PRIME64_2, PRIME64_3, PRIME64_4, PRIME32_2, PRIME64_5, PRIME32_1
    ]
    cdef size_t stripe, at
    cdef uint64_t state = size * PRIME64_1
    for at in range(<size_t>SECRET_SIZE // 16):
        store64(secret + 16 * at, load64(SECRET + 16 * at) + seed)
        store64(secret + 16 * at + 8, load64(SECRET + 16 * at + 8) - seed)
    for stripe in range((size - 1) // STRIPE):
        absorb_stripe(lanes, data + STRIPE * stripe, secret + 8 * (stripe % STRIPES_PER_ROUND))
        if (stripe + 1) % STRIPES_PER_ROUND == 0:
            for at in range(8):
                lanes[at] ^= lanes[at] >> 47 ^ load64(secret + SECRET_SIZE - STRIPE + 8 * at)
                lanes[at] *= PRIME32_1
    absorb_stripe(lanes, data + size - STRIPE, secret + SECRET_SIZE - STRIPE - 7)
    for at in range(4):
        state += mix_16(<Cursor>(lanes + 2 * at), secret + 11 + 16 * at, 0)
    return avalanche(state)


cdef inline uint64_t hash_bytes(Cursor data, size_t size, uint64_t seed) noexcept nogil:
    if size > 240:
        return hash_long(data, size, seed)
    if size > 128:
        return hash_129_to_240(data, size, seed)
    if size > 16:
        return hash_17_to_128(data, size, seed)
    if size > 8:
        return hash_9_to_16(load64(data), load64(data + size - 8), size, seed)
    return hash_4_to_8(data, size, seed) if size > 3 else hash_0_to_3(data, size, seed)


def xxh3(bytes data not None, uint64_t seed=0):
    return hash_bytes(data_of(data), len(data), seed)
