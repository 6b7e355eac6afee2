// Chooses the vector instructions. A new set gets a name and a lane count here, and its own form of
// each primitive that tests these names; whatever it leaves out falls to the portable form.
#pragma once

#if !defined(SIMD_PORTABLE) && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define SIMD_AVX2 1
#define LANES 8
#elif defined(SIMD_SCALAR) // With SIMD_PORTABLE: the baseline that vectors are measured against.
#define LANES 1
#else
#define LANES 4
#endif
