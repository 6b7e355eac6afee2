// What the headers in shared/ are written against, for a thread that has one splat or pixel.
// cpu/lanes.h gives the same names for vectors.
#pragma once

typedef float real;
typedef int whole;
typedef bool mask;

constexpr int LANES = 1;

#define for_each_lane(i) for (int i = 0; i < LANES; i++)
#define lane(v, i) (v)
#define RESTRICT __restrict__

// Records are moved 16 bytes at a time.
template <typename T> struct alignas(16) Aligned {
    T record;
};
template <typename T> INLINE T load_record(const T *source) {
    const Aligned<T> copy = *reinterpret_cast<const Aligned<T> *>(source);
    return copy.record;
}
template <typename T> INLINE void store_record(T *target, const T &value) {
    *reinterpret_cast<Aligned<T> *>(target) = Aligned<T>{value};
}

INLINE real uniform(float value) { return value; }
INLINE real load(const float *source) { return *source; }
INLINE real load_bytes(const uint8_t *source) { return *source; }
INLINE void store(float *target, real v) { *target = v; }
INLINE real choose(mask condition, real a, real b) { return condition ? a : b; }
INLINE real where(mask condition, real v) { return condition ? v : 0.0f; }

INLINE bool in_any_lane(mask condition) { return condition; }
INLINE real lesser(real a, real b) { return fminf(a, b); }
INLINE real greater(real a, real b) { return fmaxf(a, b); }
INLINE real magnitude(real v) { return fabsf(v); }
INLINE real mul_add(real a, real b, real c) { return fmaf(a, b, c); }
INLINE real reciprocal(real v) { return fast_reciprocal(v); }
INLINE real root(real v) { return fast_sqrt(v); }

INLINE real exponential(real v) { return expf(v); }
INLINE real power_of_two(real x) { return fast_exp2(x); }
INLINE real logarithm(real x) { return logf(x); }
INLINE whole count_from(int first) { return first; }
INLINE whole truncated(real v) { return (int)v; }
INLINE real to_real(whole v) { return v; }
INLINE whole whole_where(mask condition, whole v) { return condition ? v : 0; }
INLINE int add_up(whole v) { return v; }
INLINE void ask_for_next_group(const float *, int, int) {}
INLINE uint32_t float_bits(float value) { return __float_as_uint(value); }

INLINE void to_halves(uint32_t words[4], const float values[8]) {
    UNROLL for (int i = 0; i < 4; i++) { words[i] = to_half2(values[2 * i], values[2 * i + 1]); }
}
INLINE void from_halves(float values[8], const uint32_t words[4]) {
    UNROLL for (int i = 0; i < 4; i++) {
        const float2 pair = to_float2(words[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
    }
}

// Takes `count` places from a counter that all threads share, and returns the first.
INLINE uint64_t claim(uint64_t *counter, uint64_t count) { return atomicAdd(counter, count); }

// Returns the sum of the values of the threads before this one, and that of the whole block.
template <int BLOCK, typename T> INLINE T block_exclusive_sum(T value, T &total) {
    __shared__ T of_warp[BLOCK / WARP];
    const T inclusive = warp_inclusive_sum(value);
    __syncthreads(); // An earlier call's readers have finished.
    if (lane_index() == WARP - 1)
        of_warp[warp_index()] = inclusive;
    __syncthreads(); // Every warp's sum is in.
    T before = inclusive - value;
    total = 0;
    UNROLL for (int warp = 0; warp < BLOCK / WARP; warp++) {
        before += warp < warp_index() ? of_warp[warp] : 0;
        total += of_warp[warp];
    }
    return before;
}

// A block replaces each of `counts` by the sum of those before it, and returns the sum of all.
template <int BLOCK, typename Total> INLINE Total scan_in_place(int32_t *counts, int size) {
    constexpr int RUN = 4;
    Total carried = 0;
    for (int start = 0; start < size; start += BLOCK * RUN) {
        const int first = start + threadIdx.x * RUN;
        int32_t run[RUN];
        Total mine = 0, total;
        UNROLL for (int i = 0; i < RUN; i++) {
            run[i] = first + i < size ? counts[first + i] : 0;
            mine += run[i];
        }
        Total before = carried + block_exclusive_sum<BLOCK>(mine, total);
        UNROLL for (int i = 0; i < RUN; i++) {
            if (first + i < size)
                counts[first + i] = (int32_t)before;
            before += run[i];
        }
        carried += total;
    }
    return carried;
}
