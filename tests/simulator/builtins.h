// What NVRTC has built in, as far as fucina's kernels use it.
#pragma once

#include "scheduler.h"

#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __constant__ const
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

#define VECTORS(name, T)                                                                           \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                             \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                                       \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                     \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, unsigned)

// Mathematics. Declaring it here saves the time that <math.h> takes to compile.
extern "C" {
float sqrtf(float), expf(float), exp2f(float), logf(float), log2f(float), log1pf(float),
    tanhf(float), fabsf(float), rintf(float), fminf(float, float), fmaxf(float, float),
    fmaf(float, float, float);
double fmax(double, double), rint(double);
void sincosf(float, float *, float *);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline int __float2int_rn(float x) { return x == x ? int(rintf(x)) : 0; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
template <typename A, typename B> inline auto min(A a, B b) { return a < b ? a : b; }
template <typename A, typename B> inline auto max(A a, B b) { return a > b ? a : b; }

template <typename To, typename From> inline To bits_as(const From &value) {
    To result = {};
    __builtin_memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
inline float __int_as_float(int x) { return bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

// Memory. Only one thread runs at a time, so atomics are plain updates.
template <typename T> inline T __ldg(const T *address) { return *address; }
template <typename T> inline T __ldcg(const T *address) { return *address; }
inline void __threadfence() {}
#define ATOMIC(name, update)                                                                       \
    template <typename T, typename V> inline T name(T *address, V operand) {                       \
        const T old = *address, value = operand;                                                   \
        *address = update;                                                                         \
        return old;                                                                                \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)

// Blocks and warps.
inline void __syncthreads() { simulator_barrier(false); }
inline int __syncthreads_count(bool vote) { return simulator_barrier(vote); }
inline int __syncthreads_or(bool vote) { return __syncthreads_count(vote) > 0; }

template <typename T> inline const Offer *exchange(unsigned mask, const T &value) {
    const Offer offer = bits_as<Offer>(value);
    return simulator_exchange(mask, &offer);
}
inline void __syncwarp(unsigned mask = ~0u) { exchange(mask, 0); }

template <typename T> inline T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return bits_as<T>(exchange(mask, value)[threadIdx.x % 32 & -width | source & width - 1]);
}
template <typename T> inline T __shfl_xor_sync(unsigned mask, T value, int flip) {
    return __shfl_sync(mask, value, threadIdx.x ^ flip);
}
template <typename T> inline T __shfl_up_sync(unsigned mask, T value, int step, int width = 32) {
    const int lane = threadIdx.x % width;
    return __shfl_sync(mask, value, lane >= step ? lane - step : lane, width);
}

// Returns the lanes of `mask` that offer `wanted`.
inline unsigned lanes_offering(unsigned mask, uint64_t mine, uint64_t wanted) {
    const uint64_t offer[2] = {mine, true}, expected[2] = {wanted, true};
    const Offer *offers = exchange(mask, offer);
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; lane++)
        lanes |= unsigned(!__builtin_memcmp(offers + lane, expected, sizeof expected)) << lane;
    return lanes & mask;
}
inline unsigned __ballot_sync(unsigned mask, bool vote) { return lanes_offering(mask, vote, true); }
inline int __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline unsigned __match_any_sync(unsigned mask, uint64_t key) {
    return lanes_offering(mask, key, key);
}
