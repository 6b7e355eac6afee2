// What the headers in shared/ are written against: a `real` holds one number of each of LANES
// splats or pixels. cuda/lanes.h gives the same names for one thread.
#pragma once

#include "simd.h"

typedef vf32 real;
typedef vi32 whole;
typedef vi32 mask;

#define lane(v, i) (v)[i]
#define load_record(source) (*(source))
#define store_record(target, value) (*(target) = (value))
#define prefetch(address) __builtin_prefetch(address)
#define RESTRICT restrict

INLINE real uniform(float value) { return splat_f32(value); }
INLINE real load(const float *source) { return load_f32(source); }
INLINE real load_bytes(const uint8_t *source) { return to_f32(load_u8(source)); }
INLINE void store(float *target, real v) { store_f32(target, v); }
INLINE real choose(mask condition, real a, real b) { return select_f32(condition, a, b); }
INLINE real where(mask condition, real v) { return (real)(condition & (vi32)v); } // Else zero.

// `lesser` and `greater` give `b` where `a` is NaN. Where `b` is, backends differ.
#if SIMD_NEON
INLINE bool in_any_lane(mask condition) { return vmaxvq_u32((uint32x4_t)condition); }
INLINE real lesser(real a, real b) { return vminnmq_f32(a, b); }
INLINE real greater(real a, real b) { return vmaxnmq_f32(a, b); }
#else
INLINE bool in_any_lane(mask condition) { return lane_bits(condition); }
INLINE real lesser(real a, real b) { return min_f32(a, b); }
INLINE real greater(real a, real b) { return max_f32(a, b); }
#endif
INLINE real magnitude(real v) { return abs_f32(v); }
INLINE real mul_add(real a, real b, real c) { return fma_f32(a, b, c); }
INLINE real reciprocal(real v) { return 1.0f / v; }
INLINE real root(real v) { return sqrt_f32(v); }

INLINE real exponential(real v) { return exp_f32(v); }

INLINE whole count_from(int first) { return lane_indices() + first; }
INLINE whole truncated(real v) { return __builtin_convertvector(v, whole); }
INLINE real to_real(whole v) { return to_f32(v); }
INLINE whole whole_where(mask condition, whole v) { return condition & v; }
INLINE int add_up(whole v) { return (int)sum_lanes(to_f32(v)); } // Exact below 2^24.

// A running sum of vectors. With AVX-512 it takes one half at a time, and so has AVX2's bits.
#if SIMD_AVX512
typedef __m256 Total;
INLINE void add_to(Total *total, real v) {
    *total = (*total + _mm512_castps512_ps256(v)) + _mm512_extractf32x8_ps(v, 1);
}
INLINE float total_of(Total total) { return sum_lanes(_mm512_insertf32x8(uniform(0), total, 0)); }
#else
typedef real Total;
INLINE void add_to(Total *total, real v) { *total += v; }
INLINE float total_of(Total total) { return sum_lanes(total); }
#endif

INLINE uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

#if SIMD_AVX512
INLINE void to_halves(uint32_t words[4], const float values[8]) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(values), _MM_FROUND_TO_NEAREST_INT);
    memcpy(words, &halves, sizeof halves);
}
INLINE void from_halves(float values[8], const uint32_t words[4]) {
    _mm256_storeu_ps(values, _mm256_cvtph_ps(_mm_loadu_si128((const void *)words)));
}
#else
INLINE void to_halves(uint32_t words[4], const float values[8]) {
    half halves[8];
    for (int i = 0; i < 8; i += LANES)
        store_f16(halves + i, load(values + i));
    memcpy(words, halves, 8 * sizeof(half));
}
INLINE void from_halves(float values[8], const uint32_t words[4]) {
    half halves[8];
    memcpy(halves, words, sizeof halves);
    for (int i = 0; i < 8; i += LANES)
        store(values + i, load_f16(halves + i));
}
#endif

// Takes `count` places from a counter that all threads share, and returns the first.
INLINE uint64_t claim(uint64_t *counter, uint64_t count) {
    return __atomic_fetch_add(counter, count, __ATOMIC_RELAXED);
}

// A record of a cache line or less lies in at most two.
#define prefetch_record(source) (prefetch(source), prefetch((const char *)((source) + 1) - 1))

// Row by row is no order that a processor foresees. So the vectors of one group of splats each ask
// for their share of the next group of an array of `rows` rows.
INLINE void ask_for_next_group(const float *array, int first, int rows) {
    const uintptr_t share = (uintptr_t)array + sizeof(float) * rows * (first + (uintptr_t)GROUP);
    for (size_t offset = 0; offset < sizeof(real) * rows; offset += CACHE_LINE)
        prefetch((const void *)(share + offset));
}

// 2^x within 3e-6 for x in [-126, 0]; elsewhere, anything.
INLINE real power_of_two(real x) {
    const real shifted = x + 0x1.8p23f; // Its low bits are x, rounded.
    const real r = x - (shifted - 0x1.8p23f);
    real series = mul_add(uniform(0.0095701019f), r, uniform(0.0559178603f));
    series = mul_add(series, r, uniform(0.2402474483f));
    series = mul_add(series, r, uniform(0.6931218147f));
    series = mul_add(series, r, uniform(0.9999992614f));
    return (real)((vu32)series + ((vu32)shifted << 23));
}

// For positive, normal x.
INLINE real logarithm(real x) {
    const vi32 power = ((vi32)x - 0x3f3504f3) >> 23; // Leaves a mantissa around 1.
    const real mantissa = (real)((vu32)x - ((vu32)power << 23));
    const real t = (mantissa - 1.0f) / (mantissa + 1.0f), s = t * t;
    const real series = 2.0f + s * (2.0f / 3 + s * (2.0f / 5 + s * (2.0f / 7 + s * (2.0f / 9))));
    return to_f32(power) * 0.693147181f + t * series;
}

// Moments of unseen splats decay into subnormal numbers, which cost some processors a hundred
// cycles each. Returns the mode to restore.
#if SIMD_AVX512 || SIMD_AVX2
INLINE unsigned flush_subnormals(void) {
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}
INLINE void restore_mode(unsigned mode) { _mm_setcsr(mode); }
#else
INLINE unsigned flush_subnormals(void) { return 0; }
INLINE void restore_mode(unsigned mode) { (void)mode; }
#endif
