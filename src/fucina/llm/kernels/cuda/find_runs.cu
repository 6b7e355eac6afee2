// Cuts a step's tokens into runs for `attend_runs`: neighbours in one sequence, RUN_TOKENS at most.
// Run r is tokens [starts[r], starts[r + 1]). One block does it all.
#include "common.h"

KERNEL void __launch_bounds__(THREADS) find_runs(const Operands op) {
    await_inputs();
    __shared__ int of_warps[THREADS / WARP];
    const int count = *op.count;
    int runs = 0;
    for (int first = 0; first < count; first += THREADS) {
        const int token = first + threadIdx.x;
        const bool starts = token < count && (token == 0 || op.positions[token] % RUN_TOKENS == 0 ||
                                              op.sequences[token] != op.sequences[token - 1]);
        const uint32_t starting = __ballot_sync(ALL_LANES, starts);
        if (lane_index() == 0)
            of_warps[warp_index()] = __popc(starting);
        __syncthreads(); // Every warp's count is in. The next barrier ends the reads of them.
        int run = runs + __popc(starting & ((1u << lane_index()) - 1));
        for (int warp = 0; warp < warp_index(); warp++)
            run += of_warps[warp];
        if (starts)
            op.starts[run] = token;
        runs += __syncthreads_count(starts);
    }
    if (threadIdx.x == 0)
        op.starts[runs] = count, *op.runs = runs;
}
