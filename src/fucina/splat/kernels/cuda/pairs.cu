// Lists the pairs of a tile and a splat that reaches it, nearest splat first, as three kernels.
// A splat's rank is its place in depth order. A block has a chunk of ranks, one for each thread.
// APPEND_PAIRS lists them in one kernel, in no order.
#include "lanes.h"

#if defined(SCAN_PAIRS)

#include "../shared/pair_total.h"

KERNEL void __launch_bounds__(THREADS) scan_pairs(const Operands op) {
    const int chunks = CEIL_DIV(op.state->splats, CHUNK);
    const int64_t total = scan_in_place<THREADS, int64_t>(op.chunk_pairs, chunks);
    if (threadIdx.x == 0)
        publish_pairs(op.state, total, op.pair_capacity);
}

#elif defined(APPEND_PAIRS)

#include "../shared/append_pairs.h"

// A thread has a splat. Unless each pair takes its own atomic, a warp takes one for all of its.
KERNEL void __launch_bounds__(THREADS) append_pairs(const Operands op) {
    const int splat = blockIdx.x * THREADS + threadIdx.x;
    uint64_t place = 0;
    if (!CLAIMS_EACH_PAIR) {
        const int count = pairs_of(&op, splat), end = warp_inclusive_sum(count);
        if (lane_index() == WARP - 1 && end > 0)
            place = claim(op.claimed, end);
        place = __shfl_sync(ALL_LANES, place, WARP - 1) + (end - count);
    }
    append_splat(&op, splat, place);
}

#else

#include "../shared/footprint.h"

static_assert(CHUNK == THREADS, "a thread for each rank");

#if defined(COUNT_PAIRS)

KERNEL void __launch_bounds__(THREADS) count_pairs(const Operands op) {
    const int splats = op.state->splats, rank = blockIdx.x * CHUNK + threadIdx.x;
    if (blockIdx.x * CHUNK >= splats)
        return;
    int count = 0;
    if (rank < splats) {
        const int splat = op.splat_ids[rank];
        if (op.depth_keys[rank] != HIDDEN) {
            const Footprint f = load_footprint(op.footprints + splat);
            count = tiles_reached(&f, op.step->width, op.step->height);
        }
        op.pair_counts[rank] = count;
    }
    const int total = block_sum(count);
    if (threadIdx.x == 0)
        op.chunk_pairs[blockIdx.x] = total;
}

#elif defined(EMIT_PAIRS)

// Returns the first lane whose `end` is past `slot`. Ends do not decrease from lane to lane.
INLINE int owner_of(int slot, int end) {
    int owner = 0;
    UNROLL for (int stride = WARP / 2; stride > 0; stride /= 2) {
        owner += __shfl_sync(ALL_LANES, end, owner + stride - 1) <= slot ? stride : 0;
    }
    return owner;
}

// Returns the last of `chunks` that starts before `pair`, which is not 0.
INLINE int chunk_before(const int *starts, int chunks, int pair) {
    int first = 0;
    for (int end = chunks; end - first > 1;) {
        const int middle = (first + end) / 2;
        (starts[middle] < pair ? first : end) = middle;
    }
    return first;
}

// Large splats are often neighbours in depth, so the list is also cut into windows of WINDOW pairs.
// A block has those splats of one chunk whose first pairs lie in one window: the first blocks have
// the start of a chunk each, and the others the start of a window.
//
// A warp lines up the tile columns of its splats and deals them out, one to a lane, and then those
// columns' pairs. So a large splat keeps every lane busy, and neighbours write neighbouring pairs.
KERNEL void __launch_bounds__(THREADS) emit_pairs(const Operands op) {
    __shared__ Ellipse ellipses[THREADS];
    const int splats = op.state->splats, chunks = CEIL_DIV(splats, CHUNK);
    int chunk = blockIdx.x, window = chunk - chunks + 1;
    if (op.state->overflow || (window > 0 && window >= CEIL_DIV((int64_t)op.state->pairs, WINDOW)))
        return;
    if (window > 0)
        chunk = chunk_before(op.chunk_pairs, chunks, window * WINDOW);
    else
        window = op.chunk_pairs[chunk] / WINDOW;

    const int width = op.step->width, height = op.step->height, rank = chunk * CHUNK + threadIdx.x;
    const int count = rank < splats ? op.pair_counts[rank] : 0;
    const int splat = rank < splats ? op.splat_ids[rank] : 0;
    int unused;
    const int start = op.chunk_pairs[chunk] + block_exclusive_sum<THREADS>(count, unused);
    const bool is_mine = count > 0 && start / WINDOW == window;
    Span columns = {0, 0};
    if (is_mine) {
        const Footprint f = load_footprint(op.footprints + splat);
        ellipses[threadIdx.x] = ellipse_of(&f);
        columns = tile_columns(ellipses + threadIdx.x, width);
    }
    __syncwarp(); // Lanes read each other's ellipses.
    int next_pair = warp_reduce(is_mine ? start : op.state->pairs, Min());

    const int slots_end = warp_inclusive_sum(columns.end - columns.first);
    const int slots = __shfl_sync(ALL_LANES, slots_end, WARP - 1);
    for (int first_slot = 0; first_slot < slots; first_slot += WARP) {
        const int slot = first_slot + lane_index(), owner = owner_of(slot, slots_end);
        const int column = slot + __shfl_sync(ALL_LANES, columns.end - slots_end, owner);
        const int owner_splat = __shfl_sync(ALL_LANES, splat, owner);
        Span rows = {0, 0};
        if (slot < slots)
            rows = tile_rows(ellipses + warp_index() * WARP + owner, column, height);
        const int pairs_end = warp_inclusive_sum(rows.end - rows.first);
        const int pairs = __shfl_sync(ALL_LANES, pairs_end, WARP - 1);
        const int across = CEIL_DIV(width, TILE_WIDTH);
        const int tile_at_zero = (rows.end - pairs_end) * across + column;
        for (int first_pair = 0; first_pair < pairs; first_pair += WARP) {
            const int pair = first_pair + lane_index(), holder = owner_of(pair, pairs_end);
            const int tile = pair * across + __shfl_sync(ALL_LANES, tile_at_zero, holder);
            const int its_splat = __shfl_sync(ALL_LANES, owner_splat, holder);
            if (pair < pairs) {
                op.tile_keys[next_pair + pair] = tile;
                op.pair_splats[next_pair + pair] = its_splat;
            }
        }
        next_pair += pairs;
    }
}

#endif
#endif
