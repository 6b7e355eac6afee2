// Integer dot products, in which each 32-bit lane multiplies four weight codes by four input codes,
// and look-ups of bytes. These are the routines that another instruction set replaces.
#pragma once

#include "simd.h"

typedef uint8_t vu8 __attribute__((vector_size(4 * LANES)));
typedef int16_t vi16 __attribute__((vector_size(4 * LANES)));
typedef uint16_t vu16 __attribute__((vector_size(4 * LANES)));

// Keeps a running sum in one register. Left alone, compilers regroup integer sums and spill them.
#if SIMD_AVX512
#define PIN(vector) __asm__("" : "+v"(vector))
#elif SIMD_AVX2
#define PIN(vector) __asm__("" : "+x"(vector))
#elif SIMD_NEON
#define PIN(vector) __asm__("" : "+w"(vector))
#else
#define PIN(vector) (void)0
#endif

// Whether `add_products` adds a lane's four products to a 32-bit sum.
#if SIMD_AVX512 || SIMD_NEON
#define QUAD_PRODUCTS 1
#else
#define QUAD_PRODUCTS 0
#endif

// Whether signed codes cost no more than unsigned ones.
#if SIMD_NEON
#define SIGNED_PRODUCTS 1
#else
#define SIGNED_PRODUCTS 0
#endif

#if SIMD_AVX512

// Adds a lane's four products of unsigned codes and the signed bytes of one quad of `inputs`.
// Compilers do not fold the intrinsic's broadcast into the instruction.
INLINE vi32 add_products(vi32 sums, vi32 codes, const int8_t *inputs, int quad) {
    __asm__("vpdpbusd %2%{1to16%}, %1, %0"
            : "+v"(sums)
            : "v"(codes), "m"(*(const int8_t (*)[4])(inputs + 4 * quad)));
    return sums;
}

INLINE int add_lanes(vi32 v) { return _mm512_reduce_add_epi32((__m512i)v); }

// Stores 32 integers within [-127, 127] as bytes.
INLINE void store_bytes(int8_t *target, const vi32 values[32 / LANES]) {
    _mm_storeu_si128((void *)target, _mm512_cvtepi32_epi8((__m512i)values[0]));
    _mm_storeu_si128((void *)(target + 16), _mm512_cvtepi32_epi8((__m512i)values[1]));
}

// Sixteen bytes, as `look_up` takes them.
INLINE vu8 load_table(const void *source) {
    return (vu8)_mm512_broadcast_i32x4(_mm_loadu_si128(source));
}

// The table's entry for the low four bits of each index, or zero where the top bit is set.
INLINE vu8 look_up(vu8 table, vu8 indices) {
    return (vu8)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

// Signed bytes less 16, but no less than -128.
INLINE vu8 next_sixteen(vu8 indices) {
    return (vu8)_mm512_subs_epi8((__m512i)indices, _mm512_set1_epi8(16));
}

#elif SIMD_AVX2

// The sum of each two neighbouring products of unsigned and signed bytes. It must fit 16 bits.
INLINE vu16 multiply_pairs(vi32 unsigned_bytes, vi32 signed_bytes) {
    return (vu16)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

// The sum of each lane's two signed halves.
INLINE vi32 add_halves(vu16 pairs) {
    return (vi32)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}

// A lane's four products of signed bytes. Only `codes` may hold -128.
INLINE vi32 dot_signed(vi32 codes, vi32 inputs) {
    const __m256i signed_inputs = _mm256_sign_epi8((__m256i)inputs, (__m256i)codes);
    return add_halves(multiply_pairs((vi32)_mm256_abs_epi8((__m256i)codes), (vi32)signed_inputs));
}

INLINE void store_bytes(int8_t *target, const vi32 values[32 / LANES]) {
    const __m256i low = _mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]);
    const __m256i high = _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]);
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store_i32(target, (vi32)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
}

INLINE vu8 load_table(const void *source) {
    return (vu8)_mm256_broadcastsi128_si256(_mm_loadu_si128(source));
}

INLINE vu8 look_up(vu8 table, vu8 indices) {
    return (vu8)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

INLINE vu8 next_sixteen(vu8 indices) {
    return (vu8)_mm256_subs_epi8((__m256i)indices, _mm256_set1_epi8(16));
}

#elif SIMD_NEON

// Adds each lane's four products of `codes` and one lane of `quads`. Here both are signed, and only
// the codes may hold -128.
INLINE vi32 add_products_of_lane(vi32 sums, vi32 codes, vi32 quads, int lane) {
    const int8x16_t bytes = (int8x16_t)codes;
#if SIMD_DOTPROD
    return lane == 0   ? vdotq_laneq_s32(sums, bytes, (int8x16_t)quads, 0)
           : lane == 1 ? vdotq_laneq_s32(sums, bytes, (int8x16_t)quads, 1)
           : lane == 2 ? vdotq_laneq_s32(sums, bytes, (int8x16_t)quads, 2)
                       : vdotq_laneq_s32(sums, bytes, (int8x16_t)quads, 3);
#else
    const int8x16_t factors = (int8x16_t)splat_i32(quads[lane]);
    const int16x8_t low = vmull_s8(vget_low_s8(bytes), vget_low_s8(factors));
    return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(bytes, factors)));
