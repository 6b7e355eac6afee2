// Vectors of LANES 32-bit elements. Arithmetic, comparison, bit operations and subscripts are the
// compiler's own operators on these types; this file adds what C has no operator for.
#pragma once

#include "kernel.h"
#include "target.h"

#include <math.h>
#include <string.h>
#if SIMD_AVX512 || SIMD_AVX2
#include <immintrin.h>
#elif SIMD_NEON
#include <arm_neon.h>
#endif

typedef float vf32 __attribute__((vector_size(4 * LANES)));
typedef int32_t vi32 __attribute__((vector_size(4 * LANES))); // Also a comparison's -1 or 0.
typedef uint32_t vu32 __attribute__((vector_size(4 * LANES)));

#define for_each_lane(i) UNROLL for (int i = 0; i < LANES; i++)

// Loads and stores need no alignment.
INLINE vf32 load_f32(const float *source) {
    vf32 v;
    memcpy(&v, source, sizeof v);
    return v;
}

INLINE vi32 load_i32(const void *source) {
    vi32 v;
    memcpy(&v, source, sizeof v);
    return v;
}

INLINE void store_f32(float *target, vf32 v) { memcpy(target, &v, sizeof v); }
INLINE void store_i32(void *target, vi32 v) { memcpy(target, &v, sizeof v); }
INLINE vi32 splat_i32(int32_t value) { return value - (vi32){0}; }
INLINE vf32 splat_f32(float value) { return value - (vf32){0}; }
INLINE vf32 to_f32(vi32 v) { return __builtin_convertvector(v, vf32); }
INLINE vf32 abs_f32(vf32 v) { return (vf32)((vi32)v & INT32_MAX); }

INLINE vi32 lane_indices(void) {
    vi32 v;
    for_each_lane(i) v[i] = i;
    return v;
}

#if SIMD_AVX512 || SIMD_AVX2
INLINE float half_to_float(half value) { return _cvtsh_ss(value); }
INLINE half float_to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
#endif

#if SIMD_AVX512

INLINE vf32 load_f16(const void *source) { return _mm512_cvtph_ps(_mm256_loadu_si256(source)); }
INLINE void store_f16(void *target, vf32 v) {
    _mm256_storeu_si256(target, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE vi32 load_u16(const void *source) {
    return (vi32)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source));
}
INLINE vi32 load_u8(const void *source) {
    return (vi32)_mm512_cvtepu8_epi32(_mm_loadu_si128(source));
}
INLINE vi32 load_i8(const void *source) {
    return (vi32)_mm512_cvtepi8_epi32(_mm_loadu_si128(source));
}
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf32 min_f32(vf32 a, vf32 b) { return _mm512_min_ps(a, b); }
INLINE vf32 max_f32(vf32 a, vf32 b) { return _mm512_max_ps(a, b); }
INLINE vf32 sqrt_f32(vf32 v) { return _mm512_sqrt_ps(v); }
INLINE vi32 round_to_i32(vf32 v) { return (vi32)_mm512_cvtps_epi32(v); }
INLINE unsigned lane_bits(vi32 mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE vf32 select_f32(vi32 mask, vf32 a, vf32 b) {
    return _mm512_mask_blend_ps((__mmask16)lane_bits(mask), b, a);
}

INLINE float sum_lanes(vf32 v) {
    const __m256 eight = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
    __m128 x = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    x += _mm_movehl_ps(x, x);
    return x[0] + x[1];
}

INLINE float max_lanes(vf32 v) { return _mm512_reduce_max_ps(v); }

#elif SIMD_AVX2

INLINE vf32 load_f16(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }
INLINE void store_f16(void *target, vf32 v) {
    _mm_storeu_si128(target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE vi32 load_u16(const void *source) {
    return (vi32)_mm256_cvtepu16_epi32(_mm_loadu_si128(source));
}
INLINE vi32 load_u8(const void *source) {
    return (vi32)_mm256_cvtepu8_epi32(_mm_loadl_epi64(source));
}
INLINE vi32 load_i8(const void *source) {
    return (vi32)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source));
}
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf32 min_f32(vf32 a, vf32 b) { return _mm256_min_ps(a, b); }
INLINE vf32 max_f32(vf32 a, vf32 b) { return _mm256_max_ps(a, b); }
INLINE vf32 sqrt_f32(vf32 v) { return _mm256_sqrt_ps(v); }
INLINE vi32 round_to_i32(vf32 v) { return (vi32)_mm256_cvtps_epi32(v); }
INLINE vf32 select_f32(vi32 mask, vf32 a, vf32 b) { return _mm256_blendv_ps(b, a, (vf32)mask); }
INLINE unsigned lane_bits(vi32 mask) { return (unsigned)_mm256_movemask_ps((vf32)mask); }

INLINE float sum_lanes(vf32 v) {
    __m128 x = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    x += _mm_movehl_ps(x, x);
    return x[0] + x[1];
}

INLINE float max_lanes(vf32 v) {
    __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    x = _mm_max_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)));
}

