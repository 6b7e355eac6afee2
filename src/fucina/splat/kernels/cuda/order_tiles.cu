// Orders the tiles from most pairs to fewest, roughly, so that no long one starts last. One block.
#include "lanes.h"

constexpr int PAIRS_PER_CLASS = 8;

// Thread c looks after class c. The longest tiles are in class 0.
INLINE int class_of(const Operands &op, int tile) {
    const int pairs = op.tile_starts[tile + 1] - op.tile_starts[tile];
    return max(THREADS - 1 - CEIL_DIV(pairs, PAIRS_PER_CLASS), 0);
}

KERNEL void __launch_bounds__(THREADS) order_tiles(const Operands op) {
    __shared__ int places[THREADS];
    places[threadIdx.x] = 0;
    __syncthreads(); // The counts are cleared before anyone adds to them.
    for (int tile = threadIdx.x; tile < op.tiles; tile += THREADS)
        atomicAdd(places + class_of(op, tile), 1);
    __syncthreads(); // The counts are final.
    int unused;
    places[threadIdx.x] = block_exclusive_sum<THREADS>(places[threadIdx.x], unused);
    __syncthreads(); // Each has become its class's start.
    for (int tile = threadIdx.x; tile < op.tiles; tile += THREADS)
        op.tile_order[atomicAdd(places + class_of(op, tile), 1)] = tile;
}
