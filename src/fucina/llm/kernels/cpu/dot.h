// Integer dot products: each 32-bit lane multiplies four weight codes by four input codes. These
// are the routines that another instruction set (NEON's sdot, VNNI's dpbusd) replaces.
#pragma once

#include "simd.h"

typedef int16_t vi16 __attribute__((vector_size(4 * LANES)));
typedef uint16_t vu16 __attribute__((vector_size(4 * LANES)));

// Keeps a running sum in one register. Left alone, compilers regroup integer sums and spill them.
#if SIMD_AVX2
#define PIN(vector) __asm__("" : "+x"(vector))
#else
#define PIN(vector) (void)0
#endif

#if SIMD_AVX2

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

// Stores 32 integers within [-127, 127] as bytes.
INLINE void store_bytes(int8_t *target, const vi32 values[32 / LANES]) {
    const __m256i low = _mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]);
    const __m256i high = _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]);
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store_i32(target, (vi32)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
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

#endif

// One 32-bit word in every lane.
INLINE vi32 splat_word(const void *source) {
    int32_t word;
    memcpy(&word, source, sizeof word);
    return splat_i32(word);
}
