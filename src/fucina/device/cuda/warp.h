// Helpers in plain CUDA C++. Blocks are one-dimensional, and a whole number of warps.
#pragma once

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

constexpr int WARP = 32;
constexpr uint32_t ALL_LANES = 0xffffffffu;

INLINE int lane_index() { return threadIdx.x % WARP; }
INLINE int warp_index() { return threadIdx.x / WARP; }

INLINE float to_float(float value) { return value; }
INLINE half to_half(float value) { return half{static_cast<uint16_t>(to_half2(value, 0.0f))}; }
INLINE float2 to_float2(half2 pair) {
    return make_float2(to_float(half{static_cast<uint16_t>(pair)}),
                       to_float(half{static_cast<uint16_t>(pair >> 16)}));
}

struct Sum {
    template <typename T> METHOD T operator()(T a, T b) const { return a + b; }
};
struct Max {
    template <typename T> METHOD T operator()(T a, T b) const { return max(a, b); }
};
struct Min {
    template <typename T> METHOD T operator()(T a, T b) const { return min(a, b); }
};

// Combines each run of LANES neighbouring lanes, and gives the result to all of them.
template <int LANES = WARP, typename T, typename Combine>
INLINE T warp_reduce(T value, Combine combine) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

template <int LANES = WARP, typename T> INLINE T warp_sum(T value) {
    return warp_reduce<LANES>(value, Sum());
}

template <int LANES = WARP, typename T> INLINE T warp_max(T value) {
    return warp_reduce<LANES>(value, Max());
}

// Returns the sum of this lane's value and those of the lanes before it.
template <typename T> INLINE T warp_inclusive_sum(T value) {
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        const T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane_index() >= distance)
            value += earlier;
    }
    return value;
}

// Combines the values of a whole block in a fixed order, and gives the result to every thread.
// Naming the block's size makes it quicker.
template <int BLOCK = 0, typename T, typename Combine>
INLINE T block_reduce(T value, Combine combine) {
    __shared__ __align__(16) T of_warp[WARP];
    value = warp_reduce(value, combine);
    __syncthreads(); // An earlier call's readers have finished.
    if (lane_index() == 0)
        of_warp[warp_index()] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < (BLOCK ? BLOCK : blockDim.x) / WARP; warp++)
        value = combine(value, of_warp[warp]);
    return value;
}

template <int BLOCK = 0, typename T> INLINE T block_sum(T value) {
    return block_reduce<BLOCK>(value, Sum());
}

template <int BLOCK = 0, typename T> INLINE T block_max(T value) {
    return block_reduce<BLOCK>(value, Max());
}
