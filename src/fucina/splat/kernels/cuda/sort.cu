// One pass of a stable radix sort, as three kernels. None waits for another block, so none needs a
// guarantee of progress. A block has DIGITS threads: where it helps, thread d looks after digit d.
#include "lanes.h"

static_assert(THREADS == DIGITS && CHUNK % THREADS == 0, "a thread for each digit");
constexpr int KEYS_PER_THREAD = CHUNK / THREADS, WARPS = THREADS / WARP;

INLINE int digit_of(uint32_t key, int shift) { return key >> shift & (DIGITS - 1); }

#if defined(COUNT_DIGITS)

// A block has a chunk of keys.
KERNEL void __launch_bounds__(THREADS) count_digits(const Operands op) {
    __shared__ int counts[DIGITS];
    const int first = blockIdx.x * CHUNK, size = *op.count - first;
    if (size <= 0)
        return;
    uint32_t keys[KEYS_PER_THREAD];
    UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) {
        keys[i] = op.keys[first + min(i * THREADS + (int)threadIdx.x, size - 1)];
    }
    counts[threadIdx.x] = 0;
    __syncthreads(); // The counts are cleared before anyone adds to them.
    UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) {
        if (i * THREADS + (int)threadIdx.x < size)
            atomicAdd(counts + digit_of(keys[i], op.shift), 1);
    }
    __syncthreads(); // All have added.
    op.digit_counts[threadIdx.x * op.chunks + blockIdx.x] = counts[threadIdx.x];
}

#elif defined(SCAN_DIGITS)

// A block has a digit, and a thread a run of chunks.
KERNEL void __launch_bounds__(THREADS) scan_digits(const Operands op) {
    const int total = scan_in_place<THREADS, int>(op.digit_counts + blockIdx.x * op.chunks,
                                                  CEIL_DIV(*op.count, CHUNK));
    if (threadIdx.x == 0)
        op.digit_totals[blockIdx.x] = total;
}

#elif defined(SCATTER_DIGITS)

// A vote on each bit takes a fixed time; `__match_any_sync` takes longer the more digits differ.
INLINE uint32_t lanes_with_digit(int digit) {
    uint32_t lanes = ALL_LANES;
    UNROLL for (int bit = 1; bit < DIGITS; bit *= 2) {
        const uint32_t set = __ballot_sync(ALL_LANES, digit & bit);
        lanes &= digit & bit ? set : ~set;
    }
    return lanes;
}

// Returns how many keys with this digit the warp has met before this lane's, and counts them all.
INLINE int rank_in_warp(int digit, int *counts) {
    const uint32_t peers = lanes_with_digit(digit);
    const int earlier_peers = __popc(peers & ((1u << lane_index()) - 1));
    const int before = counts[digit];
    __syncwarp(); // Every peer has read the count,
    if (earlier_peers == 0)
        counts[digit] = before + __popc(peers);
    __syncwarp(); // and the next key's lanes will see the new one.
    return before + earlier_peers;
}

// A block has a chunk, and a warp a run of it. The chunk is sorted in shared memory first, so that
// neighbouring threads write neighbouring places.
KERNEL void __launch_bounds__(THREADS) scatter_digits(const Operands op) {
    __shared__ int starts[WARPS][DIGITS], chunk_to_output[DIGITS], chunk_values[CHUNK];
    __shared__ uint32_t chunk_keys[CHUNK];
    const int first = blockIdx.x * CHUNK, size = min(*op.count - first, CHUNK), shift = op.shift;
    if (size <= 0)
        return;

    // Padding has the last digit and comes last, so it stays behind every key.
    uint32_t keys[KEYS_PER_THREAD];
    int values[KEYS_PER_THREAD], ranks[KEYS_PER_THREAD];
    UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) {
        const int place = (warp_index() * KEYS_PER_THREAD + i) * WARP + lane_index();
        keys[i] = place < size ? op.keys[first + place] : ~0u;
        values[i] = place < size ? op.values[first + place] : 0;
    }
    const int digit = threadIdx.x, digit_total = op.digit_totals[digit];
    const int in_earlier_chunks = op.digit_counts[digit * op.chunks + blockIdx.x];
    UNROLL for (int i = 0; i < DIGITS; i += WARP) { starts[warp_index()][i + lane_index()] = 0; }
    __syncwarp(); // The warp's counts are cleared.
    UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) {
        ranks[i] = rank_in_warp(digit_of(keys[i], shift), starts[warp_index()]);
    }
    __syncthreads(); // Each warp's counts are final; they now become its starts.

    int in_chunk = 0, unused;
    UNROLL for (int warp = 0; warp < WARPS; warp++) { in_chunk += starts[warp][digit]; }
    int start = block_exclusive_sum<THREADS>(in_chunk, unused);
    chunk_to_output[digit] =
        block_exclusive_sum<THREADS>(digit_total, unused) + in_earlier_chunks - start;
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        const int here = starts[warp][digit];
        starts[warp][digit] = start;
        start += here;
    }
    __syncthreads(); // The starts are final.

    UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) {
        const int place = starts[warp_index()][digit_of(keys[i], shift)] + ranks[i];
        chunk_keys[place] = keys[i];
        chunk_values[place] = values[i];
    }
    __syncthreads(); // The chunk is in order.
    UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) {
        const int place = i * THREADS + threadIdx.x;
        if (place < size) {
            const int output = chunk_to_output[digit_of(chunk_keys[place], shift)] + place;
            op.sorted_keys[output] = chunk_keys[place];
            op.sorted_values[output] = chunk_values[place];
        }
    }
}

#endif
