// Chooses the vector instructions. A new set gets a name and a lane count here, and its own form of
// each primitive that tests these names; whatever it leaves out falls to the portable form.
#pragma once

// A kernel gets AVX-512 only if it says, with this constant, that its shapes fill sixteen lanes.
// It needs VNNI as well, unless it says FLOATS_ONLY: it multiplies no bytes.
#ifndef MAX_LANES
#define MAX_LANES 8
#endif

#if !defined(SIMD_PORTABLE) && MAX_LANES >= 16 && defined(__AVX512BW__) &&                         \
    defined(__AVX512DQ__) && (defined(__AVX512VNNI__) || defined(FLOATS_ONLY)) &&                  \
    defined(__FMA__) && defined(__F16C__)
#define SIMD_AVX512 1
#define LANES 16
#elif !defined(SIMD_PORTABLE) && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define SIMD_AVX2 1
#define LANES 8
#elif !defined(SIMD_PORTABLE) && defined(__aarch64__) && defined(__ARM_NEON)
#define SIMD_NEON 1
#define LANES 4
#ifdef __ARM_FEATURE_DOTPROD
#define SIMD_DOTPROD 1
#ifdef __ARM_FEATURE_MATMUL_INT8
#define SIMD_I8MM 1
#endif
#endif
#elif defined(SIMD_SCALAR) // With SIMD_PORTABLE: the baseline that vectors are measured against.
#define LANES 1
#else
#define LANES 4
#endif

#if SIMD_AVX512 || SIMD_NEON
#define VECTOR_REGISTERS 32
#else
#define VECTOR_REGISTERS 16
#endif