#elif SIMD_NEON

INLINE vf32 load_f16(const void *source) { return vcvt_f32_f16((float16x4_t)vld1_u16(source)); }
INLINE void store_f16(void *target, vf32 v) { vst1_u16(target, (uint16x4_t)vcvt_f16_f32(v)); }
INLINE float half_to_float(half value) { return vcvt_f32_f16((float16x4_t)vdup_n_u16(value))[0]; }
INLINE half float_to_half(float value) { return ((uint16x4_t)vcvt_f16_f32(splat_f32(value)))[0]; }

INLINE uint8x8_t load_four_bytes(const void *source) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    return (uint8x8_t)vdup_n_u32(word);
}
INLINE vi32 load_u16(const void *source) { return (vi32)vmovl_u16(vld1_u16(source)); }
INLINE vi32 load_u8(const void *source) {
    return (vi32)vmovl_u16(vget_low_u16(vmovl_u8(load_four_bytes(source))));
}
INLINE vi32 load_i8(const void *source) {
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_four_bytes(source))));
}
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return vfmaq_f32(c, a, b); }
INLINE vf32 select_f32(vi32 mask, vf32 a, vf32 b) { return vbslq_f32((uint32x4_t)mask, a, b); }
// Kernels count on `b` where either is NaN, which none of Arm's own minima and maxima gives.
INLINE vf32 min_f32(vf32 a, vf32 b) { return select_f32(a < b, a, b); }
INLINE vf32 max_f32(vf32 a, vf32 b) { return select_f32(a > b, a, b); }
INLINE vf32 sqrt_f32(vf32 v) { return vsqrtq_f32(v); }
INLINE vi32 round_to_i32(vf32 v) { return vcvtnq_s32_f32(v); }
INLINE unsigned lane_bits(vi32 mask) { return (unsigned)vaddvq_s32(mask & (vi32){1, 2, 4, 8}); }
INLINE float sum_lanes(vf32 v) { return vaddvq_f32(v); }
INLINE float max_lanes(vf32 v) { return vmaxvq_f32(v); }

#else

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

INLINE float half_to_float(half value) {
    FloatBits x = {.bits = (uint32_t)(value & 0x7fff) << 13};
    if ((value & 0x7c00) == 0x7c00)
        x.bits |= 0x7f800000; // Infinity or NaN.
    else
        x.value *= 0x1p112f; // Moves the exponent's bias, and normalises a subnormal.
    x.bits |= (uint32_t)(value & 0x8000) << 16;
    return x.value;
}