#endif
}

INLINE vi32 add_products(vi32 sums, vi32 codes, const int8_t *inputs, int quad) {
    return add_products_of_lane(sums, codes, load_i32(inputs + quad / 4 * 16), quad % 4);
}

INLINE int add_lanes(vi32 v) { return vaddvq_s32(v); }

INLINE void store_bytes(int8_t *target, const vi32 values[32 / LANES]) {
    UNROLL for (int i = 0; i < 32 / LANES; i += 4) {
        const int16x8_t low = vuzp1q_s16((int16x8_t)values[i], (int16x8_t)values[i + 1]);
        const int16x8_t high = vuzp1q_s16((int16x8_t)values[i + 2], (int16x8_t)values[i + 3]);
        vst1q_s8(target + i * LANES, vuzp1q_s8((int8x16_t)low, (int8x16_t)high));
    }
}

INLINE vu8 load_table(const void *source) { return vld1q_u8(source); }

// Here an index must be below 16.
INLINE vu8 look_up(vu8 table, vu8 indices) { return vqtbl1q_u8(table, indices); }

// Bytes of one nibble of `low` under one nibble of `high`. Each is the upper nibble, or the lower.
INLINE vu8 join_nibbles(vu8 low, bool upper_of_low, vu8 high, bool upper_of_high) {
    return upper_of_high ? vsriq_n_u8(high, upper_of_low ? low : low << 4, 4)
                         : vsliq_n_u8(upper_of_low ? low >> 4 : low, high, 4);
}

#else

INLINE vi16 even_bytes(vi32 bytes) { return (vi16)((vu16)bytes << 8) >> 8; }
INLINE vi16 odd_bytes(vi32 bytes) { return (vi16)bytes >> 8; }

INLINE vu16 multiply_pairs(vi32 unsigned_bytes, vi32 signed_bytes) {
    return ((vu16)unsigned_bytes & 0xff) * (vu16)even_bytes(signed_bytes) +
           ((vu16)unsigned_bytes >> 8) * (vu16)odd_bytes(signed_bytes);
}

INLINE vi32 add_halves(vu16 pairs) {
    return ((vi32)((vu32)pairs << 16) >> 16) + ((vi32)pairs >> 16);
}

INLINE vi32 dot_signed(vi32 codes, vi32 inputs) {
    return add_halves(
        (vu16)(even_bytes(codes) * even_bytes(inputs) + odd_bytes(codes) * odd_bytes(inputs)));
}

INLINE void store_bytes(int8_t *target, const vi32 values[32 / LANES]) {
    for (int i = 0; i < 32; i++)
        target[i] = (int8_t)values[i / LANES][i % LANES];
}

INLINE vu8 load_table(const void *source) { return (vu8)load_i32(source); }

static inline vu8 look_up(vu8 table, vu8 indices) {
    for (size_t i = 0; i < sizeof indices; i++)
        indices[i] = indices[i] & 0x80 ? 0 : table[indices[i] & 15];
    return indices;
}

#endif

// The entry of a table of 256 bytes for each index.
INLINE vu8 look_up_wide(const char *table, vu8 indices) {
#if SIMD_AVX512 && defined(__AVX512VBMI__)
    __m512i halves[2];
    UNROLL for (int i = 0; i < 2; i++) {
        halves[i] = _mm512_permutex2var_epi8(_mm512_loadu_si512(table + 128 * i), (__m512i)indices,
                                             _mm512_loadu_si512(table + 128 * i + 64));
    }
    return (vu8)_mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)indices), halves[0], halves[1]);
#elif SIMD_AVX512 || SIMD_AVX2
    // An index meets each sixteen of its half up to its own, so their differences telescope.
    vu8 entries = {0};
    UNROLL for (int first = 0; first < 256; first += 128) {
        vu8 rest = indices ^ (uint8_t)first, before = {0};
        UNROLL for (int part = first; part < first + 128; part += 16) {
            entries ^= look_up(load_table(table + part) ^ before, rest);
            before = load_table(table + part);
            rest = next_sixteen(rest);
        }
    }
    return entries;
#elif SIMD_NEON
    // An index outside a quarter of the table leaves its entry as it is.
    vu8 entries = vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), indices);
    UNROLL for (int first = 64; first < 256; first += 64) {
        entries = vqtbx4q_u8(entries, vld1q_u8_x4((const uint8_t *)table + first),
                             indices - (uint8_t)first);
    }
    return entries;
#else
    for (size_t i = 0; i < sizeof indices; i++)
        indices[i] = (uint8_t)table[indices[i]];
    return indices;
#endif
}

// One 32-bit word in every lane.
INLINE vi32 splat_word(const void *source) {
    int32_t word;
    memcpy(&word, source, sizeof word);
    return splat_i32(word);
}
