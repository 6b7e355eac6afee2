// What several of the language-model kernels share.
#pragma once

constexpr float LOG2_E = 1.44269504f;

// Every kernel here starts early, and calls this once on every thread. Before that it may read
// weights, and what no launch may write: counts, positions, sequences, rows and page tables.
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

// These sort as magnitudes do. Unlike fmaxf, comparing them does not drop a NaN.
INLINE uint32_t magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffffu; }

// `turn` is a cosine and a sine. Every rounding is spelt out, to be the same in every kernel.
INLINE float2 rotate(float2 pair, float2 turn) {
    return make_float2(fmaf(pair.x, turn.x, -(pair.y * turn.y)),
                       fmaf(pair.x, turn.y, pair.y * turn.x));
}

INLINE void store_pair(float *at, float2 pair) { *reinterpret_cast<float2 *>(at) = pair; }
INLINE void store_pair(half *at, float2 pair) {
    *reinterpret_cast<half2 *>(at) = to_half2(pair.x, pair.y);
}

// Returns two unsigned bytes of a word as halves, less `zero`. In the half 1024 (0x6400) the lowest
// bit counts 1, so a byte put there becomes a number without a conversion.
INLINE half2 bytes_less(uint32_t word, int first, int second, int zero) {
    const half2 raised = __byte_perm(0x64646464, word, 0x0404 + first + (second << 8));
    return half2_sub(raised, 0x10001 * (0x6400 + zero));
}

// Tells whether this block is the last of `blocks` to get here; it then sees what the others wrote.
// The counter is zero before the first arrives, and after the last.
INLINE bool is_last_to_arrive(uint32_t *counter, int blocks) {
    __syncthreads(); // Every thread has written its part.
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(counter, blocks - 1) == blocks - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}
