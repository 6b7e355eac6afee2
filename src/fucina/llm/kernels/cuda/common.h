// What several of the language-model kernels share.
#pragma once

constexpr float LOG2_E = 1.44269504f;

// Every kernel here starts early, and calls this once on every thread. Before that it may read
// weights, and what the host wrote: counts, positions and page tables.
INLINE void await_inputs() {
    wait_for_earlier_launches();
    let_next_launch_start();
}

// Returns an integer that sorts as the float does, with NaNs at the ends.
INLINE uint32_t sort_key(float value) {
    const uint32_t bits = __float_as_uint(value + 0.0f); // The sum turns -0 into 0.
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float from_sort_key(uint32_t key) {
    return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key);
}

// Tells whether this block is the last of `blocks` to get here; it then sees what the others wrote.
// The counter is zero before the first arrives, and after the last.
INLINE bool is_last_to_arrive(uint32_t *counter, int blocks) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(counter, blocks - 1) == blocks - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}