INLINE half float_to_half(float value) {
    FloatBits x = {.value = value};
    const half sign = x.bits >> 16 & 0x8000;
    x.bits &= 0x7fffffff;
    if (!(x.value < 65520.0f))
        return sign | (x.value == x.value ? 0x7c00 : 0x7e00);
    if (x.value < 0x1p-14f) {
        x.value += 0.5f; // The sum's last place is that of a subnormal half, so it rounds for us.
        return sign | (half)(x.bits - 0x3f000000);
    }
    return sign | (half)((x.bits - (112u << 23) + 0xfff + (x.bits >> 13 & 1)) >> 13);
}

// The vector of type `vector` whose lane `i` is `value`.
#define BY_LANE(vector, value)                                                                     \
    vector result;                                                                                 \
    for_each_lane(i) result[i] = (value);                                                          \
    return result

INLINE vf32 load_f16(const void *source) {
    BY_LANE(vf32, half_to_float(((const half *)source)[i]));
}
INLINE void store_f16(void *target, vf32 v) {
    for_each_lane(i)((half *)target)[i] = float_to_half(v[i]);
}
INLINE vi32 load_u16(const void *source) { BY_LANE(vi32, ((const uint16_t *)source)[i]); }
INLINE vi32 load_u8(const void *source) { BY_LANE(vi32, ((const uint8_t *)source)[i]); }
INLINE vi32 load_i8(const void *source) { BY_LANE(vi32, ((const int8_t *)source)[i]); }
#ifdef FP_FAST_FMAF
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { BY_LANE(vf32, fmaf(a[i], b[i], c[i])); }
#else
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return a * b + c; }
#endif
INLINE vf32 select_f32(vi32 mask, vf32 a, vf32 b) {
    return (vf32)((mask & (vi32)a) | (~mask & (vi32)b));
}
// Like the x86 instructions, these give `b` where either is NaN.
INLINE vf32 min_f32(vf32 a, vf32 b) { return select_f32(a < b, a, b); }
INLINE vf32 max_f32(vf32 a, vf32 b) { return select_f32(a > b, a, b); }
INLINE vf32 sqrt_f32(vf32 v) { BY_LANE(vf32, sqrtf(v[i])); }
INLINE vi32 round_to_i32(vf32 v) { BY_LANE(vi32, (int32_t)lrintf(v[i])); }

INLINE unsigned lane_bits(vi32 mask) {
    unsigned bits = 0;
    for_each_lane(i) bits |= (unsigned)(mask[i] < 0) << i;
    return bits;
}

#if LANES == 1
INLINE float sum_lanes(vf32 v) { return v[0]; }
INLINE float max_lanes(vf32 v) { return v[0]; }
#else
INLINE float sum_lanes(vf32 v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float max_lanes(vf32 v) { return MAX(MAX(v[0], v[2]), MAX(v[1], v[3])); }
#endif

#endif

INLINE vf32 load_bf16(const void *source) { return (vf32)((vu32)load_u16(source) << 16); }

// e^x within 3 units in the last place. Zero below -87, e^88 above 88, and NaN for NaN.
INLINE vf32 exp_f32(vf32 x) {
    const vi32 underflows = x < -87.0f;
    x = min_f32(splat_f32(88.0f), max_f32(splat_f32(-87.0f), x));
    const vi32 power = round_to_i32(x * 1.44269504f);
    // The remainder x - power * ln 2, with ln 2 in two parts so that the first product is exact.
    vf32 r = fma_f32(to_f32(power), splat_f32(-0.693359375f), x);
    r = fma_f32(to_f32(power), splat_f32(2.12194440e-4f), r);
    vf32 series = fma_f32(splat_f32(1.0f / 720), r, splat_f32(1.0f / 120));
    series = fma_f32(series, r, splat_f32(1.0f / 24));
    series = fma_f32(series, r, splat_f32(1.0f / 6));
    series = fma_f32(series, r, splat_f32(0.5f));
    series = fma_f32(series, r, splat_f32(1.0f));
    series = fma_f32(series, r, splat_f32(1.0f));
    const vf32 result = series * (vf32)((vu32)(power + 127) << 23);
    return (vf32)((vi32)result & ~underflows);
}
